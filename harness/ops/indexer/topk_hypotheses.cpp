#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/ops/indexer/topk_hypotheses.h"
#include "reference/indexer/topk.h"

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
    // With `expand`, the open group follows the last place.
    for (int64_t rank = 0; rank < (args.expand > 1 ? args.chosen(row) : args.k); ++rank) {
      const int64_t name = indices.integer(row, rank * args.expand);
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

// Scores that are spread out, but for the two at each row's cut. Those lie next to each other in `format` if
// `apart`, and else round to one number. With `swapped` they change places.
Case with_close_cut(const Case& c, TopkArgs args, const Format& format, bool apart, bool swapped) {
  args.logits = spread_out(args);
  for (int64_t row = 0; row < args.tokens(); ++row) {
    const std::vector<double> scores = args.window(row);
    if (std::ssize(scores) <= args.k || args.k == 0) continue;
    std::vector<int64_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t j) { return scores[j]; });
    if (swapped) std::swap(order[args.k - 1], order[args.k]);
    for (int64_t rank = 0; rank < std::ssize(order); ++rank) {
      const double size = 4 + std::abs(scores[order[rank]]);
      const double gap = rank == args.k ? 0 : std::ldexp(1.0, -format.mantissa_bits - (apart ? 0 : 2));
      const double score = rank < args.k - 1 ? size : rank > args.k ? -size : 1 + gap;
      args.logits.write(args.logits.at(row, args.start(row) + order[rank]), score);
    }
  }
  Case close = c;
  close.inputs["logits"] = args.logits;
  return close;
}

// Crowded scores all tie in 16 bits, so that any choice among them passes. Two scores are no crowd.
void scores_in_16_bits(HypothesisTester& tester, const TopkArgs& args, DType dtype) {
  const Format format = format_of(dtype);
  const Hypothesis hypothesis{cause::kPrecision, "scores are compared in " + name_of(dtype),
                              "two scores are confused only if they are equal in that type",
                              Evidence::rounding};
  const auto round = [&](Case& other, Contract& /*terms*/) {
    other.inputs["logits"] = mapped(
        other.inputs["logits"], [&](double x, int64_t /*i*/) { return decode(format, encode(format, x)); });
  };
  if (!tester.wants(hypothesis) || !tester.verdict_if(round)) return;
  const Rerunner& kernel = tester.rerunner();
  const auto close = [&](bool apart, bool swapped) {
    return with_close_cut(tester.c(), args, format, apart, swapped);
  };
  const bool is_confirmed = (kernel.fails(close(false, false)) || kernel.fails(close(false, true))) &&
                            kernel.passes(close(true, false)) && kernel.passes(close(true, true));
  tester.accept(hypothesis, Strength::slight, is_confirmed ? kConfirmingBits : 0);
}

void open_group_left_out(HypothesisTester& tester, const TopkArgs& args) {
  tester.as_if(
      {cause::kKeysDropped, "the tokens of the open group are left out", "the rest is right"},
      [&](Case& other, Contract& /*terms*/) {
        const Tensor positions = other.inputs["positions"] = args.positions->clone();
        for (int64_t row = 0; row < args.tokens(); ++row)
          positions.slice(0, row, row + 1).fill(std::max(args.open_group(row).begin, args.expand) - 1);
      });
}

}  // namespace

void topk_hypotheses(HypothesisTester& tester) {
  const auto args = TopkArgs::read(tester.c().inputs, tester.c().params);
  for (const DType dtype : {DType::f16, DType::bf16}) scores_in_16_bits(tester, args, dtype);
  tester.as_if(
      {cause::kExtraKeys, "padding is not -1, so that it would be attended to", "the rest is right"},
      [&](Case& other, Contract& /*terms*/) {
        other.actual["indices"] = mapped(other.actual["indices"], [&](double index, int64_t i) {
          const int64_t row = i / args.width();
          return i % args.width() < args.chosen(row) * args.expand + args.open_group(row).size() ? index : -1;
        });
      });
  if (args.expand > 1) open_group_left_out(tester, args);
  const Shortfall found = shortfall_of(args, tester.c().actual.at("indices"));
  if (!found.is_orderly || (found.is_short && found.is_wrong)) return;
  if (args.expand > 1 && !found.is_short && !found.is_wrong) return;  // the places are right
  // It takes the kernel to show that crowded scores are to blame.
  const Evidence of_crowding = tester.rerunner().has_kernel() ? Evidence::fitted : Evidence::circumstantial;
  const Hypothesis hypothesis =
      found.is_short
          ? Hypothesis{cause::kSelectionShort, "candidates at the cut are lost, and -1 takes their place",
                       "all that are chosen are among the best", Evidence::fitted}
          : Hypothesis{cause::kCandidatesDropped, "candidates near the cut are lost, as from a full buffer",
                       "the indices are valid and distinct, yet better ones are left out", of_crowding};
  if (!tester.wants(hypothesis.cause)) return;
  Case spread = tester.c();
  spread.inputs["logits"] = spread_out(args);
  if (!tester.rerunner().has_kernel() || tester.rerunner().passes(spread))
    tester.accept(hypothesis, Strength::fair);
}

}  // namespace attncheck
