#include <algorithm>
#include <cmath>
#include <set>

#include "core/limits.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/attention/unseen_keys.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/mla/sparse_mla_spec.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

bool has_pow2_scales(const SparseMlaArgs& a, int64_t slot) {
  const Tensor scales = PackedParts(a.layout(), a.entry(slot)).scales;
  int exponent = 0;
  for (int64_t b = 0; b < scales.shape[0]; ++b) {
    if (std::frexp(scales.real(b), &exponent) != 0.5) return false;
  }
  return true;
}

// What a case's lists of indices hold.
struct ListContents {
  bool negative = false;
  bool duplicates = false;
  bool empty = false;

  explicit ListContents(const SparseMlaArgs& a) {
    std::vector<int64_t> last_token(a.kv_cache.shape[0] * a.page_size(), -1);  // that lists each slot
    for (int64_t t = 0; t < a.tokens(); ++t) {
      int64_t skipped = 0;
      for (int64_t i = 0; i < a.listed(t); ++i) {
        const int64_t slot = a.indices.integer(t, i);
        skipped += slot < 0 ? 1 : 0;
        if (slot >= 0) duplicates = std::exchange(last_token[slot], t) == t || duplicates;
      }
      negative = negative || skipped > 0;
      empty = empty || skipped == a.listed(t);
    }
  }
};

// Nothing, unless some packed entry is listed.
std::optional<bool> lists_only_pow2_scales(const SparseMlaArgs& a) {
  std::optional<bool> pow2;
  for (int64_t t = 0; a.is_packed() && t < a.tokens(); ++t) {
    for (int64_t i = 0; i < a.listed(t) && pow2 != false; ++i) {
      if (const int64_t slot = a.indices.integer(t, i); slot >= 0) pow2 = has_pow2_scales(a, slot);
    }
  }
  return pow2;
}

// The rows of numbers in one entry, as views.
std::vector<Tensor> parts_of(const SparseMlaArgs& a, int64_t slot) {
  const Tensor& cache = a.kv_cache;
  if (!a.is_packed())
    return {{cache.dtype, {cache.shape.back()}, {cache.strides.back()}, a.entry(slot), {}, cache.name}};
  const PackedParts parts(a.layout(), a.entry(slot));
  return {parts.codes, parts.scales, parts.rope};
}

bool is_poisoned(const SparseMlaArgs& a, int64_t slot) {
  return std::ranges::any_of(parts_of(a, slot),
                             [](const Tensor& part) { return is_poisoned_row(part, part.data); });
}

std::string cache_type(const SparseMlaArgs& a) {
  return a.is_packed() ? "packed" : name_of(a.kv_cache.dtype);
}

// As much of attention's arguments as the settings that it lends read.
AttentionArgs lent_args(const SparseMlaArgs& sparse) {
  AttentionArgs a;
  a.q = sparse.q;
  a.paging = {.form = KeyForm::block_table, .page_size = sparse.page_size()};
  a.sinks = sparse.sinks;
  a.scale = sparse.scale;
  a.out_dtype = sparse.out_dtype;
  return a;
}

}  // namespace

SettingRows<SparseMlaSpec, SparseMlaArgs> SparseMlaSpec::settings() {
  using S = SparseMlaSpec;
  using A = SparseMlaArgs;
  SettingRows<S, A> rows;
  rows.add_part(
      latent_settings({"sinks", "infinite_sinks", "sink_dtype"}),
      [](const S& s) { return s.dense.attention; }, lent_args);
  add_entry_settings(rows, &A::heads, &A::latent_dim);
  Names cache_types = names_of(kInputTypes);
  cache_types.emplace_back("packed");
  rows.add(Setting::choice("kv_dtype", cache_types)).read(cache_type);
  rows.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
  rows.add(Setting::integer("topk", 0, limits::kTokens))
      .classes(size_classes::kKeys)
      .tile(size_classes::kKeyTile)
      .read(&A::topk);
  rows.add(Setting::flag("empty_rows"))
      .member(&S::empty_rows)
      .read([](const A& a) { return ListContents(a).empty; })
      .shown();
  rows.add(Setting::flag("duplicates"))
      .member(&S::duplicates)
      .read([](const A& a) { return ListContents(a).duplicates; })
      .shown();
  rows.add(Setting::flag("negative_indices"))
      .member(&S::negative_indices)
      .read([](const A& a) { return ListContents(a).negative; })
      .shown();
  rows.add(Setting::flag("topk_length")).member(&S::topk_length).input().shown();
  rows.add(Setting::flag("pow2_scale")).read(lists_only_pow2_scales).shown();
  return rows;
}

struct SparseMlaOp {
  static constexpr auto kName = "sparse_mla";
  using Args = SparseMlaArgs;
  using Spec = SparseMlaSpec;

  static Contract::Schema schema() {
    return {.inputs = kSparseMlaInputs,
            .optional_outputs = {"lse"},
            .fields = softmax_fields({"empty_lse", "sink_in_lse"})};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = fmt::format("{}; lists of {}; page {}; {} of {}+{}; {}, KV {}, out {}",
                                   count_of(a.tokens(), "token"), a.topk(), a.page_size(),
                                   count_of(a.heads(), "head"), a.latent_dim, a.rope_dim(),
                                   name_of(a.q.dtype), cache_type(a), name_of(a.out_dtype)),
            .row_tensors = a.is_packed() ? Names{"q", "out"} : Names{"q", "kv_cache", "out"},
            .caches = {"kv_cache"},
            .slots = {"indices"},
            .page_size = a.page_size(),
            .permutable = {"lse"},
            .far = {{"q"}, {"kv_cache"}, {"out"}, {"kv_cache"}}};
  }

  static Tensors solve(const Args& a) { return reference::attend(reference::sparse_mla_problem(a)).named(); }

  static Tensors defined_outputs(const Args& a, const Contract& contract, const Tensors& actual) {
    return leading_tokens(actual, contract, a.tokens());
  }

  static Verdict judge(Args a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = contract.arithmetic_for(a.q.dtype, a.out_dtype);
    reference::Expectation expectation = reference::expect(reference::sparse_mla_problem(a), arithmetic);
    if (a.sinks && !contract.conventions.sink_in_lse && actual.contains("lse")) {
      a.sinks.reset();
      replace_lse(expectation, reference::expect(reference::sparse_mla_problem(a), arithmetic));
    }
    return judge_state(expectation, defined_outputs(a, contract, actual), contract, arithmetic.out);
  }

  static std::string unmet_precondition(const Args& a, const Contract& contract) {
    const int64_t slots = a.kv_cache.shape[0] * a.page_size();
    if (a.is_packed() &&
        (contains(contract.finite_unused, "kv_cache") ||
         !(contract.supports.allows("poison", "nan") || contract.supports.allows("poison", "huge")))) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (is_poisoned(a, slot)) return "the contract needs ordinary values in the unused parts of kv_cache";
      }
    }
    return "";
  }

  // The slots that a list names past its length.
  static std::vector<ExcessPoison> excess_poison(const Args& a, const Contract& contract) {
    const int64_t slots = a.kv_cache.shape[0] * a.page_size();
    std::set<int64_t> named;
    for (int64_t t = 0; contract.poisoned_keys == PoisonedKeys::none && t < a.tokens(); ++t) {
      for (int64_t i = a.listed(t); i < a.topk(); ++i) named.insert(a.indices.integer(t, i));
    }
    constexpr double kInItsPlace = 4;  // exact in every format; the logit is then large in half the heads
    std::vector<ExcessPoison> rows;
    for (const int64_t slot : named) {
      if (slot < 0 || slot >= slots || !is_poisoned(a, slot)) continue;
      for (const Tensor& part : parts_of(a, slot))
        rows.push_back({part, Tensor::full(part.dtype, part.shape, kInItsPlace)});
    }
    return rows;
  }

  static Case warm_up_case(Case c, const Args& a) { return vary_scale(std::move(c), a.scale); }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    if (a.tokens() < 2) return std::nullopt;
    return one_row(c, pick % a.tokens(), {"q", "indices", "topk_length"});
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    return row_chunks(c, a.tokens(), {"q", "indices", "topk_length"}, seed);
  }

  static constexpr auto hypotheses = sparse_mla_hypotheses;
  static constexpr auto probes = sparse_mla_probes;
};

template Operation define_operation<SparseMlaOp>();

}  // namespace attncheck
