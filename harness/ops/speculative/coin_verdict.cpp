#include "harness/ops/speculative/coin_verdict.h"

#include <algorithm>

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/speculative/draw_verdict.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

using reference::Step;

Verdict judge_node(const VerifySamplingArgs& args, int64_t request, int64_t depth, const Step& step) {
  const reference::TreeRule rule(
      args, request, step.node,
      depth < args.tree.steps ? args.tree.children(request, step.node) : std::vector<int64_t>{});
  const double coin = args.coins->real(request, step.node);
  // A kernel may round the threshold to fp32; the comparison itself is exact, unless p is flushed.
  const double rounded = static_cast<float>(args.threshold_single);
  const double may_pass = rounded > 0 ? std::min(rounded, args.threshold_single) : args.threshold_single;
  const double must_pass = may_pass > 0 ? std::max({rounded, args.threshold_single, reference::kTiniest}) : 0;
  Verdict verdict;
  for (int64_t place = 0; place < std::ssize(rule.children); ++place) {
    const reference::TreeRule::Child& child = rule.children[place];
    const double p = rule.p[child.token];
    const bool accepted = child.node == step.next;
    double excess = accepted ? coin - child.boundary : child.boundary - coin;
    if (accepted ? p == 0 : p >= must_pass) excess = kInfinity;
    if (accepted && p >= may_pass) excess = 0;
    verdict = both(
        verdict, within_slack(excess, reference::boundary_slack(args, rule, place), [&] {
          return fmt::format(
              "it {} node {}, token {} of probability {:.9g}; the coin is {:.9g}, the boundary {:.9g} and "
              "threshold_single {:g}",
              accepted ? "accepts" : "rejects", child.node, child.token, p, coin, child.boundary,
              args.threshold_single);
        }));
    if (accepted) return verdict;
  }
  return both(verdict, judge_draw(FinalWeights(rule.after_rejection()), rule.p,
                                  args.final_coins->real(request), step.token));
}

}  // namespace

Verdict judge_tree_decisions(const VerifySamplingArgs& args, const Tensors& actual) {
  return judge_steps(args.batch(), tree_paths(args.tree, args.vocab(), actual),
                     [&](int64_t request, int64_t depth, const Step& step) {
                       return located(fmt::format("node {}", step.node),
                                      judge_node(args, request, depth, step));
                     });
}

}  // namespace attncheck
