#include "faults/models/kv_side.h"

namespace attncheck::faults {

bool KvSide::is_coded_or_tiled(const Call& call) {
  return call.inputs.contains("k_scale_cache") || contains({"striped", "shuffled"}, call.text("layout"));
}

KvSide::KvSide(const Call& call, const Tensors& tensors, const std::string& side)
    : call_(call), cache_(tensors.at(side + "_cache")) {
  const std::string layout = call.text("layout");
  const Shape shape = cache_.shape;
  if (call.has(Fault::dense_page_writes)) cache_.strides = compact_strides(shape);
  if (layout == "striped" || layout == "shuffled") {
    tiling_ = side == "k" ? Tiling::channels : layout == "striped" ? Tiling::transposed : Tiling::tokens;
    page_size_ = tiling_ == Tiling::tokens ? shape[2] * shape[4] : shape[3];
    width_ = tiling_ == Tiling::channels ? shape[2] * shape[4] : shape[tiling_ == Tiling::tokens ? 3 : 2];
    return;
  }
  // The real kernel refuses a page size that 4 does not divide, so only the other head counts go wrong.
  const bool heads_first = layout == "HND" && (!call.has(Fault::page_size_from_axis_1) || shape[1] % 4 != 0);
  const auto token_major = [&](const Tensor& given) { return heads_first ? given.transposed(1, 2) : given; };
  cache_ = token_major(cache_);
  page_size_ = cache_.shape[1];
  width_ = shape[3] * (cache_.dtype == DType::u8 ? 2 : 1);
  const auto found = tensors.find(side + "_scale_cache");
  if (found == tensors.end()) return;
  Tensor scales = found->second.rank() == 3 ? found->second.unsqueezed(3) : found->second;
  if (call.has(Fault::dense_scale_pages)) scales.strides[0] = compact_strides(scales.shape)[0];
  read_format(token_major(scales), side == "v");
}

void KvSide::read_format(const Tensor& scales, bool is_value) {
  const std::string name = call_.text("kv_format");
  const ScaleRule rule = name == "token"  ? ScaleRule::token
                         : name == "q8_0" ? ScaleRule::q8_0
                                          : ScaleRule::nvfp4;
  format_ = {rule, cache_.dtype, scales.dtype, width_ / scales.shape[3]};
  scales_ = scales;
  is_swizzled_ = is_value && call_.param("swizzle_v", false);
  for (int axis = 0; axis < 3 && call_.has(Fault::scales_by_code_strides); ++axis)
    scales_.strides[axis] = cache_.strides[axis] / format_->code_bytes(format_->block);
}

std::byte* KvSide::element(Slot slot, int64_t head, int64_t i) const {
  const auto [page, token] = slot;
  if (tiling_ == Tiling::none) return cache_.at(page, token, head, i);
  if (tiling_ == Tiling::transposed) return cache_.at(page, head, i, token);
  const int64_t x = cache_.shape[4];
  if (tiling_ == Tiling::tokens) return cache_.at(page, head, token / x, i, token % x);
  if (!call_.has(Fault::stripes_of_eight) || width_ % 8 != 0)
    return cache_.at(page, head, i / x, token, i % x);
  const int64_t place = (i / 8 * page_size_ + token) * 8 + i % 8;  // in the page's head
  return cache_.at(page, head, place / x / page_size_, place / x % page_size_, place % x);
}

std::byte* KvSide::scale_byte(Slot slot, int64_t head, int64_t i) const {
  const int64_t size = size_of(scales_.dtype);
  if (!is_swizzled_) return scales_.at(slot.page, slot.offset, head, i / size) + i % size;
  const int64_t blocks = scales_.shape[3];
  const int64_t place = slot.offset / 4 * 4 * blocks + 4 * i + slot.offset % 4;
  return scales_.at(slot.page, place / blocks, head, place % blocks);
}

CodedRow KvSide::load_coded(Slot slot, int64_t head) const {
  return {gather_bytes(format_->code_bytes(width_), [&](int64_t i) { return element(slot, head, i); }),
          gather_bytes(format_->scale_bytes(width_), [&](int64_t i) { return scale_byte(slot, head, i); })};
}

float KvSide::first_scale(Slot slot, int64_t head) const {
  return format_ ? format_->scale_of(load_coded(slot, head), 0) : 1;
}

float KvSide::load(Slot slot, int64_t head, std::span<float> row) const {
  if (!format_) {
    for (int64_t i = 0; i < width_; ++i)
      row[i] = static_cast<float>(cache_.read_real(element(slot, head, i)));
    return 1;
  }
  const CodedRow coded = load_coded(slot, head);
  if (call_.options.late_scales && format_->rule == ScaleRule::token) {
    format_->decode_codes(coded, row);
    return format_->scale_of(coded, 0);
  }
  format_->decode(coded, row);
  return 1;
}

void KvSide::store(Slot slot, int64_t head, std::span<const float> row, float tensor_scale) const {
  if (!format_) {
    for (int64_t i = 0; i < width_; ++i)
      cache_.write(element(slot, head, i), call_.divide(row[i], tensor_scale));
    return;
  }
  const CodedRow coded = format_->quantize(call_, row, tensor_scale);
  scatter_bytes(coded.codes, [&](int64_t i) { return element(slot, head, i); });
  scatter_bytes(coded.scales, [&](int64_t i) { return scale_byte(slot, head, i); });
}

}  // namespace attncheck::faults
