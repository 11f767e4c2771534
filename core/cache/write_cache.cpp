#include "core/cache/write_cache.h"

#include "core/error.h"
#include "core/limits.h"
#include "core/stored_codes.h"

namespace attncheck {
namespace {

DTypes cache_types(DType input) { return {input, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}; }

// Given as [], [1] or [heads], and returned as [heads].
std::optional<Tensor> read_scale(const Tensors& inputs, const std::string& name, const Tensor& cache,
                                 int64_t heads, KvFormat format = KvFormat::plain) {
  if (!inputs.contains(name)) return std::nullopt;
  if (format == KvFormat::token || format == KvFormat::q8_0)
    reject(R"(kv_format "{}" takes no {})", kKvFormatNames[static_cast<size_t>(format)], name);
  if (format == KvFormat::plain && !is_fp8(cache.dtype))
    reject("{} is {}, but only an FP8 cache takes a {}", cache.name, name_of(cache.dtype), name);
  Tensor scale = inputs.at(name);
  scale.name = name;
  expect_type(scale, {DType::f32});
  if (scale.shape.empty() || scale.shape == Shape{1}) {
    scale.strides = {0};
  } else if (scale.shape != Shape{heads}) {
    reject("{} has shape {}, but must be [1]{}", name, to_string(scale.shape),
           heads > 1 ? fmt::format(" or [Hk={}]", heads) : "");
  }
  scale.shape = {heads};
  return scale;
}

void check_scale(const std::optional<Tensor>& scale) {
  for (int64_t head = 0; scale && head < scale->shape[0]; ++head) {
    const double value = scale->real(head);
    if (!std::isfinite(value) || value < FLT_MIN)
      reject("{}[{}] is {}, but must be finite and at least 2^-126", scale->name, head, value);
  }
}

// Only an f16 scale can overflow: e4m3fn saturates.
void check_scales_fit(const CachePart& part, const SlotMapping& mapping) {
  if (!part.cache.scales || part.cache.scales->given.dtype != DType::f16) return;
  const float top = part.scaling().top;
  std::vector<double> row(part.width());
  for (const SlotMapping::Store& store : mapping.stores()) {
    for (int64_t head = 0; head < part.heads(); ++head) {
      part.rows.read_row(part.rows.at(store.token, head), row.data());
      const auto peak = std::ranges::max_element(row, {}, [](double x) { return std::abs(x); });
      if (std::isfinite(ScaleType{DType::f16}.rounded(static_cast<float>(std::abs(*peak)) / top))) continue;
      reject("{}{} is {:g}, but its block's scale, that over {}, must fit in the f16 of {}", part.rows.name,
             to_string(Shape{store.token, head, peak - row.begin()}), *peak, top,
             part.cache.scales->given.name);
    }
  }
}

}  // namespace

BlockScaling scaling_of(KvFormat format, DType codes, DType scales, float tensor_scale) {
  if (format == KvFormat::token) return BlockScaling::of_token(codes);
  return format == KvFormat::q8_0 ? BlockScaling::of_q8_0(scales) : BlockScaling::of_nvfp4(tensor_scale);
}

BlockScaling CachePart::scaling() const {
  return scaling_of(cache.form.format, code_type(), cache.scales->given.dtype);
}

BlockScaling CachePart::scaling(int64_t head) const {
  BlockScaling rule = scaling();
  rule.tensor_scale = scale_of(head);
  return rule;
}

WriteKvCacheArgs WriteKvCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params,
               {"k", "v", "slot_mapping", "k_cache", "v_cache", "k_scale", "v_scale", "k_scale_cache",
                "v_scale_cache"},
               {"layout", "kv_format", "swizzle_v", "reserved_slot"});
  const KvForm form = KvForm::read(in, params);
  const Tensor k = in.tensor("k", kOutputTypes, {{"T"}, {"Hk"}, {"D"}});
  const int64_t heads = k.shape[1];
  const Tensor v = in.tensor("v", {k.dtype}, {{"T", k.shape[0]}, {"Hk", heads}, {"Dv"}});
  expect_size("the number of KV heads", heads, 1, limits::kHeads);
  for (const Tensor* rows : {&k, &v})
    expect_size("the head size of " + rows->name, rows->shape[2], 1, limits::kHeadDim);
  const KvCaches caches = KvCaches::read(in, form, cache_types(k.dtype), heads, k.shape[2], v.shape[2]);
  WriteKvCacheArgs a;
  a.k = {k, caches.k, read_scale(inputs, "k_scale", caches.k.codes.given, heads, form.format)};
  a.v = {v, caches.v, read_scale(inputs, "v_scale", caches.v.codes.given, heads, form.format)};
  a.mapping = SlotMapping::read(in, params, k.shape[0]);
  a.params = in.filled();
  return a;
}

void WriteKvCacheArgs::check_values() const {
  mapping.check(k.cache.codes.given, page_size());
  for (const CachePart* part : {&k, &v}) {
    mapping.check_finite(part->rows);
    check_scale(part->scale);
    check_scales_fit(*part, mapping);
  }
}

std::vector<Output> WriteKvCacheArgs::outputs() const {
  std::vector<Output> caches;
  const auto add = [&](const KvTensor& cache) {
    caches.push_back({cache.given.name, cache.given.dtype, cache.given.shape});
  };
  add(k.cache.codes);
  add(v.cache.codes);
  if (form().has_scales()) {
    add(*k.cache.scales);
    add(*v.cache.scales);
  }
  return caches;
}

WriteMlaCacheArgs WriteMlaCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"latent", "k_rope", "slot_mapping", "kv_cache", "kv_scale"},
               {"cache_format", "pow2_scale", "reserved_slot"});
  WriteMlaCacheArgs a;
  a.latent = in.tensor("latent", kOutputTypes, {{"T"}, {"C"}});
  a.k_rope = in.tensor("k_rope", {a.latent.dtype}, {{"T", a.latent.shape[0]}, {"R"}});
  a.format = read_cache_format(in, params);
  const PackedEntry entry = a.entry();
  expect_size("the width of latent", entry.latent_dim, 1, limits::kHeadDim);
  expect_size("the width of k_rope", entry.rope_dim, 0, limits::kHeadDim);
  a.mapping = SlotMapping::read(in, params, a.latent.shape[0]);

  DTypes types = cache_types(a.latent.dtype);
  types.push_back(DType::u8);
  a.kv_cache = in.tensor("kv_cache", types, {{"pages"}, {"P"}, {"entry"}});
  entry.expect_fits(a.kv_cache);
  if (!a.packed()) expect_shape(a.kv_cache, {{"pages"}, {"P"}, {"C+R", entry.latent_dim + entry.rope_dim}});
  expect_size("the page size", a.page_size(), 1, limits::kTokens);
  a.kv_scale = read_scale(inputs, "kv_scale", a.kv_cache, 1);
  const bool pow2 = in.flag("pow2_scale", false);
  if (pow2 && !a.packed())
    reject("kv_cache is {}, but only a packed cache, of u8, takes 'pow2_scale'", name_of(a.kv_cache.dtype));
  if (pow2 && a.format != CacheFormat::v32)
    reject(R"('pow2_scale' is for cache_format "v32", but that is "{}")", name_of(a.format));
  a.scaling = scaling_of(a.format, pow2);
  a.params = in.filled();
  return a;
}

void WriteMlaCacheArgs::check_values() const {
  mapping.check(kv_cache, page_size());
  mapping.check_finite(latent);
  mapping.check_finite(k_rope);
  check_scale(kv_scale);
}

std::vector<CachePart> WriteMlaCacheArgs::parts() const {
  const Tensor cache = kv_cache.unsqueezed(2);
  return {
      {latent.unsqueezed(1), KvCache::of_view(cache.slice(3, 0, latent.shape[1])), kv_scale},
      {k_rope.unsqueezed(1), KvCache::of_view(cache.slice(3, latent.shape[1], cache.shape[3])), kv_scale}};
}

}  // namespace attncheck
