#include "reference/indexer/indexer.h"
#include "core/error.h"
#include "harness/ops/cache/reserved_slot.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/index_logits.h"
#include "harness/ops/indexer/indexer_spec.h"
#include "harness/ops/indexer/indexer_verdict.h"
#include "harness/ops/indexer/non_finite_scores.h"
#include "harness/ops/indexer/projection_arithmetic.h"
#include "harness/ops/indexer/projection_hypotheses.h"

namespace attncheck {

struct IndexerOp {
  static constexpr auto kName = "indexer";
  using Args = IndexerArgs;
  using Spec = IndexerSpec;

  static Contract::Schema schema() {
    Names fields = kLogitsFields;
    for (const std::string& name : kProjectionFields) {
      if (!contains(fields, name)) fields.push_back(name);
    }
    fields.emplace_back("scale_floor");
    return {.inputs = {"hidden", "q_latent", "cache", "block_table"},
            .optional_outputs = Args::kIntermediates,
            .fields = fields};
  }

  static CaseInfo describe(const Args& a, const Contract& contract) {
    CaseInfo info = batch_of(a).describe(a.cache.shape.back(), contract);
    if (!a.is_quantized()) info.row_tensors = {"cache"};
    info.row_tensors.insert(info.row_tensors.end(), {"hidden", "q_latent", "wq", "wk", "w_gate", "q_codes"});
    info.slots = {"slot_mapping"};
    info.page_size = a.page_size();
    info.fixed_pages = a.mapping.pages_to_reserved(a.page_size());
    info.far = {{"cache"}, {"logits", "indices"}, {"cache"}, {"hidden", "q_codes"}};

    Names parts{info.summary, fmt::format("k {}", a.k), kIndexerFormNames[static_cast<size_t>(a.form)]};
    if (has_ranks(a.form)) parts.back() += " on " + count_of(a.ranks, "rank");
    if (a.is_quantized()) parts.push_back(name_of(a.scaling.format));
    parts.push_back(ProjectionSpec::summary_of(a.project));
    info.summary = join(parts, "; ");
    return info;
  }

  static Tensors solve(const Args& a) { return reference::indexer(a); }

  // The intermediates are defined only in rows that are scored.
  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    const std::vector<KeyWindow> windows = a.windows();
    const int64_t real_rows = a.requests.cu_seqlens_q.integer(a.requests.paging.batch);
    Tensors kept{{"cache", actual.at("cache")}, {"indices", actual.at("indices").slice(0, 0, real_rows)}};
    for (const std::string& name : IndexerArgs::kIntermediates) {
      if (a.is_keys_only() || !actual.contains(name)) continue;
      const Tensor& copy = kept[name] =
          name == "logits" ? inside_windows(actual.at(name), windows) : actual.at(name).clone();
      for (int64_t t = 0; t < a.tokens(); ++t) {
        if (windows[t].end == 0) copy.select(0, t).fill(0);
      }
    }
    return kept;
  }

  static void hypotheses(HypothesisTester& tester) {
    projection_hypotheses(tester);
    reserved_slot_hypothesis(tester, [](const Case& c) {
      const Args a = Args::read(c.inputs, c.params);
      const KeyPages keys = a.keys_in(a.cache);
      return keys.scale_bytes ? std::vector{keys.codes, *keys.scale_bytes} : std::vector{keys.codes};
    });
  }

  using NonFinite = NonFiniteIndexer;
  static constexpr auto judge = judge_indexer;
};

template Operation define_operation<IndexerOp>();

}  // namespace attncheck
