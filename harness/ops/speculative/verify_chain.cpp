#include "harness/ops/define.h"
#include "harness/ops/speculative/chain_spec.h"
#include "harness/ops/speculative/chain_verdict.h"
#include "harness/ops/speculative/distribution_verdict.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/non_finite_rows.h"

namespace attncheck {

struct VerifyChainOp {
  static constexpr auto kName = "verify_chain";
  using Args = VerifyChainArgs;
  using Spec = ChainSpec;
  using NonFinite = NonFiniteChain;

  static Contract::Schema schema() {
    return {.inputs = {"draft_tokens", "target_probs", "draft_probs", "coins", "final_coins", "noise",
                       "bonus_tokens"},
            .fields = {"coins"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info{.summary = acceptance_summary(a.target_probs, count_of(a.steps(), "draft")) +
                             (a.given() ? "" : "; own coins"),
                  .row_tensors = {"target_probs"}};
    if (a.draft_probs) info.row_tensors.emplace_back("draft_probs");
    if (a.noise) info.row_tensors.emplace_back("noise");
    for (const std::string& name : info.row_tensors) info.far.push_back({name});
    return info;
  }

  static Tensors solve(const Args& a) { return reference::verify_chain(a); }

  static Verdict judge(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return a.given() ? judge_chain_decisions(a, actual) : judge_chain_distribution(a, actual);
  }

  static constexpr auto unsupported = other_coins;
  static constexpr auto hypotheses = verify_chain_hypotheses;
};

template Operation define_operation<VerifyChainOp>();

}  // namespace attncheck
