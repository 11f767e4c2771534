#include "reference/cache/write_cache.h"
#include "harness/judge/code_verdict.h"
#include "harness/ops/cache/reserved_slot.h"
#include "harness/ops/cache/write_cache_spec.h"
#include "harness/ops/define.h"

namespace attncheck {
namespace {

// The arguments of an operation that updates its caches in place.
template <class Base>
struct InPlace : Base {
  Tensors inputs;

  static InPlace read(const Tensors& inputs, const Params& given) {
    return {Base::read(inputs, given), inputs};
  }

  // With these caches in place of the case's own.
  Base with(const Tensors& caches) const {
    Tensors changed = inputs;
    for (const auto& [name, cache] : caches) changed.at(name) = cache.compact();
    return Base::read(changed, Base::params);
  }

  // Copies of the caches, after `write`.
  Tensors written_by(void (*write)(const Base&)) const {
    Tensors caches;
    for (const Output& output : Base::outputs()) caches[output.name] = inputs.at(output.name).clone();
    write(with(caches));
    return caches;
  }
};

// Numbers that are only copied, or rounded to the type of `stored`.
Verdict judge_copy(const std::vector<double>& x, const Tensor& stored) {
  const Tensor expected = Tensor::zeros(stored.dtype, stored.shape);
  expected.write_row(expected.data, x.data());
  const int64_t i = first_difference(expected, stored);
  if (i < 0) return {};
  return Verdict::failure(
      kind_of_wrong_number(stored.real(i)),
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

}  // namespace

struct WriteKvCacheOp {
  static constexpr auto kName = "write_kv_cache";
  using Args = InPlace<WriteKvCacheArgs>;
  using Spec = KvCacheSpec;

  static Contract::Schema schema() {
    return {.inputs = {"k", "v", "slot_mapping", "k_cache", "v_cache", "k_scale", "v_scale"},
            .fields = {"scaling"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = slots_of(a).describe({"k_cache", "v_cache"}, {"k", "v"});
    info.summary += fmt::format("; {}; {} of {}/{}; {} to {}", a.heads_first ? "HND" : "NHD",
                                count_of(a.k.heads(), "head"), a.k.width(), a.v.width(),
                                name_of(a.k.rows.dtype), name_of(a.k.cache.dtype));
    info.row_tensors = {"k", "v", "k_cache", "v_cache"};
    return info;
  }

  static Tensors solve(const Args& a) { return a.written_by(reference::write_kv_cache); }

  static Verdict judge(const Args& before, const Contract& contract, const Tensors& actual) {
    const WriteKvCacheArgs after = before.with(actual);
    Verdict stored =
        both(judge_part(after.k, after.mapping, contract), judge_part(after.v, after.mapping, contract));
    if (stored.failed()) return stored;
    return both(judge_other_slots("k_cache", before.k.cache, after.k.cache, after.mapping),
                judge_other_slots("v_cache", before.v.cache, after.v.cache, after.mapping));
  }

  static void hypotheses(HypothesisTester& tester) {
    reserved_slot_hypothesis(tester, [](const Case& c) {
      const auto a = WriteKvCacheArgs::read(c.inputs, c.params);
      return std::vector{a.k.cache, a.v.cache};
    });
  }
};

template Operation define_operation<WriteKvCacheOp>();

struct WriteMlaCacheOp {
  static constexpr auto kName = "write_mla_cache";
  using Args = InPlace<WriteMlaCacheArgs>;
  using Spec = MlaCacheSpec;

  static Contract::Schema schema() {
    return {.inputs = {"latent", "k_rope", "slot_mapping", "kv_cache", "kv_scale"},
            .fields = {"scaling", "scale_floor"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    const PackedEntry entry = a.entry();
    CaseInfo info = slots_of(a).describe({"kv_cache"}, {"latent", "k_rope"});
    info.summary += fmt::format("; {} + {}; {} to {}", entry.latent_dim, entry.rope_dim,
                                name_of(a.latent.dtype), cache_type_of(a.kv_cache));
    info.row_tensors = {"latent"};
    if (entry.rope_dim > 0) info.row_tensors.emplace_back("k_rope");
    if (!a.packed()) info.row_tensors.emplace_back("kv_cache");
    return info;
  }

  static Tensors solve(const Args& a) { return a.written_by(reference::write_mla_cache); }

  static Verdict judge(const Args& before, const Contract& contract, const Tensors& actual) {
    const WriteMlaCacheArgs after = before.with(actual);
    const Verdict stored = after.packed() ? judge_packed(after, contract)
                                          : both(judge_part(after.parts()[0], after.mapping, contract),
                                                 judge_part(after.parts()[1], after.mapping, contract));
    return stored.failed() ? stored
                           : judge_other_slots("kv_cache", before.kv_cache, after.kv_cache, after.mapping);
  }

  static void hypotheses(HypothesisTester& tester) {
    reserved_slot_hypothesis(tester, [](const Case& c) { return std::vector{c.inputs.at("kv_cache")}; });
  }
};

template Operation define_operation<WriteMlaCacheOp>();

}  // namespace attncheck
