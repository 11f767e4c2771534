#include "core/cache/write_cache.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

DTypes cache_types(DType input) { return {input, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}; }

// Given as [], [1] or [heads], and returned as [heads].
std::optional<Tensor> read_scale(const Tensors& inputs, const std::string& name, const Tensor& cache,
                                 int64_t heads) {
  if (!inputs.contains(name)) return std::nullopt;
  if (!is_fp8(cache.dtype))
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

// `name` is "k" or "v". `like` has the types and sizes that the two share, where they are known.
CachePart read_part(const Arguments& in, const std::string& name, bool heads_first, const CachePart* like) {
  const auto shared = [&](const char* axis_name, Tensor CachePart::* tensor, size_t axis) {
    return Axis{axis_name, like == nullptr ? -1 : (like->*tensor).shape[axis]};
  };
  CachePart part;
  const char* width = like == nullptr ? "D" : "Dv";
  part.rows = in.tensor(name, like == nullptr ? kOutputTypes : DTypes{like->rows.dtype},
                        {shared("T", &CachePart::rows, 0), shared("Hk", &CachePart::rows, 1), {width}});
  expect_size("the number of KV heads", part.heads(), 1, limits::kHeads);
  expect_size("the head size of " + name, part.width(), 1, limits::kHeadDim);
  Axes axes{shared("pages", &CachePart::cache, 0),
            shared("P", &CachePart::cache, 1),
            {"Hk", part.heads()},
            {width, part.width()}};
  if (heads_first) std::swap(axes[1], axes[2]);
  part.cache = in.tensor(name + "_cache",
                         like == nullptr ? cache_types(part.rows.dtype) : DTypes{like->cache.dtype}, axes);
  if (heads_first) part.cache = part.cache.transposed(1, 2);
  expect_size("the page size", part.page_size(), 1, limits::kTokens);
  return part;
}

}  // namespace

WriteKvCacheArgs WriteKvCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"k", "v", "slot_mapping", "k_cache", "v_cache", "k_scale", "v_scale"},
               {"layout", "reserved_slot"});
  WriteKvCacheArgs a;
  a.heads_first = in.choice("layout", "NHD", {"NHD", "HND"}) == "HND";
  a.k = read_part(in, "k", a.heads_first, nullptr);
  a.v = read_part(in, "v", a.heads_first, &a.k);
  a.k.scale = read_scale(inputs, "k_scale", a.k.cache, a.k.heads());
  a.v.scale = read_scale(inputs, "v_scale", a.v.cache, a.v.heads());
  a.mapping = SlotMapping::read(in, params, a.k.rows.shape[0]);
  a.params = in.filled();
  return a;
}

void WriteKvCacheArgs::check_values() const {
  mapping.check(k.cache, k.page_size());
  for (const CachePart* part : {&k, &v}) {
    mapping.check_finite(part->rows);
    check_scale(part->scale);
  }
}

std::vector<Output> WriteKvCacheArgs::outputs() const {
  std::vector<Output> caches;
  for (const Tensor* cache : {&k.cache, &v.cache})
    caches.push_back({cache->name, cache->dtype, heads_first ? cache->transposed(1, 2).shape : cache->shape});
  return caches;
}

WriteMlaCacheArgs WriteMlaCacheArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"latent", "k_rope", "slot_mapping", "kv_cache", "kv_scale"},
               {"pow2_scale", "reserved_slot"});
  WriteMlaCacheArgs a;
  a.latent = in.tensor("latent", kOutputTypes, {{"T"}, {"C"}});
  a.k_rope = in.tensor("k_rope", {a.latent.dtype}, {{"T", a.latent.shape[0]}, {"R"}});
  const PackedEntry entry = a.entry();
  expect_size("the width of latent", entry.latent_dim, 1, limits::kHeadDim);
  expect_size("the width of k_rope", entry.rope_dim, 0, limits::kHeadDim);
  a.mapping = SlotMapping::read(in, params, a.latent.shape[0]);

  DTypes types = cache_types(a.latent.dtype);
  types.push_back(DType::u8);
  a.kv_cache = in.tensor("kv_cache", types, {{"pages"}, {"P"}, {"entry"}});
  if (a.packed() && entry.latent_dim % PackedEntry::kBlock != 0)
    reject("the width of latent is {}, but a packed cache needs a multiple of {}", entry.latent_dim,
           PackedEntry::kBlock);
  expect_shape(a.kv_cache, {{"pages"},
                            {"P"},
                            a.packed() ? Axis{"C+C/32+2R", entry.bytes()}
                                       : Axis{"C+R", entry.latent_dim + entry.rope_dim}});
  expect_size("the page size", a.page_size(), 1, limits::kTokens);
  a.kv_scale = read_scale(inputs, "kv_scale", a.kv_cache, 1);
  a.scaling = BlockScaling::of_packed_entry(in.flag("pow2_scale", false));
  if (a.scaling.pow2 && !a.packed())
    reject("kv_cache is {}, but only a packed cache, of u8, takes 'pow2_scale'", name_of(a.kv_cache.dtype));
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
  return {{latent.unsqueezed(1), cache.slice(3, 0, latent.shape[1]), kv_scale},
          {k_rope.unsqueezed(1), cache.slice(3, latent.shape[1], cache.shape[3]), kv_scale}};
}

}  // namespace attncheck
