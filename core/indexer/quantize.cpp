#include "core/indexer/quantize.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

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
