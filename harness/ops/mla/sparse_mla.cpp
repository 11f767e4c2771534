#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/limits.h"
#include "core/microscaling.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/attention/unseen_keys.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/mla/sparse_mla_hypotheses.h"
#include "harness/ops/mla/sparse_mla_spec.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

bool has_pow2_scales(const PackedParts& parts) {
  int exponent = 0;
  for (int64_t b = 0; b < parts.layout.blocks(); ++b) {
    if (std::frexp(parts.scale(b), &exponent) != 0.5) return false;
  }
  return true;
}

// What a case's lists of indices hold.
struct ListContents {
  bool negative = false;
  bool duplicates = false;
  bool empty = false;

  explicit ListContents(const SparseMlaArgs& a) {
    std::vector<bool> has_key(a.tokens());
    for (const ListedCache* list : a.lists()) {
      std::vector<int64_t> last_token(list->slots(), -1);  // that lists each slot
      for (int64_t t = 0; t < a.tokens(); ++t) {
        for (int64_t i = 0; i < list->listed(t); ++i) {
          const int64_t slot = list->indices.integer(t, i);
          negative = negative || slot < 0;
          if (slot < 0) continue;
          has_key[t] = true;
          duplicates = std::exchange(last_token[slot], t) == t || duplicates;
        }
      }
    }
    empty = std::find(has_key.begin(), has_key.end(), false) != has_key.end();
  }
};

// Nothing, unless some entry with fp32 scales is listed.
std::optional<bool> lists_only_pow2_scales(const SparseMlaArgs& a) {
  std::optional<bool> pow2;
  for (int64_t t = 0; a.is_packed() && t < a.tokens(); ++t) {
    for (int64_t j = 0; j < a.keys(t) && pow2 != false; ++j) {
      const auto [list, slot] = a.key(t, j);
      if (slot >= 0 && list->layout().format == CacheFormat::v32) pow2 = has_pow2_scales(list->parts(slot));
    }
  }
  return pow2;
}

// The rows of one entry, as views, each with ordinary numbers that could stand in its place.
std::vector<ExcessPoison> replacements_of(const ListedCache& list, int64_t slot) {
  constexpr double kInItsPlace = 4;  // exact in every format; the logit is then large in half the heads
  const auto with = [&](const Tensor& part, uint32_t as_byte) {
    return ExcessPoison{
        part, Tensor::full(part.dtype, part.shape, part.dtype == DType::u8 ? as_byte : kInItsPlace)};
  };
  const Tensor& cache = list.kv_cache;
  if (!list.is_packed())
    return {with(
        {cache.dtype, {cache.shape.back()}, {cache.strides.back()}, list.entry(slot), {}, cache.name}, 0)};
  const PackedParts parts = list.parts(slot);
  return {with(parts.codes, 0x11 * e2m1::encode(kInItsPlace)), with(parts.scales, e8m0::encode(kInItsPlace)),
          with(parts.rope, 0)};
}

bool is_poisoned(const ListedCache& list, int64_t slot) {
  if (!list.is_packed()) return is_poisoned_row(list.kv_cache, list.entry(slot));
  const PackedParts parts = list.parts(slot);
  for (int64_t b = 0; parts.scales.dtype == DType::u8 && b < parts.layout.blocks(); ++b) {
    if (std::isnan(parts.scale(b))) return true;
  }
  return std::ranges::any_of(std::array{&parts.codes, &parts.scales, &parts.rope}, [](const Tensor* part) {
    return part->dtype != DType::u8 && is_poisoned_row(*part, part->data);
  });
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

using SparseRows = SettingRows<SparseMlaSpec, SparseMlaArgs>;

void add_descale_settings(SparseRows& rows) {
  rows.add(Setting::opt_in(Setting::choice("descale", {"none", "tensor"}, "none"), "none"))
      .read(
          [](const SparseMlaArgs& a) { return std::string(a.q_descale || a.kv_descale ? "tensor" : "none"); })
      .shown(" by ");
  rows.add(Setting::opt_in(Setting::flag("wide_descale"), false)).read([](const SparseMlaArgs& a) {
    return (a.q_descale && !is_fp8(a.q.dtype)) || (a.kv_descale && !is_fp8(a.kv_cache.dtype));
  });
}

void add_extra_settings(SparseRows& rows) {
  using S = SparseMlaSpec;
  const auto if_other = [](int64_t (ListedCache::*size)() const) {
    return [size](const SparseMlaArgs& a) {
      return a.extra && (*a.extra.*size)() != (a.*size)() ? std::optional((*a.extra.*size)()) : std::nullopt;
    };
  };
  Names formats{"same"};
  formats.insert(formats.end(), kCacheFormatNames.begin(), kCacheFormatNames.end());
  rows.add(Setting::opt_in(Setting::flag("extra_cache"), false)).member(&S::extra_cache).input().shown();
  rows.add(Setting::opt_in(Setting::choice("extra_format", formats, "same"), "same"))
      .member(&S::extra_format)
      .read([](const SparseMlaArgs& a) -> std::optional<std::string> {
        if (!a.extra) return std::nullopt;
        return a.params.contains("extra_format") ? name_of(a.extra->layout().format) : "same";
      })
      .shown();
  rows.add(Setting::opt_in(Setting::integer("extra_topk", -1, limits::kTokens, -1), int64_t{-1}))
      .classes({1, size_classes::kKeyTile + 1})
      .read(if_other(&ListedCache::topk))
      .shown();
  rows.add(Setting::opt_in(Setting::integer("extra_page_size", 0, limits::kTokens, 0), int64_t{0}))
      .read(if_other(&ListedCache::page_size))
      .shown();
  rows.add(Setting::opt_in(Setting::flag("extra_length"), false))
      .member(&S::extra_length)
      .read([](const SparseMlaArgs& a) {
        return a.extra ? std::optional(a.extra->topk_length.has_value()) : std::nullopt;
      })
      .shown();
}

const Names kInputsOfEachToken{"q", "indices", "topk_length", "extra_indices", "extra_length"};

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
  rows.add(Setting::opt_in(Setting::choice("cache_format", kCacheFormatNames, "v32"), "v32"))
      .member(&S::cache_format)
      .read([](const A& a) { return a.layout().format; })
      .shown();
  add_descale_settings(rows);
  add_extra_settings(rows);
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
    CaseInfo info{.summary = fmt::format("{}; lists of {}; page {}; {} of {}+{}; {}, KV {}, out {}",
                                         count_of(a.tokens(), "token"), a.topk(), a.page_size(),
                                         count_of(a.heads(), "head"), a.latent_dim, a.rope_dim(),
                                         name_of(a.q.dtype), cache_type(a), name_of(a.out_dtype)),
                  .row_tensors = {"q", "out"},
                  .caches = {"kv_cache"},
                  .slots = {"indices"},
                  .page_size = a.page_size(),
                  .permutable = {"lse"},
                  .far = {{"q"}, {"kv_cache"}, {"out"}, {"kv_cache"}}};
    for (const ListedCache* list : a.lists()) {
      if (!list->is_packed()) info.row_tensors.emplace_back(list->names.cache);
      if (list->layout().is_split()) info.whole_pages.emplace_back(list->names.cache);
    }
    if (a.extra) info.far.back() = {"extra_cache"};
    return info;
  }

  static Tensors solve(const Args& a) {
    return reference::attend(reference::sparse_mla_problem(a, /*with_errors=*/false)).named();
  }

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
    const bool takes_poison =
        contract.supports.allows("poison", "nan") || contract.supports.allows("poison", "huge");
    for (const ListedCache* list : a.lists()) {
      if (!list->is_packed() || (takes_poison && !contains(contract.finite_unused, list->names.cache)))
        continue;
      for (int64_t slot = 0; slot < list->slots(); ++slot) {
        if (is_poisoned(*list, slot))
          return fmt::format("the contract needs ordinary values in the unused parts of {}",
                             list->names.cache);
      }
    }
    return "";
  }

  // The slots that a list names past its length.
  static std::vector<ExcessPoison> excess_poison(const Args& a, const Contract& contract) {
    std::vector<ExcessPoison> rows;
    for (const ListedCache* list : a.lists()) {
      std::set<int64_t> named;
      for (int64_t t = 0; contract.poisoned_keys == PoisonedKeys::none && t < a.tokens(); ++t) {
        for (int64_t i = list->listed(t); i < list->topk(); ++i) named.insert(list->indices.integer(t, i));
      }
      for (const int64_t slot : named) {
        if (slot < 0 || slot >= list->slots() || !is_poisoned(*list, slot)) continue;
        for (ExcessPoison& row : replacements_of(*list, slot)) rows.push_back(std::move(row));
      }
    }
    return rows;
  }

  static Case warm_up_case(Case c, const Args& a) { return vary_scale(std::move(c), a.scale); }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    if (a.tokens() < 2) return std::nullopt;
    return one_row(c, pick % a.tokens(), kInputsOfEachToken);
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    return row_chunks(c, a.tokens(), kInputsOfEachToken, seed);
  }

  static constexpr auto hypotheses = sparse_mla_hypotheses;
  static constexpr auto probes = sparse_mla_probes;
};

template Operation define_operation<SparseMlaOp>();

}  // namespace attncheck
