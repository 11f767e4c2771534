#include "core/indexer/quantize.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

// `width` bytes of each slot, which lie one after another from byte `first` of a page.
Tensor by_slot(const IndexCache& cache, int64_t first, int64_t width) {
  Tensor view = cache.bytes.slice(1, first, first + cache.page_size * width);
  view.shape = {view.shape[0], cache.page_size, width};
  view.strides = {view.strides[0], width, 1};
  return view;
}

}  // namespace

QuantizeArgs QuantizeArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"x"}, {"format", "block", "pow2_scale"});
  QuantizeArgs a;
  a.x = in.tensor("x", kOutputTypes, {{"T"}, {"n"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the width of x", a.x.shape[1], 1, kWidestRow);
  a.scaling = BlockScaling::read(in);
  a.block = in.integer("block", 128, 1);
  if (a.x.shape[1] % a.block != 0)
    reject("parameter 'block' is {}, but must divide the width of x, {}", a.block, a.x.shape[1]);
  a.params = in.filled();
  return a;
}

std::vector<Output> QuantizeArgs::outputs() const {
  return {{"codes", scaling.format, x.shape}, {"scales", DType::f32, {tokens(), blocks()}}};
}

IndexCache IndexCache::read(const Arguments& in, int64_t head_dim) {
  expect_size("the head size", head_dim, 1, limits::kHeadDim);
  const Tensor bytes = in.tensor("cache", {DType::u8}, {{"pages"}, {"P*(d+4)"}});
  const int64_t entry = head_dim + kScaleBytes;
  if (bytes.shape[1] == 0 || bytes.shape[1] % entry != 0) {
    reject("a page of cache has {}, but must have a positive multiple of d + 4 = {}",
           count_of(bytes.shape[1], "byte"), entry);
  }
  expect_size("the page size", bytes.shape[1] / entry, 1, limits::kTokens);
  return {bytes, head_dim, bytes.shape[1] / entry};
}

Tensor IndexCache::code_bytes() const { return by_slot(*this, 0, head_dim); }
Tensor IndexCache::scale_bytes() const { return by_slot(*this, page_size * head_dim, kScaleBytes); }

WriteIndexCacheArgs WriteIndexCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"k", "slot_mapping", "cache"}, {"format", "pow2_scale", "reserved_slot"});
  WriteIndexCacheArgs a;
  a.k = in.tensor("k", kOutputTypes, {{"T"}, {"d"}});
  a.mapping = SlotMapping::read(in, params, a.k.shape[0]);
  a.cache = IndexCache::read(in, a.k.shape[1]);
  a.scaling = BlockScaling::read(in);
  a.params = in.filled();
  return a;
}

void WriteIndexCacheArgs::check_values() const {
  mapping.check(cache.bytes, cache.page_size);
  mapping.check_finite(k);
}

}  // namespace attncheck
