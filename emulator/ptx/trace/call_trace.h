// Follows the values of one call through all its launches, to the instructions at which they went wrong.
// docs/internals/ptx.md has the rules.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "emulator/ptx/launch.h"
#include "emulator/ptx/trace/stories.h"

namespace attncheck::emulator::ptx::tracing {

class CallTrace {
 public:
  // The likeliest cause of a failure comes first. The tensors need no longer exist.
  std::vector<TracedEvent> events() const;

  // The rest is for its launches.

  void start_launch(const Program& program, const LaunchOptions& options);
  const std::vector<Meaning>& meanings() const { return *meanings_; }
  Stories& stories() { return stories_; }

  // Of a byte of global memory that may be the top of a NaN or an infinity.
  NumberTag load_byte(const Meaning& at, uint64_t address);
  void store_byte(uint64_t address, uint8_t value, NumberTag tag, bool is_scratch);

  OffsetTag load_integer(const Meaning& at, uint64_t address, int64_t value);
  void store_integer(uint64_t address, const OffsetTag::Wrap& wrap);

  // An access went to `address` by way of a wrap. `chain` gives its place.
  void note_wrapped_access(const OffsetTag::Wrap& wrap, uint64_t address, bool has_faulted,
                           const std::function<std::string()>& chain);
  void note_fault(const OffsetTag::Load& load);

 private:
  struct Tensor {
    std::string name;
    uint64_t bytes;
  };

  struct StoredByte {
    NumberTag tag;
    int launch;
    bool is_scratch;
  };

  const std::pair<const uint64_t, Tensor>* tensor_at(uint64_t address) const;
  std::string describe_address(uint64_t address) const;
  std::vector<NumberTag> wrong_results() const;

  std::map<uint64_t, std::vector<Meaning>> meanings_by_kernel_;
  const std::vector<Meaning>* meanings_ = nullptr;
  std::map<uint64_t, Tensor> tensors_;  // of every launch so far, by their starts
  Stories stories_;
  std::unordered_map<uint64_t, StoredByte> stored_;  // only bytes that may be non-finite
  std::unordered_map<uint64_t, OffsetTag::Wrap> stored_wraps_;
  std::vector<TracedEvent> wraps_;
  std::vector<TracedEvent> fault_sources_;
  int launch_ = 0;
  int last_storing_launch_ = 0;
  bool has_stored_to_tensor_ = false;
  int64_t loads_ = 0;
};

}  // namespace attncheck::emulator::ptx::tracing
