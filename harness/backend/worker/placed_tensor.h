// A tensor in the backend's memory, with poison in its gaps and guard bands around it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "attncheck/backend.h"
#include "core/files.h"
#include "harness/types/placement.h"

namespace attncheck {

class PlacedTensor {
 public:
  // `logical` has at least one axis.
  PlacedTensor(const attncheck_backend& backend, std::string name, const Tensor& logical,
               const Placement& placement);

  attncheck_tensor describe() const;

  // Says what the kernel wrote where it must not, or nothing. A writable tensor's new elements go to
  // logical().
  std::string read_back(bool writable);

  const std::string& name() const { return name_; }
  const Tensor& logical() const { return logical_; }
  int64_t span_bytes() const { return logical_.numel() == 0 ? 0 : end_ - first_; }  // with its gaps

  // The allocation, and the ranges of its bytes that hold anything.
  Bytes memory() const;
  std::vector<std::pair<int64_t, int64_t>> ranges() const;

 private:
  // Slices of the far axis that lie together, from `offset` bytes into the allocation.
  struct Run {
    int64_t begin;
    int64_t end;
    int64_t offset;
  };

  // Runs with their gaps and guards. What lies between segments is never touched, so far offsets cost
  // nothing.
  struct Segment {
    int64_t offset;
    int64_t bytes;
    std::vector<Run> runs;
    std::shared_ptr<std::byte> image;
  };

  std::vector<Run> find_runs(int64_t first_moved, int64_t shift) const;
  Tensor view(const Run& run, const Segment& segment, std::byte* image) const;
  void allocate(int64_t bytes);

  const attncheck_backend& backend_;
  std::string name_;
  Tensor logical_;
  Shape shape_;    // as the kernel sees it
  Shape strides_;  // as placed
  int64_t first_;  // the offset of the first element
  int64_t end_;
  int axis_ = 0;  // the far one
  std::vector<Segment> segments_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace attncheck
