#include "reference/attention/row_weights.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::reference {
namespace {

// A polynomial exp errs periodically, a few times in each ln 2. Within this width its error is a plain curve.
constexpr double kCoarseWidth = 1.0 / 8;

using After = Bins::After;
using Ranked = std::vector<std::pair<double, int32_t>>;  // logits and their indices, largest first

// The parts of the error apply one after another: the query's, the key's, the arithmetic's, and the rest.
Weight weight_of(const Logit& logit, double lse) {
  const double p = std::exp(logit.x - lse);
  const auto raised = [&](double weight, double by, double in_all) {
    return by == 0 ? weight : std::exp(logit.x - lse + in_all);
  };
  const double with_query = raised(p, logit.query, logit.query);
  const double with_key = raised(with_query, logit.operand, logit.query + logit.operand);
  const double with_sums = std::exp(logit.x - lse + logit.query + logit.operand + logit.arithmetic);
  Weight weight{.p = p, .high = raised(with_sums, logit.underflow, logit.delta())};
  // The first order of the query's and the key's errors has a term of its own; the higher ones go here.
  weight.smooth =
      (with_sums - with_key) + (with_key - with_query * (1 + logit.operand)) + with_query * logit.scaling;
  weight.operand = with_query * logit.operand_norm;
  weight.fixed =
      (weight.high - with_sums) + (with_query - p * (1 + logit.query)) + p * logit.query * logit.slope_error;
  return weight;
}

template <class BinOf>
Bins cut(const Ranked& ranked, BinOf bin_of) {
  Bins bins;
  bins.entries.reserve(ranked.size());
  double bin = bin_of(ranked[0]);
  for (size_t i = 0; i + 1 < ranked.size(); ++i) {
    const double next = bin_of(ranked[i + 1]);
    const bool ends = std::exchange(bin, next) != next;
    const bool tied = ranked[i].first == ranked[i + 1].first;
    bins.entries.push_back({ranked[i].second, tied ? After::tie : ends ? After::next_bin : After::next_key});
  }
  bins.entries.push_back({ranked.back().second, After::next_bin});
  return bins;
}

// A counting sort.
Bins by_position(const Bins& bins) {
  std::vector<int32_t> bin_of(bins.entries.size());
  std::vector<int32_t> free_places{0};
  Bins sorted = bins;
  for (int32_t i = 0; i < std::ssize(bins.entries); ++i) {
    bin_of[bins.entries[i].index] = static_cast<int32_t>(free_places.size()) - 1;
    if (bins.entries[i].after == After::next_bin) free_places.push_back(i + 1);
    if (bins.entries[i].after == After::tie) sorted.entries[i].after = After::next_key;
  }
  for (int32_t index = 0; index < std::ssize(bin_of); ++index)
    sorted.entries[free_places[bin_of[index]]++].index = index;
  return sorted;
}

double repeats_of(const Bins& bins) {
  double squares = 0;
  double size = 0;
  for (const Bins::Entry& entry : bins.entries) {
    ++size;
    if (entry.after != After::tie) squares += std::pow(std::exchange(size, 0), 2);
  }
  return std::sqrt(squares);
}

}  // namespace

RowWeights::RowWeights(const RowLogits& logits, double lse, const Arithmetic& arithmetic) {
  Ranked ranked;
  ranked.reserve(logits.keys.size());
  keys.reserve(logits.keys.size());
  for (const Logit& logit : logits.keys) {
    ranked.emplace_back(logit.x, static_cast<int32_t>(keys.size()));
    keys.push_back(weight_of(logit, lse));
    heaviest = std::max(heaviest, keys.back().high);
    largest_delta = std::max(largest_delta, logit.delta());
  }

  const double u = arithmetic.weights.relative;
  const double eta = arithmetic.weights.absolute * heaviest;
  const auto rounding = [&](double weight) { return std::max(u * weight, std::min(weight, eta)); };
  for (Weight& weight : keys) {
    weight.rounding = rounding(weight.high);
    weight.aligned = std::max(weight.high, eta / u);
    const double low = weight.high > 0 ? weight.p * (weight.p / weight.high) : 0;
    least_total += low - rounding(low);
  }
  least_total *= std::max(0.0, 1 - arithmetic.gamma(static_cast<double>(keys.size())));

  std::ranges::sort(ranked, std::greater{}, &Ranked::value_type::first);
  coarse = cut(ranked, [&](const auto& key) { return std::floor((logits.top - key.first) / kCoarseWidth); });
  // Subnormal weights are evenly spaced, and so are their bins. Those get negative numbers.
  fine = cut(ranked, [&](const auto& key) {
    const double p = keys[key.second].p;
    return u * p > eta ? std::floor((logits.top - key.first) / u) : -1 - std::floor(p / eta);
  });
  fine_by_position = by_position(fine);
  some_vanish = keys[ranked.back().second].p < eta;
  repeats = repeats_of(coarse);
}

}  // namespace attncheck::reference
