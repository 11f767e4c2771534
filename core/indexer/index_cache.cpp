#include "core/indexer/index_cache.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/limits.h"
#include "core/microscaling.h"

namespace attncheck {
namespace {

// `width` bytes of each slot, which lie one after another from byte `first` of a page.
Tensor by_slot(const IndexCache& cache, int64_t first, int64_t width) {
  Tensor view = cache.bytes.slice(1, first, first + cache.page_size * width);
  view.shape = {view.shape[0], cache.page_size, width};
  view.strides = {view.strides[0], width, 1};
  return view;
}

void read_mxfp4(const KeyPages& keys, const Tensor& scales, Slot slot, double* numbers) {
  static constexpr auto kValues = [] {
    std::array<double, 16> values{};
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = e2m1::decode(code);
    return values;
  }();
  const std::byte* byte = keys.codes.at(slot.page, slot.offset);
  for (int64_t block = 0; block < scales.shape[2]; ++block) {
    const double scale = e8m0::decode(std::to_integer<uint32_t>(*scales.at(slot.page, slot.offset, block)));
    for (int64_t i = 0; i < kMxfp4Block; i += 2, byte += keys.codes.strides[2]) {
      *numbers++ = kValues[e2m1::code_at(byte, 0)] * scale;
      *numbers++ = kValues[e2m1::code_at(byte, 1)] * scale;
    }
  }
}

}  // namespace

IndexForm read_index_form(Arguments& in, const Params& params, bool mxfp4) {
  const bool shuffled =
      params.contains("layout") && in.choice("layout", "plain", {"plain", "shuffled"}) == "shuffled";
  if (shuffled && mxfp4)
    reject("parameter 'layout' is \"shuffled\", which is for FP8 keys, but these are MXFP4");
  if (mxfp4) return IndexForm::mxfp4;
  return shuffled ? IndexForm::shuffled : IndexForm::rows;
}

IndexCache IndexCache::read(const Arguments& in, int64_t head_dim, IndexForm form) {
  expect_size("the head size", head_dim, 1, limits::kHeadDim);
  const bool mxfp4 = form == IndexForm::mxfp4;
  if (mxfp4 && head_dim % kMxfp4Block != 0)
    reject("the head size is {}, but must be a multiple of {} for MXFP4", head_dim, kMxfp4Block);
  IndexCache cache{in.tensor("cache", {DType::u8}, {{"pages"}, {mxfp4 ? "P*(d/2+d/32)" : "P*(d+4)"}}),
                   head_dim, 0, form};
  const int64_t page_bytes = cache.bytes.shape[1];
  if (page_bytes == 0 || page_bytes % cache.key_bytes() != 0) {
    reject("a page of cache has {}, but must have a positive multiple of {} = {}",
           count_of(page_bytes, "byte"), mxfp4 ? "d/2 + d/32" : "d + 4", cache.key_bytes());
  }
  cache.page_size = page_bytes / cache.key_bytes();
  expect_size("the page size", cache.page_size, 1, limits::kTokens);
  if (form == IndexForm::shuffled && (head_dim % kShuffleTile != 0 || cache.page_size % kShuffleTile != 0)) {
    reject("the page size is {} and the head size {}, but layout \"shuffled\" needs multiples of {}",
           cache.page_size, head_dim, kShuffleTile);
  }
  return cache;
}

IndexCache IndexCache::zeros(int64_t pages, int64_t page_size, int64_t head_dim, IndexForm form) {
  IndexCache cache{{}, head_dim, page_size, form};
  cache.bytes = Tensor::zeros(DType::u8, {pages, page_size * cache.key_bytes()});
  return cache;
}

Tensor IndexCache::code_bytes() const {
  Tensor view = by_slot(*this, 0, code_width());
  if (form != IndexForm::shuffled) return view;
  constexpr int64_t kTile = kShuffleTile;
  view.shape = {view.shape[0], page_size / kTile, kTile, head_dim / kTile, kTile};
  view.strides = {view.strides[0], kTile * head_dim, kTile, kTile * kTile, 1};
  return view;
}

Tensor IndexCache::scale_bytes() const { return by_slot(*this, page_size * code_width(), scale_width()); }

IndexCache IndexCache::copy_as(IndexForm other) const {
  IndexCache copy{bytes.clone(), head_dim, page_size, other};
  if (other == form) return copy;
  const Tensor to = copy.code_bytes();
  to.copy_from(code_bytes().reshaped(to.shape));
  return copy;
}

KeyPages KeyPages::of(const IndexCache& cache, DType format) {
  KeyPages keys{cache.code_bytes(), cache.scale_bytes(), cache.form};
  keys.codes.dtype = format;
  return keys;
}

KeyPages KeyPages::ragged(const Tensor& k, const std::optional<Tensor>& k_scale) {
  KeyPages keys{k.unsqueezed(1), k_scale, k.dtype == DType::u8 ? IndexForm::mxfp4 : IndexForm::rows};
  if (!keys.scale_bytes) return keys;
  Tensor& bytes = *keys.scale_bytes;
  if (keys.form == IndexForm::mxfp4) {
    bytes = bytes.unsqueezed(1);
  } else {
    bytes.dtype = DType::u8;
    bytes.shape = {k.shape[0], 1, IndexCache::kScaleBytes};
    bytes.strides = {bytes.strides[0] * IndexCache::kScaleBytes, 0, 1};
  }
  return keys;
}

int64_t KeyPages::head_dim() const {
  if (form == IndexForm::shuffled) return codes.shape[3] * kShuffleTile;
  return form == IndexForm::mxfp4 ? 2 * codes.shape[2] : codes.shape[2];
}

void KeyPages::read(Slot slot, double* numbers) const {
  if (form == IndexForm::mxfp4 && scale_bytes) {
    read_mxfp4(*this, *scale_bytes, slot, numbers);
  } else if (form == IndexForm::shuffled) {
    for (int64_t tile = 0; tile < codes.shape[3]; ++tile)
      codes.read_row(tile_row(slot, tile), numbers + tile * kShuffleTile);
  } else {
    codes.read_row(codes.at(slot.page, slot.offset), numbers);
  }
}

float KeyPages::scale(Slot slot) const {
  float value = 1;
  if (scale_bytes && form != IndexForm::mxfp4)
    std::memcpy(&value, scale_bytes->at(slot.page, slot.offset), sizeof value);
  return value;
}

bool KeyPages::has_finite_scales(Slot slot) const {
  if (form != IndexForm::mxfp4 || !scale_bytes) return std::isfinite(scale(slot));
  for (int64_t block = 0; block < scale_bytes->shape[2]; ++block) {
    if (*scale_bytes->at(slot.page, slot.offset, block) == std::byte{e8m0::kNanCode}) return false;
  }
  return true;
}

bool KeyPages::is_finite(Slot slot) const {
  if (!has_finite_scales(slot)) return false;
  if (form == IndexForm::mxfp4) return true;
  if (form == IndexForm::rows) return codes.first_non_finite(codes.at(slot.page, slot.offset)) < 0;
  for (int64_t tile = 0; tile < codes.shape[3]; ++tile) {
    if (codes.first_non_finite(tile_row(slot, tile)) >= 0) return false;
  }
  return true;
}

}  // namespace attncheck
