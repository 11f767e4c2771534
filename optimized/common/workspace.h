// Lays a launcher's scratch tensors out in the workspace. Without one, it only counts their bytes.
#pragma once

#include "optimized/common/call.h"

namespace attncheck::optimized {

class Workspace {
 public:
  Workspace() = default;
  explicit Workspace(const Call& call) : memory_(call.workspace.data), capacity_(call.workspace.bytes()) {}

  // Views of the tensor point to its name, so it must outlive them.
  Tensor take(const char* name, DType dtype, const Shape& shape) {
    Tensor tensor{dtype, shape, compact_strides(shape), memory_ == nullptr ? nullptr : memory_ + bytes_,
                  {},    name};
    bytes_ += round_up(tensor.bytes(), kAlignment);
    if (bytes_ > capacity_) throw gpu::Error("the workspace is too small");
    return tensor;
  }

  int64_t bytes() const { return bytes_; }

 private:
  static constexpr int64_t kAlignment = 256;

  std::byte* memory_ = nullptr;
  int64_t capacity_ = INT64_MAX;
  int64_t bytes_ = 0;
};

}  // namespace attncheck::optimized
