#include "reference/cache/write_cache.h"
#include "harness/ops/cache/reserved_slot.h"
#include "harness/ops/cache/slotted_caches.h"
#include "harness/ops/cache/write_cache_spec.h"
#include "harness/ops/cache/write_cache_verdict.h"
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

  Verdict judge(const Contract& contract, const Tensors& actual) const {
    Verdict verdict = judge_stores(with(actual), contract);
    for (const SlottedCache& cache : slotted_caches(*this)) {
      if (verdict.failed()) break;
      verdict =
          judge_other_slots(cache, inputs.at(cache.name).compact(), actual.at(cache.name), Base::mapping);
    }
    return verdict;
  }
};

// `code_rows` gives the bytes of e2m1 codes that were stored, in a case's compact caches.
template <class Args, class CodeRows>
void swapped_codes_hypothesis(HypothesisTester& tester, const Args& args, CodeRows code_rows) {
  tester.as_if({cause::kMisplacedOutput, "the two e2m1 codes of each byte are swapped",
                "the even-numbered one belongs in the low four bits"},
               [&](Case& other, Contract& /*terms*/) {
                 other.actual = cloned(other.actual);
                 const auto after = args.with(other.actual);
                 for (const SlotMapping::Store& store : args.mapping.stores()) {
                   for (const std::span<std::byte> row : code_rows(after, store.slot)) {
                     for (std::byte& pair : row) pair = pair << 4U | pair >> 4U;
                   }
                 }
               });
}

}  // namespace

struct WriteKvCacheOp {
  static constexpr auto kName = "write_kv_cache";
  using Args = InPlace<WriteKvCacheArgs>;
  using Spec = KvCacheSpec;

  static Contract::Schema schema() {
    return {.inputs = {"k", "v", "slot_mapping", "k_cache", "v_cache", "k_scale", "v_scale", "k_scale_cache",
                       "v_scale_cache"},
            .fields = {"scaling"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    const KvForm& form = a.form();
    Names caches;
    for (const Output& output : a.outputs()) caches.push_back(output.name);
    CaseInfo info = slots_of(a).describe(caches, {"k", "v"});
    info.summary +=
        fmt::format("; {}; {} of {}/{}; {} to {}", kKvLayoutNames[static_cast<size_t>(form.layout)],
                    count_of(a.k.heads(), "head"), a.k.width(), a.v.width(), name_of(a.k.rows.dtype),
                    form.format == KvFormat::nvfp4 ? "e2m1" : name_of(a.k.code_type()));
    info.row_tensors = {"k", "v"};
    // The last axis of stripes is no row of a head, and bytes have an alignment of their own.
    if (!form.has_stripes() && form.format != KvFormat::nvfp4)
      info.row_tensors.insert(info.row_tensors.end(), {"k_cache", "v_cache"});
    return info;
  }

  static Tensors solve(const Args& a) { return a.written_by(reference::write_kv_cache); }

  static Verdict judge(const Args& before, const Contract& contract, const Tensors& actual) {
    return before.judge(contract, actual);
  }

  static void hypotheses(HypothesisTester& tester) {
    const Args a = Args::read(tester.c().inputs, tester.c().params);
    reserved_slot_hypothesis(tester, slotted_caches(a));
    if (a.form().format != KvFormat::nvfp4) return;
    swapped_codes_hypothesis(tester, a, [](const WriteKvCacheArgs& after, int64_t slot) {
      std::vector<std::span<std::byte>> rows;
      for (const CachePart* part : {&after.k, &after.v}) {
        const Tensor codes = slot_view(part->cache.codes, slot);
        for (int64_t head = 0; head < part->heads(); ++head)
          rows.emplace_back(codes.at(head), codes.shape[2]);
      }
      return rows;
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
    if (entry.is_split()) info.whole_pages = {"kv_cache"};
    return info;
  }

  static Tensors solve(const Args& a) { return a.written_by(reference::write_mla_cache); }

  static Verdict judge(const Args& before, const Contract& contract, const Tensors& actual) {
    return before.judge(contract, actual);
  }

  // A kernel may leave anything in the spare byte of an entry that it stores.
  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    const PackedEntry layout = a.entry();
    if (layout.spare_bytes() == 0) return actual;
    const Tensor cache = actual.at("kv_cache").clone();
    for (const SlotMapping::Store& store : a.mapping.stores())
      PackedParts(layout, cache, store.slot).scales.data[layout.scale_bytes()] = std::byte{0};
    return {{"kv_cache", cache}};
  }

  static void hypotheses(HypothesisTester& tester) {
    const Args a = Args::read(tester.c().inputs, tester.c().params);
    reserved_slot_hypothesis(tester, slotted_caches(a));
    if (a.format != CacheFormat::v41_fp4) return;
    swapped_codes_hypothesis(tester, a, [](const WriteMlaCacheArgs& after, int64_t slot) {
      const Tensor codes = PackedParts(after.entry(), after.kv_cache, slot).codes;
      return std::vector{std::span(codes.data, codes.numel())};
    });
  }
};

template Operation define_operation<WriteMlaCacheOp>();

}  // namespace attncheck
