#include "harness/ops/speculative/coin_verdict.h"

#include <algorithm>

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

using reference::Step;

// `excess` is how far the coin lies on the wrong side of a boundary; `describe` is called on a failure.
template <class Describe>
Verdict within(double excess, double slack, const Describe& describe) {
  if (excess <= slack) return {.share = std::max(excess, 0.0) / slack};
  return {Outcome::fail, FailureKind::wrong, describe(), excess / slack};
}

Verdict judge_draw(const reference::WeightedSampler& sampler, const std::vector<double>& p, double coin,
                   int64_t token) {
  const double slack = reference::draw_slack(sampler);
  const bool may_vanish = sampler.total() <= slack;  // all its weights may be flushed
  if (may_vanish && p[token] > 0) {
    if (std::ranges::count(p, 0.0) + 1 == std::ssize(p)) return {};
    return {
        Outcome::weak, FailureKind::none,
        fmt::format("any possible final token would pass, since its weights sum to {:.2g}, which fp32 may "
                    "flush to 0; weights that sum to more than 1e-30 would decide it",
                    sampler.total())};
  }
  const double mark = coin * sampler.total();
  const double excess = std::max(sampler.before(token) - mark, mark - sampler.through(token));
  const bool possible = sampler.weights()[token] > 0;
  return within(possible ? excess : kInfinity, slack, [&] {
    const std::string why =
        possible        ? fmt::format("which needs a coin from {:.9g} to {:.9g}, ± {:.2g}",
                                      sampler.before(token) / sampler.total(),
                                      sampler.through(token) / sampler.total(), slack / sampler.total())
        : p[token] == 0 ? "whose probability is 0"
                        : "to which the rejection leaves no weight";
    return fmt::format("the final token is {}, {}; the coin, {:.9g}, gives token {}", token, why, coin,
                       sampler.draw(coin));
  });
}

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
        verdict, within(excess, reference::boundary_slack(args, rule, place), [&] {
          return fmt::format(
              "it {} node {}, token {} of probability {:.9g}; the coin is {:.9g}, the boundary {:.9g} and "
              "threshold_single {:g}",
              accepted ? "accepts" : "rejects", child.node, child.token, p, coin, child.boundary,
              args.threshold_single);
        }));
    if (accepted) return verdict;
  }
  return both(verdict,
              judge_draw(rule.after_rejection(), rule.p, args.final_coins->real(request), step.token));
}

Verdict judge_position(const VerifyChainArgs& args, int64_t request, const Step& step) {
  const reference::ChainRule rule(args, request, step.node);
  const bool accepted = step.next >= 0;
  Verdict verdict;
  if (step.node < args.steps()) {
    const int64_t draft = args.draft_tokens->integer(request, step.node);
    const double coin = args.coins->real(request, step.node);
    const double p = rule.p[draft];
    const double q = rule.q[draft];
    const double excess = !accepted ? p - coin * q : p == 0 ? kInfinity : coin * q - p;
    // One product, or an approximate division that is off by a few units; any of the three may be flushed.
    verdict = within(excess, 8 * reference::kEps * p + reference::kTiniest * (2 + q), [&] {
      return fmt::format("it {} token {}, with p {:.9g}, q {:.9g} and a coin of {:.9g}",
                         accepted ? "accepts" : "rejects", draft, p, q, coin);
    });
  }
  if (accepted) return verdict;
  return both(verdict,
              judge_draw(rule.after_rejection(), rule.p, args.final_coins->real(request), step.token));
}

}  // namespace

Verdict judge_tree_decisions(const VerifySamplingArgs& args, const Tensors& actual) {
  return judge_steps(args.batch(), tree_paths(args.tree, args.vocab(), actual),
                     [&](int64_t request, int64_t depth, const Step& step) {
                       return located(fmt::format("node {}", step.node),
                                      judge_node(args, request, depth, step));
                     });
}

Verdict judge_chain_decisions(const VerifyChainArgs& args, const Tensors& actual) {
  return judge_steps(args.batch(), chain_paths(args.draft_tokens, args.vocab(), actual),
                     [&](int64_t request, int64_t /*depth*/, const Step& step) {
                       return located(fmt::format("position {}", step.node),
                                      judge_position(args, request, step));
                     });
}

}  // namespace attncheck
