// The keys or the values of a paged cache, in any `kv_format` and `layout`.
#pragma once

#include <optional>

#include "faults/models/codes.h"

namespace attncheck::faults {

class KvSide {
 public:
  // `tensors` are the call's inputs or outputs, and `side` is "k" or "v".
  KvSide(const Call& call, const Tensors& tensors, const std::string& side);

  // Whether the call's cache is more than rows of numbers.
  static bool is_coded_or_tiled(const Call& call);

  int64_t page_size() const { return page_size_; }
  int64_t width() const { return width_; }

  // Returns the factor that the row still needs: its scale, if that is applied late.
  float load(Slot slot, int64_t head, std::span<float> row) const;
  float first_scale(Slot slot, int64_t head) const;

  void store(Slot slot, int64_t head, std::span<const float> row, float tensor_scale) const;

 private:
  void read_format(const Tensor& scales, bool is_value);
  CodedRow load_coded(Slot slot, int64_t head) const;
  std::byte* element(Slot slot, int64_t head, int64_t i) const;
  std::byte* scale_byte(Slot slot, int64_t head, int64_t i) const;

  // Which index of a tiled cache is cut into stripes of 16 bytes.
  enum class Tiling : uint8_t { none, channels, transposed, tokens };

  const Call& call_;
  Tensor cache_;   // [pages,P,Hk,.], unless it is tiled
  Tensor scales_;  // [pages,P,Hk,blocks]
  std::optional<BlockFormat> format_;
  Tiling tiling_ = Tiling::none;
  bool is_swizzled_ = false;
  int64_t page_size_ = 0;
  int64_t width_ = 0;
};

}  // namespace attncheck::faults
