// docs/internals/bounds/speculative.md derives the allowances.
#include "harness/ops/speculative/chain_verdict.h"

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/speculative/draw_verdict.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/block_rule.h"
#include "reference/speculative/block_slack.h"

namespace attncheck {
namespace {

using reference::BlockRange;
using reference::ChainRule;
using reference::Step;

Verdict judge_last_token(const VerifyChainArgs& args, int64_t request, const ChainRule& rule,
                         const FinalWeights& weights, int64_t token) {
  if (args.noise) return judge_race(weights, rule.p, rule.q, reference::noise_of(args, request), token);
  return judge_draw(weights, rule.p, args.final_coins->real(request), token);
}

Verdict judge_greedy_step(const VerifyChainArgs& args, int64_t request, const Step& step) {
  const std::vector<double> p = reference::row_of(args.target_probs, request, step.node);
  if (!may_be_argmax(p, step.token, false)) {
    return Verdict::failure(
        FailureKind::wrong,
        fmt::format("it {} token {}, but the request is greedy and the argmax is token {}",
                    step.next < 0 ? "emits" : "accepts", step.token, reference::argmax(p)));
  }
  if (step.next < 0 && step.node < args.drafts(request) &&
      args.draft_tokens->integer(request, step.node) == step.token) {
    return Verdict::failure(
        FailureKind::wrong,
        fmt::format("it rejects token {}, but the request is greedy and that is the argmax", step.token));
  }
  return {};
}

Verdict judge_token_step(const VerifyChainArgs& args, int64_t request, const Step& step) {
  const ChainRule rule(args, request, step.node);
  const bool accepted = step.next >= 0;
  Verdict verdict;
  if (step.node < args.drafts(request)) {
    const int64_t draft = args.draft_tokens->integer(request, step.node);
    const double coin = args.coins->real(request, step.node);
    const double p = rule.p[draft];
    const double q = rule.q[draft];
    const double excess = !accepted ? p - coin * q : p == 0 ? kInfinity : coin * q - p;
    // One product, or an approximate division that is off by a few units; any of the three may be flushed.
    verdict = within_slack(excess, 8 * reference::kEps * p + reference::kTiniest * (2 + q), [&] {
      return fmt::format("it {} token {}, with p {:.9g}, q {:.9g} and a coin of {:.9g}",
                         accepted ? "accepts" : "rejects", draft, p, q, coin);
    });
  }
  if (accepted) return verdict;
  return both(verdict,
              judge_last_token(args, request, rule, FinalWeights(rule.after_rejection()), step.token));
}

// One request under the block rule, which the kernel stopped after `length` drafts.
class BlockStop {
 public:
  BlockStop(const VerifyChainArgs& args, int64_t request, int64_t length)
      : args_(args),
        request_(request),
        length_(length),
        ratios_(reference::block_ratios(args, request, reference::drafts_of(args, request))),
        ranges_(reference::ratio_ranges(args, request)) {}

  // That prefix must be able to pass, and each longer one to fail.
  Verdict judge_length() const {
    Verdict verdict;
    for (int64_t i = std::max<int64_t>(length_, 1); i < std::ssize(ratios_) && !verdict.failed(); ++i)
      verdict = both(verdict, judge_prefix(i));
    return verdict;
  }

  // If the kernel's residual may be all 0, it may also draw from p.
  Verdict judge_token(int64_t token) const {
    const ChainRule rule(args_, request_, length_);
    const auto judge = [&](const FinalWeights& weights) {
      return judge_last_token(args_, request_, rule, weights, token);
    };
    const double ratio = ratios_[length_];
    if (length_ + 1 == std::ssize(ratios_) || ranges_[length_].least == 1)
      return judge(FinalWeights(rule.after_rejection(ratio)));
    const std::vector<double> residual = rule.residual(ratio);
    FinalWeights weights(reference::WeightedSampler(residual, residual));
    for (size_t x = 0; x < residual.size(); ++x) {
      const BlockRange range = reference::weight_range(ranges_[length_], rule.p[x], rule.q[x]);
      weights.least[x] = range.least;
      weights.most[x] = range.most;
    }
    if (std::ranges::max(weights.least) == 0) {
      Verdict from_target = judge(FinalWeights(reference::WeightedSampler(rule.p)));
      if (!from_target.failed() || (weights.exact.total() == 0 && weights.most[token] == 0))
        return from_target;
    }
    return judge(weights);
  }

 private:
  Verdict judge_prefix(int64_t i) const {
    const double coin = args_.coins->real(request_, i - 1);
    const double boundary = reference::block_boundary(args_, request_, i, ratios_[i]);
    const BlockRange range = reference::boundary_range(args_, request_, i, ranges_[i]);
    const bool passed = i == length_;
    const double excess = !passed ? boundary - coin : range.most == 0 ? kInfinity : coin - boundary;
    const double slack = (passed ? range.most - boundary : boundary - range.least) + reference::kTiniest;
    return within_slack(excess, slack, [&] {
      return fmt::format(
          "it accepts {}, but the prefix of {} {}: its coin is {:.9g}, its h {:.9g} ± {:.2g} and its r "
          "{:.9g}",
          count_of(length_, "draft"), i, passed ? "fails" : "passes", coin, boundary, slack, ratios_[i]);
    });
  }

  const VerifyChainArgs& args_;
  int64_t request_;
  int64_t length_;
  std::vector<double> ratios_;
  std::vector<BlockRange> ranges_;
};

// The reader of paths has checked a bonus token. The block rule decides once, at the last step.
Verdict judge_position(const VerifyChainArgs& args, int64_t request, const Step& step) {
  const bool is_bonus = step.node == args.target_rows(request);
  if (is_bonus && step.node == 0) return {};
  if (args.is_greedy(request)) return is_bonus ? Verdict{} : judge_greedy_step(args, request, step);
  if (args.rule == AcceptanceRule::token) return is_bonus ? Verdict{} : judge_token_step(args, request, step);
  if (step.next >= 0) return {};
  const BlockStop stop(args, request, step.node);
  const Verdict length = stop.judge_length();
  return length.failed() || is_bonus ? length : both(length, stop.judge_token(step.token));
}

}  // namespace

Verdict judge_chain_decisions(const VerifyChainArgs& args, const Tensors& actual) {
  return judge_steps(
      args.batch(), chain_paths(args, actual), [&](int64_t request, int64_t /*depth*/, const Step& step) {
        return located(fmt::format("position {}", step.node), judge_position(args, request, step));
      });
}

}  // namespace attncheck
