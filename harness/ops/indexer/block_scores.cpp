#include "reference/indexer/block_scores.h"

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/diagnose/patterns.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/block_scores_spec.h"

namespace attncheck {
namespace {

// A forced score only has to win. vLLM marks such blocks with this number and with ten times it.
constexpr float kLeastForcedScore = 1e29F;

Verdict judge_forced_blocks(const BlockScoresArgs& a, const Tensor& scores) {
  const std::vector<KeyWindow> windows = a.windows();
  for (int64_t row = 0; row < a.tokens() * a.heads(); ++row) {
    const int64_t t = row / a.heads();
    const int64_t h = row % a.heads();
    const int64_t keys = windows[t].end;
    double rival = -kInfinity;
    for (int64_t c = 0; c < a.valid_columns(keys); ++c) {
      if (!a.is_forced(c, keys)) rival = std::max(rival, scores.real(t, h, c));
    }
    for (int64_t c = 0; c < a.valid_columns(keys); ++c) {
      const double score = scores.real(t, h, c);
      if (!a.is_forced(c, keys) || score == kInfinity || (score >= kLeastForcedScore && score > rival))
        continue;
      return wrong_element("scores", scores, {t, h, c}, kInfinity, 0,
                           "inf for a forced block, or at least 1e29 and above the row's other scores");
    }
  }
  return {};
}

}  // namespace

struct BlockScoresOp {
  static constexpr auto kName = "block_scores";
  using Args = BlockScoresArgs;
  using Spec = BlockScoresSpec;

  static Contract::Schema schema() {
    return {.inputs = {"q", "k_cache", "block_table"},
            .fields = {"query", "kv", "partials", "truncated", "accumulator_bits", "accumulator_span",
                       "flushes_subnormals", "poisoned_keys"}};
  }

  static CaseInfo describe(const Args& a, const Contract& contract) {
    CaseInfo info = index_batch_of(a).describe(a.head_dim(), contract);
    info.summary += fmt::format("; {} of {}; {}; blocks of {}", count_of(a.heads(), "head"), a.head_dim(),
                                name_of(a.q.dtype), a.block);
    info.row_tensors = {"q", "k_cache"};
    info.caches = {"k_cache"};
    info.far = {{"k_cache"}, {"scores"}, {"k_cache"}, {"q"}};
    return info;
  }

  static Tensors solve(const Args& a) { return {{"scores", reference::block_scores(a)}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = contract.arithmetic_for(a.q.dtype, DType::f32);
    const reference::Bounded scores = reference::block_scores(a, arithmetic);
    return both(judge_within("scores", actual.at("scores"), scores.value, scores.bound, arithmetic.out,
                             integers_of(a.requests.cu_seqlens_q)),
                judge_forced_blocks(a, actual.at("scores")));
  }

  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    const Tensor& scores = actual.at("scores");
    const Tensor kept = Tensor::zeros(scores.dtype, scores.shape);
    const std::vector<KeyWindow> windows = a.windows();
    for (int64_t t = 0; t < a.tokens(); ++t) {
      const int64_t valid = a.valid_columns(windows[t].end);
      kept.select(0, t).slice(1, 0, valid).copy_from(scores.select(0, t).slice(1, 0, valid));
    }
    return {{"scores", kept}};
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    Chunks cut = row_chunks(c, a.tokens(), {"q"}, seed);
    for (auto& [piece, first_row] : cut.pieces)
      piece.inputs["seq_lens"] = seq_lens_before_row(c, first_row + piece.inputs.at("q").shape[0]);
    return cut;
  }

  static void probes(HypothesisTester& tester) { alike_pages(tester, "k_cache"); }
};

template Operation define_operation<BlockScoresOp>();

}  // namespace attncheck
