#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/probs_verdict.h"
#include "reference/speculative/sampling.h"

namespace attncheck {
namespace {

// The token that a kernel would draw, given the request and the position at which it stopped.
using FinalDraw = std::function<reference::WeightedSampler(int64_t request, int64_t stop)>;

// Fits if the outputs pass once every final token that `sampler` explains is put right.
void consider_draw(HypothesisTester& tester, const VerifyChainArgs& args, const Hypothesis& hypothesis,
                   const FinalDraw& sampler) {
  constexpr double kRounding = 1e-5;
  tester.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    const Tensor tokens = other.actual["tokens"] = other.actual["tokens"].clone();
    for (int64_t b = 0; b < args.batch(); ++b) {
      const int64_t stop = other.actual["accept_length"].integer(b);
      if (stop < 0 || stop > args.steps()) return;
      const int64_t token = tokens.integer(b, stop);
      const double coin = args.final_coins->real(b);
      const reference::WeightedSampler taken = sampler(b, stop);
      const bool is_explained = token >= 0 && token < args.vocab() && taken.weights()[token] > 0 &&
                                taken.before(token) <= (coin + kRounding) * taken.total() &&
                                taken.through(token) >= (coin - kRounding) * taken.total();
      if (!is_explained) continue;
      const int64_t right = reference::ChainRule(args, b, stop).after_rejection().draw(coin);
      tokens.write(tokens.at(b, stop), static_cast<double>(right));
    }
  });
}

// Rounding can leave the last running sum below a coin that is just under 1. The token that a kernel then
// emits may well be what another distribution gives for that coin.
bool needs_highest_coin(const HypothesisTester& tester) {
  constexpr double kHighest = 1 - 0x1p-20;
  const Tensor& coins = tester.c().inputs.at("final_coins");
  return std::ranges::all_of(std::array{0.3, 0.7, 0.999}, [&](double lower) {
    Case lowered = tester.c();
    lowered.inputs["final_coins"] =
        mapped(coins, [&](double coin, int64_t /*i*/) { return coin > kHighest ? lower : coin; });
    return first_difference(coins, lowered.inputs["final_coins"]) >= 0 && tester.rerunner().passes(lowered);
  });
}

}  // namespace

// The kernel's own cut is taken for granted. If its numbers are then right, the cut is all that is wrong.
void target_probs_hypotheses(HypothesisTester& tester) {
  if (!tester.wants(cause::kSelectionShort)) return;
  const Tensor& probs = tester.c().actual.at("probs");
  const Tensor kept = probs.reshaped({probs.numel()});
  const double exp_error = tester.contract().arithmetic_for(DType::f32, DType::f32).exp_error;
  if (!keeps_too_few(TargetProbsArgs::read(tester.c().inputs, tester.c().params), probs, exp_error)) return;
  tester.as_if({cause::kSelectionShort, "top-k or top-p keeps too few tokens",
                "their probabilities are right for that set", Evidence::fitted},
               [&](Case& other, Contract& /*terms*/) {
                 other.inputs["logits"] = mapped(other.inputs["logits"], [&](double x, int64_t i) {
                   return kept.real(i) > 0 ? x : -kInfinity;
                 });
                 if (other.inputs.erase("top_k") + other.inputs.erase("top_p") == 0)
                   reject("there is no cut");
               });
}

void coin_hypotheses(HypothesisTester& tester) {
  const Case& c = tester.c();
  if (!c.inputs.contains("coins")) return;
  if (needs_highest_coin(tester)) {
    tester.accept({cause::kFallback, "the final token is wrong if its coin lies just under 1",
                   "it passes with lower coins; rounding may leave no running sum above this one"},
                  Strength::fair);
    return;
  }

  // Only what lies exactly on a boundary is decided otherwise once it is moved by the least step.
  if (c.params.contains("threshold_single") && tester.wants(cause::kInclusiveTest)) {
    const auto single = static_cast<float>(*as_real(c.params.at("threshold_single")));
    const char* claim = "the comparison with threshold_single is strict";
    tester.as_if_param({cause::kInclusiveTest, claim}, "threshold_single",
                       double{std::max(std::nextafter(single, 1.0F), 0x1p-126F)});
    Case lowered = c;
    lowered.params["threshold_single"] = double{std::nextafter(single, 0.0F)};
    if (tester.rerunner().passes(lowered)) tester.accept({cause::kInclusiveTest, claim}, Strength::fair);
  }
  for (const char* name : {"coins", "final_coins"}) {
    if (!tester.wants(cause::kInclusiveTest)) continue;
    Case raised = tester.c();
    raised.inputs[name] = mapped(raised.inputs[name], [](double coin, int64_t /*i*/) {
      const float next = std::nextafter(static_cast<float>(coin), 1.0F);
      return next < 1 ? std::max(next, 0x1p-24F) : coin;
    });
    if (!tester.rerunner().passes(raised)) continue;
    tester.accept({cause::kInclusiveTest, "a comparison with a coin is inclusive",
                   fmt::format("it passes once {} are raised by the least step", name)},
                  Strength::fair);
  }
}

void verify_chain_hypotheses(HypothesisTester& tester) {
  coin_hypotheses(tester);
  const auto args = VerifyChainArgs::read(tester.c().inputs, tester.c().params);
  if (!args.given() || needs_highest_coin(tester)) return;
  const std::vector<std::pair<const char*, std::function<int64_t(int64_t)>>> positions{
      {"position 0", [](int64_t /*stop*/) { return 0; }},
      {"the position before", [](int64_t stop) { return std::max<int64_t>(stop - 1, 0); }},
      {"the position after", [&](int64_t stop) { return std::min(stop + 1, args.steps()); }},
      {"the last position", [&](int64_t /*stop*/) { return args.steps(); }}};
  for (const auto& position : positions) {
    const Hypothesis hypothesis{
        cause::kWrongPosition,
        fmt::format("the final token is drawn from the distributions of {}", position.first)};
    consider_draw(tester, args, hypothesis, [&](int64_t b, int64_t stop) {
      const reference::ChainRule rule(args, b, position.second(stop));
      return stop == args.steps() ? reference::WeightedSampler(rule.p) : rule.after_rejection();
    });
    consider_draw(tester, args, hypothesis, [&](int64_t b, int64_t stop) {
      return reference::ChainRule(args, b, position.second(stop)).after_rejection();
    });
  }
  consider_draw(tester, args,
                {cause::kResidual, "after a rejection the token is drawn from p, not from max(p - q, 0)"},
                [&](int64_t b, int64_t stop) {
                  return reference::WeightedSampler(reference::ChainRule(args, b, stop).p);
                });
}

}  // namespace attncheck
