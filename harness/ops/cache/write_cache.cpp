#include "harness/ops/cache/write_cache.h"

#include "harness/judge/code_verdict.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/cache/write_cache_spec.h"
#include "reference/cache/write_cache.h"

namespace attncheck {
namespace {

// The case's arguments, with these caches in place of its own.
template <class Args>
Args args_with(const Case& c, const Tensors& caches = {}) {
  Tensors inputs = c.inputs;
  for (const auto& [name, cache] : caches) inputs.at(name) = cache.compact();
  return Args::read(inputs, c.params);
}

template <class Args>
std::vector<Output> written_outputs(const Case& c, const Contract& /*contract*/) {
  return args_with<Args>(c).outputs();
}

template <class Args, void (*kWrite)(const Args&)>
Tensors solve_write(const Case& c) {
  Tensors caches;
  for (const Output& output : args_with<Args>(c).outputs())
    caches[output.name] = c.inputs.at(output.name).clone();
  kWrite(args_with<Args>(c, caches));
  return caches;
}

// Numbers that are only copied, or rounded to the type of `stored`.
Verdict judge_copy(const std::vector<double>& x, const Tensor& stored) {
  const Tensor expected = Tensor::zeros(stored.dtype, stored.shape);
  expected.write_row(expected.data, x.data());
  const int64_t i = first_difference(expected, stored);
  if (i < 0) return {};
  return Verdict::failure(
      std::isfinite(stored.real(i)) ? FailureKind::wrong : FailureKind::not_finite,
      fmt::format("number {} is {:.9g}, expected {:.9g}", i, stored.real(i), expected.real(i)));
}

// `after` has the cache as the kernel left it.
Verdict judge_part(const CachePart& after, const SlotMapping& mapping, const Contract& contract) {
  for (const SlotMapping::Store& store : mapping.stores()) {
    const Tensor slot =
        after.cache.select(0, store.slot / after.page_size()).select(0, store.slot % after.page_size());
    for (int64_t head = 0; head < after.heads(); ++head) {
      const std::vector<double> x = reference::row_of(after.rows, after.rows.at(store.token, head));
      const Verdict verdict = is_fp8(slot.dtype) ? judge_codes(x, reference::scale_of(after, head),
                                                               slot.dtype, slot.at(head), contract)
                                                 : judge_copy(x, slot.select(0, head));
      if (!verdict.failed()) continue;
      return located(place_of(slot.name, after.page_size(), store, after.rows.name) +
                         (after.heads() > 1 ? fmt::format(", head {}", head) : ""),
                     verdict);
    }
  }
  return {};
}

Verdict judge_packed(const WriteMlaCacheArgs& after, const Contract& contract) {
  constexpr int64_t kBlock = PackedEntry::kBlock;
  const PackedEntry layout = after.entry();
  for (const SlotMapping::Store& store : after.mapping.stores()) {
    const auto place = [&](const char* source) {
      return place_of("kv_cache", after.page_size(), store, source);
    };
    const PackedParts entry(
        layout, after.kv_cache.at(store.slot / after.page_size(), store.slot % after.page_size()));
    const std::vector<double> latent = reference::row_of(after.latent, after.latent.at(store.token));
    for (int64_t b = 0; b < layout.blocks(); ++b) {
      const Verdict verdict = judge_block(std::span(latent).subspan(b * kBlock, kBlock), after.scaling,
                                          entry.codes.at(b * kBlock), entry.scales.at(b), contract);
      if (verdict.failed()) return located(fmt::format("{}, block {}", place("latent"), b), verdict);
    }
    const Verdict verdict =
        judge_copy(reference::row_of(after.k_rope, after.k_rope.at(store.token)), entry.rope);
    if (verdict.failed()) return located(place("k_rope"), verdict);
  }
  return {};
}

Verdict judge_kv(const Case& c, const Contract& contract, const Tensors& actual) {
  const auto before = args_with<WriteKvCacheArgs>(c);
  const auto after = args_with<WriteKvCacheArgs>(c, actual);
  Verdict stored =
      both(judge_part(after.k, after.mapping, contract), judge_part(after.v, after.mapping, contract));
  if (stored.failed()) return stored;
  return both(judge_other_slots("k_cache", before.k.cache, after.k.cache, after.mapping),
              judge_other_slots("v_cache", before.v.cache, after.v.cache, after.mapping));
}

Verdict judge_mla(const Case& c, const Contract& contract, const Tensors& actual) {
  const auto after = args_with<WriteMlaCacheArgs>(c, actual);
  const Verdict stored = after.packed() ? judge_packed(after, contract)
                                        : both(judge_part(after.parts()[0], after.mapping, contract),
                                               judge_part(after.parts()[1], after.mapping, contract));
  return stored.failed()
             ? stored
             : judge_other_slots("kv_cache", c.inputs.at("kv_cache"), after.kv_cache, after.mapping);
}

// What the two signatures share. `rows` is [T,...] and `cache` [pages,P,...].
template <class Args>
CaseInfo signature_of(const Args& a, const Tensor& rows, const Tensor& cache, const SettingValues& own,
                      const std::string& sizes) {
  a.check_values();
  const std::string kv_dtype = cache.dtype == DType::u8 ? "packed" : name_of(cache.dtype);
  CaseInfo info{a.params, a.outputs(), SlotSpec::setting_values_of(a.mapping, rows.shape[0], cache.shape[1])};
  info.setting_values.insert(info.setting_values.end(),
                             {{"dtype", name_of(rows.dtype)}, {"kv_dtype", kv_dtype}});
  info.setting_values.insert(info.setting_values.end(), own.begin(), own.end());
  info.summary =
      fmt::format("{}; {}; {} to {}", SlotSpec::summary_of(a.mapping, rows.shape[0], cache.shape[1]), sizes,
                  name_of(rows.dtype), kv_dtype);
  for (const Output& output : info.outputs) info.caches.push_back(output.name);
  info.slots = {"slot_mapping"};
  info.page_size = cache.shape[1];
  return info;
}

CaseInfo validate_kv(const Case& c, const Contract& /*contract*/) {
  const auto a = args_with<WriteKvCacheArgs>(c);
  const char* layout = a.heads_first ? "HND" : "NHD";
  const auto by_head = [](const CachePart& part) { return part.scale && part.scale->strides[0] != 0; };
  const std::string scale = by_head(a.k) || by_head(a.v) ? "head"
                            : a.k.scale || a.v.scale     ? "tensor"
                                                         : "none";
  CaseInfo info = signature_of(
      a, a.k.rows, a.k.cache,
      {{"layout", layout},
       {"kv_scale", scale},
       {"kv_heads", a.k.heads()},
       {"head_dim", a.k.width()},
       {"head_dim_v", a.v.width()},
       {"unequal_head_dims", a.k.width() != a.v.width()}},
      fmt::format("{}; {} of {}/{}", layout, count_of(a.k.heads(), "head"), a.k.width(), a.v.width()));
  if (scale != "none") info.summary += "; scales by " + scale;
  info.row_tensors = {"k", "v", "k_cache", "v_cache"};
  return info;
}

CaseInfo validate_mla_write(const Case& c, const Contract& /*contract*/) {
  const auto a = args_with<WriteMlaCacheArgs>(c);
  const PackedEntry entry = a.entry();
  CaseInfo info = signature_of(a, a.latent, a.kv_cache,
                               {{"kv_scale", a.kv_scale.has_value()},
                                {"pow2_scale", a.scaling.pow2},
                                {"latent_dim", entry.latent_dim},
                                {"rope_dim", entry.rope_dim}},
                               fmt::format("{} + {}", entry.latent_dim, entry.rope_dim));
  info.summary += a.kv_scale ? "; kv_scale" : a.scaling.pow2 ? "; pow2_scale" : "";
  info.row_tensors = {"latent"};
  if (entry.rope_dim > 0) info.row_tensors.emplace_back("k_rope");
  if (!a.packed()) info.row_tensors.emplace_back("kv_cache");
  return info;
}

}  // namespace

Operation write_kv_cache_operation() {
  return {.name = "write_kv_cache",
          .schema = {.settings = KvCacheSpec::settings(),
                     .inputs = {"k", "v", "slot_mapping", "k_cache", "v_cache", "k_scale", "v_scale"},
                     .fields = {"scaling"}},
          .outputs = written_outputs<WriteKvCacheArgs>,
          .validate = validate_kv,
          .reference = solve_write<WriteKvCacheArgs, reference::write_kv_cache>,
          .judge = judge_kv,
          .generator = generator_of<KvCacheSpec>};
}

Operation write_mla_cache_operation() {
  return {.name = "write_mla_cache",
          .schema = {.settings = MlaCacheSpec::settings(),
                     .inputs = {"latent", "k_rope", "slot_mapping", "kv_cache", "kv_scale"},
                     .fields = {"scaling"}},
          .outputs = written_outputs<WriteMlaCacheArgs>,
          .validate = validate_mla_write,
          .reference = solve_write<WriteMlaCacheArgs, reference::write_mla_cache>,
          .judge = judge_mla,
          .generator = generator_of<MlaCacheSpec>};
}

}  // namespace attncheck
