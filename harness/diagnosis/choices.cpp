// Hypotheses about top-k and sampling.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "harness/diagnosis/hypotheses.h"
#include "harness/diagnosis/inquiry.h"
#include "reference/indexer/topk.h"
#include "reference/speculative/sampling.h"

namespace attncheck {
namespace {

struct Shortfall {
  bool is_orderly = true;  // every entry is -1 or a key of its row, and none is repeated
  bool is_short = false;
  bool is_wrong = false;  // a key is chosen though it is not among the best
};

Shortfall shortfall_of(const TopkArgs& args, const Tensor& indices) {
  Shortfall found;
  for (int64_t row = 0; row < args.tokens(); ++row) {
    const std::vector<double> scores = args.window(row);
    const std::vector<int64_t> names = reference::index_names(args, row);
    std::map<int64_t, double> unchosen;
    for (size_t j = 0; j < names.size(); ++j) unchosen[names[j]] = scores[j];
    double cut = kInfinity;
    for (const int64_t j : reference::top_places(scores, args.k)) cut = std::min(cut, scores[j]);
    for (int64_t column = 0; column < args.k; ++column) {
      const int64_t name = indices.integer(row, column);
      if (name == -1) continue;
      const auto chosen = unchosen.extract(name);
      if (chosen.empty()) return {.is_orderly = false};
      found.is_wrong = found.is_wrong || chosen.mapped() < cut;
    }
    const int64_t chosen = std::ssize(names) - std::ssize(unchosen);
    found.is_short = found.is_short || chosen < std::min(args.k, std::ssize(names));
  }
  return found;
}

// Scores in the same order, but all distinct, and spread over the exponents of fp16 and both signs.
Tensor spread_out(const TopkArgs& args) {
  Tensor logits = args.logits.clone();
  for (int64_t row = 0; row < args.tokens(); ++row) {
    const std::vector<double> scores = args.window(row);
    std::vector<int64_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t j) { return scores[j]; });
    for (size_t rank = 0; rank < order.size(); ++rank) {
      const double place = 2 * (static_cast<double>(rank) + 0.5) / static_cast<double>(order.size()) - 1;
      logits.write(logits.at(row, args.start(row) + order[rank]),
                   std::copysign(std::exp2(29 * std::abs(place) - 14), place));
    }
  }
  return logits;
}

// The token that a kernel would draw, given the request and the position at which it stopped.
using FinalDraw = std::function<reference::Lottery(int64_t request, int64_t stop)>;

// Fits if the outputs pass once every final token that `lottery` explains is put right.
void consider_draw(Inquiry& inquiry, const VerifyChainArgs& args, const Hypothesis& hypothesis,
                   const FinalDraw& lottery) {
  constexpr double kRounding = 1e-5;
  inquiry.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    const Tensor tokens = other.actual["tokens"] = other.actual["tokens"].clone();
    for (int64_t b = 0; b < args.batch(); ++b) {
      const int64_t stop = other.actual["accept_length"].integer(b);
      if (stop < 0 || stop > args.steps()) return;
      const int64_t token = tokens.integer(b, stop);
      const double coin = args.final_coins->real(b);
      const reference::Lottery taken = lottery(b, stop);
      const bool is_explained = token >= 0 && token < args.vocab() && taken.weights()[token] > 0 &&
                                taken.before(token) <= (coin + kRounding) * taken.total() &&
                                taken.through(token) >= (coin - kRounding) * taken.total();
      if (!is_explained) continue;
      const int64_t right = reference::ChainRule(args, b, stop).after_rejection().draw(coin);
      tokens.write(tokens.at(b, stop), static_cast<double>(right));
    }
  });
}

}  // namespace

void topk_hypotheses(Inquiry& inquiry) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Format format = format_of(dtype);
    inquiry.as_if_input({cause::kPrecision, "scores are compared in " + name_of(dtype)}, "logits",
                        [&](double x, int64_t /*i*/) { return decode(format, encode(format, x)); });
  }
  const auto args = TopkArgs::read(inquiry.c().inputs, inquiry.c().params);
  inquiry.as_if(
      {cause::kExtraKeys, "padding is not -1, so that it would be attended to", "the rest is right"},
      [&](Case& other, Contract& /*terms*/) {
        other.actual["indices"] = mapped(other.actual["indices"], [&](double index, int64_t i) {
          return i % args.k < args.lengths.integer(i / args.k) ? index : -1;
        });
      });
  const Shortfall found = shortfall_of(args, inquiry.c().actual.at("indices"));
  if (!found.is_orderly || (found.is_short && found.is_wrong)) return;
  // It takes the kernel to show that crowded scores are to blame.
  const Evidence of_crowding = inquiry.lab().has_kernel() ? Evidence::fitted : Evidence::circumstantial;
  const Hypothesis hypothesis =
      found.is_short
          ? Hypothesis{cause::kSelectionShort, "candidates at the cut are lost, and -1 takes their place",
                       "all that are chosen are among the best", Evidence::fitted}
          : Hypothesis{cause::kCandidatesDropped, "candidates near the cut are lost, as from a full buffer",
                       "the indices are valid and distinct, yet better ones are left out", of_crowding};
  if (!inquiry.wants(hypothesis.cause)) return;
  Case spread = inquiry.c();
  spread.inputs["logits"] = spread_out(args);
  if (!inquiry.lab().has_kernel() || inquiry.lab().passes(spread)) inquiry.accept(hypothesis, Strength::fair);
}

// The kernel's own cut is taken for granted. If its numbers are then right, the cut is all that is wrong.
void target_probs_hypotheses(Inquiry& inquiry) {
  if (!inquiry.wants(cause::kSelectionShort)) return;
  const Tensor& probs = inquiry.c().actual.at("probs");
  const Tensor kept = probs.reshaped({probs.numel()});
  const Tensor expected =
      inquiry.lab().operation().reference(inquiry.c()).at("probs").reshaped({probs.numel()});
  int64_t surplus = 0;
  for (int64_t i = 0; i < kept.numel(); ++i)
    surplus += (kept.real(i) > 0 ? 1 : 0) - (expected.real(i) > 0x1p-126 ? 1 : 0);
  if (surplus >= 0) return;
  inquiry.as_if({cause::kSelectionShort, "top-k or top-p keeps too few tokens",
                 "their probabilities are right for that set", Evidence::fitted},
                [&](Case& other, Contract& /*terms*/) {
                  other.inputs["logits"] = mapped(other.inputs["logits"], [&](double x, int64_t i) {
                    return kept.real(i) > 0 ? x : -kInfinity;
                  });
                  if (other.inputs.erase("top_k") + other.inputs.erase("top_p") == 0)
                    reject("there is no cut");
                });
}

void coin_hypotheses(Inquiry& inquiry) {
  const Case& c = inquiry.c();
  if (!c.inputs.contains("coins")) return;
  const Tensor& coins = c.inputs.at("coins");
  inquiry.as_if_input({cause::kWrongPosition, "a request's first coin serves for all its drafts"}, "coins",
                      [&](double /*coin*/, int64_t i) { return coins.real(i / coins.shape[1], 0); });

  // Only what lies exactly on a boundary is decided otherwise once it is moved by the least step.
  if (c.params.contains("threshold_single") && inquiry.wants(cause::kInclusiveTest)) {
    const auto single = static_cast<float>(*as_real(c.params.at("threshold_single")));
    const char* claim = "the comparison with threshold_single is strict";
    inquiry.as_if_param({cause::kInclusiveTest, claim}, "threshold_single",
                        double{std::max(std::nextafter(single, 1.0F), 0x1p-126F)});
    Case lowered = c;
    lowered.params["threshold_single"] = double{std::nextafter(single, 0.0F)};
    if (inquiry.lab().passes(lowered)) inquiry.accept({cause::kInclusiveTest, claim}, Strength::fair);
  }
  for (const char* name : {"coins", "final_coins"}) {
    if (!inquiry.wants(cause::kInclusiveTest)) continue;
    Case raised = inquiry.c();
    raised.inputs[name] = mapped(raised.inputs[name], [](double coin, int64_t /*i*/) {
      const float next = std::nextafter(static_cast<float>(coin), 1.0F);
      return next < 1 ? std::max(next, 0x1p-24F) : coin;
    });
    if (!inquiry.lab().passes(raised)) continue;
    inquiry.accept({cause::kInclusiveTest, "a comparison with a coin is inclusive",
                    fmt::format("it passes once {} are raised by the least step", name)},
                   Strength::fair);
  }
}

void verify_chain_hypotheses(Inquiry& inquiry) {
  coin_hypotheses(inquiry);
  const auto args = VerifyChainArgs::read(inquiry.c().inputs, inquiry.c().params);
  if (!args.given()) return;
  const std::vector<std::pair<const char*, std::function<int64_t(int64_t)>>> positions{
      {"position 0", [](int64_t /*stop*/) { return 0; }},
      {"the position before", [](int64_t stop) { return std::max<int64_t>(stop - 1, 0); }},
      {"the position after", [&](int64_t stop) { return std::min(stop + 1, args.steps()); }},
      {"the last position", [&](int64_t /*stop*/) { return args.steps(); }}};
  for (const auto& position : positions) {
    const Hypothesis hypothesis{
        cause::kWrongPosition,
        fmt::format("the final token is drawn from the distributions of {}", position.first)};
    consider_draw(inquiry, args, hypothesis, [&](int64_t b, int64_t stop) {
      const reference::ChainRule rule(args, b, position.second(stop));
      return stop == args.steps() ? reference::Lottery(rule.p) : rule.after_rejection();
    });
    consider_draw(inquiry, args, hypothesis, [&](int64_t b, int64_t stop) {
      return reference::ChainRule(args, b, position.second(stop)).after_rejection();
    });
  }
  consider_draw(
      inquiry, args,
      {cause::kResidual, "after a rejection the token is drawn from p, not from max(p - q, 0)"},
      [&](int64_t b, int64_t stop) { return reference::Lottery(reference::ChainRule(args, b, stop).p); });
}

}  // namespace attncheck
