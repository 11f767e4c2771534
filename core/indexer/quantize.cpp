#include "core/indexer/quantize.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

BlockScaling read_scaling(Arguments& in) {
  if (in.choice("format", "e4m3fn", {"e4m3fn", "e4m3fnuz", "mxfp4"}) != "mxfp4")
    return BlockScaling::read(in);
  if (!in.flag("pow2_scale", true))
    reject("parameter 'pow2_scale' is false, but MXFP4's scales are powers of two");
  return BlockScaling::of_mxfp4();
}

}  // namespace

QuantizeArgs QuantizeArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"x"}, {"format", "block", "pow2_scale"});
  QuantizeArgs a;
  a.x = in.tensor("x", kOutputTypes, {{"T"}, {"n"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the width of x", a.x.shape[1], 1, kWidestRow);
  a.scaling = read_scaling(in);
  a.block = in.integer("block", is_mxfp4(a.scaling) ? kMxfp4Block : 128, 1);
  if (is_mxfp4(a.scaling) && a.block != kMxfp4Block)
    reject("parameter 'block' is {}, but MXFP4 has blocks of {}", a.block, kMxfp4Block);
  if (a.x.shape[1] % a.block != 0)
    reject("parameter 'block' is {}, but must divide the width of x, {}", a.block, a.x.shape[1]);
  a.params = in.filled();
  return a;
}

std::vector<Output> QuantizeArgs::outputs() const {
  return {{"codes", scaling.format, {tokens(), scaling.code_bytes(x.shape[1])}},
          {"scales", scaling.scale_type, {tokens(), blocks()}}};
}

WriteIndexCacheArgs WriteIndexCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"k", "slot_mapping", "cache"},
               {"format", "pow2_scale", "layout", "reserved_slot"});
  WriteIndexCacheArgs a;
  a.k = in.tensor("k", kOutputTypes, {{"T"}, {"d"}});
  a.mapping = SlotMapping::read(in, params, a.k.shape[0]);
  a.scaling = read_scaling(in);
  a.cache = IndexCache::read(in, a.k.shape[1], read_index_form(in, params, is_mxfp4(a.scaling)));
  a.params = in.filled();
  return a;
}

void WriteIndexCacheArgs::check_values() const {
  mapping.check(cache.bytes, cache.page_size);
  mapping.check_finite(k);
}

}  // namespace attncheck
