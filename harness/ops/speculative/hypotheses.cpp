#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/probs_verdict.h"
#include "reference/speculative/block_rule.h"
#include "reference/speculative/sampling.h"
#include "reference/speculative/target_probs.h"

namespace attncheck {
namespace {

// Of a request that the kernel stopped after so many drafts.
using FinalDraw = std::function<reference::WeightedSampler(int64_t request, int64_t stop)>;
using ExplainsToken = std::function<bool(int64_t request, int64_t stop, int64_t token)>;

// What the target's row is multiplied by in the residual.
double ratio_at(const VerifyChainArgs& args, int64_t request, int64_t stop) {
  if (args.rule == AcceptanceRule::token || args.is_greedy(request)) return 1;
  return reference::block_ratios(args, request, reference::drafts_of(args, request))[stop];
}

// Fits if the outputs pass once every final token that it `explains` is put right.
void consider_final_token(HypothesisTester& tester, const VerifyChainArgs& args, const Hypothesis& hypothesis,
                          const ExplainsToken& explains) {
  tester.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    const Tensor tokens = other.actual["tokens"] = other.actual["tokens"].clone();
    for (int64_t b = 0; b < args.batch(); ++b) {
      const int64_t stop = other.actual["accept_length"].integer(b);
      if (stop < 0 || stop > args.drafts(b)) return;
      if (!explains(b, stop, tokens.integer(b, stop))) continue;
      const reference::WeightedSampler right =
          reference::ChainRule(args, b, stop).after_rejection(ratio_at(args, b, stop));
      tokens.write(tokens.at(b, stop), static_cast<double>(reference::draw_last_token(args, b, right)));
    }
  });
}

// The kernel would draw from `sampler`.
void consider_draw(HypothesisTester& tester, const VerifyChainArgs& args, const Hypothesis& hypothesis,
                   const FinalDraw& sampler) {
  constexpr double kRounding = 1e-5;
  consider_final_token(tester, args, hypothesis, [&](int64_t b, int64_t stop, int64_t token) {
    if (token < 0 || token >= args.vocab() || args.is_greedy(b) || stop == args.target_rows(b)) return false;
    const reference::WeightedSampler taken = sampler(b, stop);
    if (args.noise) return taken.race(reference::noise_of(args, b)) == token;
    const double coin = args.final_coins->real(b);
    return taken.weights()[token] > 0 && taken.before(token) <= (coin + kRounding) * taken.total() &&
           taken.through(token) >= (coin - kRounding) * taken.total();
  });
}

void consider_cut_requests(HypothesisTester& tester, const VerifyChainArgs& args) {
  const auto ends_at_cut = [&](int64_t b, int64_t stop) {
    return args.is_cut_short(b) && stop == args.drafts(b);
  };
  if (args.bonus_tokens) {
    consider_final_token(
        tester, args, {cause::kWrongPosition, "a request that a draft of -1 cut short takes its bonus token"},
        [&](int64_t b, int64_t stop, int64_t token) {
          return ends_at_cut(b, stop) && token == args.bonus_tokens->integer(b);
        });
  }
  if (!args.draft_probs) return;
  consider_draw(tester, args,
                {cause::kResidual, "at a draft of -1 the token is drawn from max(p - q, 0), not from p"},
                [&](int64_t b, int64_t stop) {
                  const reference::ChainRule rule(args, b, stop);
                  if (!ends_at_cut(b, stop)) return rule.after_rejection(ratio_at(args, b, stop));
                  std::vector<double> rest = reference::row_of(*args.draft_probs, b, stop);
                  for (size_t x = 0; x < rest.size(); ++x) rest[x] = std::fdim(rule.p[x], rest[x]);
                  return reference::WeightedSampler(rest, rule.p);
                });
}

// Top-p then goes by the mass that min-p leaves.
void consider_early_min_p(HypothesisTester& tester, const TargetProbsArgs& args) {
  if (!args.min_p || !args.top_p) return;
  tester.as_if(
      {cause::kSelectionShort, "min-p is applied before top-p"}, [&](Case& other, Contract& /*terms*/) {
        const Tensor logits = other.inputs["logits"] = args.logits.clone();
        for (int64_t b = 0; b < args.batch(); ++b) {
          const reference::Sampler alone{args.temperature.real(b), args.vocab(), 1, args.min_p->real(b)};
          for (int64_t node = 0; node < args.nodes(); ++node) {
            const std::vector<double> p = alone.probabilities(args.scores(b, node));
            for (int64_t x = 0; x < args.vocab(); ++x) {
              if (p[x] == 0) logits.write(logits.at(b, node, x), -kInfinity);
            }
          }
        }
        other.inputs.erase("min_p");
      });
}

// Rounding can leave the last running sum below a coin that is just under 1. The token that a kernel then
// emits may well be what another distribution gives for that coin.
bool needs_highest_coin(const HypothesisTester& tester) {
  constexpr double kHighest = 1 - 0x1p-20;
  if (!tester.c().inputs.contains("final_coins")) return false;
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
  const auto args = TargetProbsArgs::read(tester.c().inputs, tester.c().params);
  if (!keeps_too_few(args, probs, exp_error)) return;
  consider_early_min_p(tester, args);
  tester.as_if(
      {cause::kSelectionShort,
       args.min_p ? "top-k, top-p or min-p keeps too few tokens" : "top-k or top-p keeps too few tokens",
       "their probabilities are right for that set", Evidence::fitted},
      [&](Case& other, Contract& /*terms*/) {
        other.inputs["logits"] = mapped(
            other.inputs["logits"], [&](double x, int64_t i) { return kept.real(i) > 0 ? x : -kInfinity; });
        if (other.inputs.erase("top_k") + other.inputs.erase("top_p") + other.inputs.erase("min_p") == 0)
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
    if (!c.inputs.contains(name) || !tester.wants(cause::kInclusiveTest)) continue;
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
  const std::vector<std::pair<const char*, std::function<int64_t(int64_t, int64_t)>>> positions{
      {"position 0", [](int64_t /*stop*/, int64_t /*last*/) { return 0; }},
      {"the position before", [](int64_t stop, int64_t /*last*/) { return std::max<int64_t>(stop - 1, 0); }},
      {"the position after", [](int64_t stop, int64_t last) { return std::min(stop + 1, last); }},
      {"the last position", [](int64_t /*stop*/, int64_t last) { return last; }}};
  for (const auto& position : positions) {
    const Hypothesis hypothesis{
        cause::kWrongPosition,
        fmt::format("the final token is drawn from the distributions of {}", position.first)};
    consider_draw(tester, args, hypothesis, [&](int64_t b, int64_t stop) {
      const reference::ChainRule rule(args, b, position.second(stop, args.drafts(b)));
      return stop == args.drafts(b) ? reference::WeightedSampler(rule.p)
                                    : rule.after_rejection(ratio_at(args, b, stop));
    });
    consider_draw(tester, args, hypothesis, [&](int64_t b, int64_t stop) {
      return reference::ChainRule(args, b, position.second(stop, args.drafts(b)))
          .after_rejection(ratio_at(args, b, stop));
    });
  }
  consider_draw(tester, args,
                {cause::kResidual, "after a rejection the token is drawn from p, not from max(p - q, 0)"},
                [&](int64_t b, int64_t stop) {
                  return reference::WeightedSampler(reference::ChainRule(args, b, stop).p);
                });
  if (args.rule == AcceptanceRule::block) {
    consider_draw(
        tester, args, {cause::kResidual, "the token is drawn from max(p - q, 0), not from max(r * p - q, 0)"},
        [&](int64_t b, int64_t stop) { return reference::ChainRule(args, b, stop).after_rejection(); });
    tester.as_if_input(
        {cause::kStopsEarly, "the first coin that fails ends the search, as under the token rule"}, "coins",
        [&](double coin, int64_t i) {
          const int64_t steps = tester.c().inputs.at("coins").shape[1];
          const bool is_later = i % steps > tester.c().actual.at("accept_length").integer(i / steps);
          return is_later ? 1 - 0x1p-24 : coin;
        });
  }
  if (tester.c().inputs.contains("noise")) {
    tester.as_if_input({cause::kSign, "the weights are multiplied by the noise, not divided by it"}, "noise",
                       [](double noise, int64_t /*i*/) { return 1 / noise; });
  }
  consider_cut_requests(tester, args);
}

}  // namespace attncheck
