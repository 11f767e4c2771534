// The indexer's keys in a cache of bytes: a page holds its keys' codes, and then their scales.
#pragma once

#include "faults/models/codes.h"

namespace attncheck::faults {

// `name` is "mxfp4" or an FP8 type, which has one scale for each `block` numbers.
inline BlockFormat indexer_format(const std::string& name, int64_t block) {
  return name == "mxfp4" ? BlockFormat::mxfp4()
                         : BlockFormat{ScaleRule::index_fp8, dtype_named(name), DType::f32, block};
}

class KeyCache {
 public:
  KeyCache(const Call& call, Tensor bytes, const std::string& format, int64_t head_dim)
      : call_(call),
        bytes_(std::move(bytes)),
        format_(indexer_format(format, head_dim)),
        code_bytes_(format_.code_bytes(head_dim)),
        scale_bytes_(format_.scale_bytes(head_dim)),
        is_shuffled_(call.text("layout") == "shuffled") {}

  int64_t page_size() const { return bytes_.shape[1] / (code_bytes_ + scale_bytes_); }

  CodedRow load(Slot slot) const {
    return {gather_bytes(code_bytes_, [&](int64_t i) { return code(slot, i); }),
            gather_bytes(scale_bytes_, [&](int64_t i) { return scale(slot, i); })};
  }

  // The codes go `rows_past` whole keys beyond their place.
  void store(int64_t slot_number, std::span<const float> key, int64_t rows_past = 0) const {
    const Slot slot{slot_number / page_size(), slot_number % page_size()};
    const CodedRow row = format_.quantize(call_, key);
    scatter_bytes(row.codes, [&](int64_t i) { return code(slot, i) + rows_past * code_bytes_; });
    scatter_bytes(row.scales, [&](int64_t i) { return scale(slot, i); });
  }

 private:
  std::byte* code(Slot slot, int64_t i) const {
    if (!is_shuffled_) return bytes_.at(slot.page, slot.offset * code_bytes_ + i);
    const int64_t tile = slot.offset / 16 * (code_bytes_ / 16) + i / 16;
    return bytes_.at(slot.page, tile * 256 + slot.offset % 16 * 16 + i % 16);
  }

  std::byte* scale(Slot slot, int64_t i) const {
    return bytes_.at(slot.page, page_size() * code_bytes_ + slot.offset * scale_bytes_ + i);
  }

  const Call& call_;
  Tensor bytes_;  // [pages,bytes of a page]
  BlockFormat format_;
  int64_t code_bytes_;   // of one key
  int64_t scale_bytes_;  // likewise
  bool is_shuffled_;
};

}  // namespace attncheck::faults
