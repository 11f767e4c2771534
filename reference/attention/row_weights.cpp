#include "reference/attention/row_weights.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::reference {
namespace {

// A polynomial exp errs periodically, a few times in each ln 2. Within this width its error is a plain curve.
constexpr double kCoarseWidth = 1.0 / 8;

using After = Bins::After;
using Sorted = std::vector<std::pair<double, int32_t>>;  // logits and their indices, largest first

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
Bins cut(const Sorted& sorted, BinOf bin_of) {
  const auto last = static_cast<int32_t>(sorted.size()) - 1;
  Bins bins;
  bins.entries.reserve(sorted.size());
  double bin = bin_of(0);
  for (int32_t rank = 0; rank < last; ++rank) {
    const double next = bin_of(rank + 1);
    const After after = std::exchange(bin, next) == next ? After::next_key : After::next_bin;
    bins.entries.push_back({rank, sorted[rank].first == sorted[rank + 1].first ? After::tie : after});
  }
  bins.entries.push_back({last, After::next_bin});
  return bins;
}

// A counting sort of each bin, by the keys' indices.
Bins by_position(const Bins& bins, const Sorted& order) {
  struct Place {
    int32_t rank, bin;
  };
  std::vector<Place> places(order.size());
  std::vector<int32_t> next_free{0};  // in each bin
  Bins sorted = bins;
  for (Bins::Entry& entry : sorted.entries) {
    places[order[entry.rank].second] = {entry.rank, static_cast<int32_t>(next_free.size()) - 1};
    if (entry.after == After::next_bin) next_free.push_back(entry.rank + 1);
    if (entry.after == After::tie) entry.after = After::next_key;
  }
  for (const Place place : places) sorted.entries[next_free[place.bin]++].rank = place.rank;
  return sorted;
}

// `sorted` has the logarithms of the numbers that are rounded, and `top` is the largest of those. number(i)
// is that of key i, in the units of `eta`.
template <class Number>
RoundingBins rounding_bins(const Sorted& sorted, double top, Number number, double u, double eta) {
  const auto depth = [&](int32_t rank) { return top - sorted[rank].first; };
  RoundingBins bins{.coarse =
                        cut(sorted, [&](int32_t rank) { return std::floor(depth(rank) / kCoarseWidth); })};
  // Subnormal numbers are evenly spaced, and so are their bins. Those get negative indices.
  bins.fine = cut(sorted, [&](int32_t rank) {
    const double p = number(sorted[rank].second);
    return u * p > eta ? std::floor(depth(rank) / u) : -1 - std::floor(p / eta);
  });
  bins.fine_by_position = by_position(bins.fine, sorted);
  bins.some_vanish = number(sorted.back().second) < eta;
  return bins;
}

// A scale of 0 makes the value 0, whatever its weight.
double scale_of(const Logit& logit) { return logit.value_unit > 0 ? logit.value_unit : 1; }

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
  Sorted sorted;
  sorted.reserve(logits.keys.size());
  keys.reserve(logits.keys.size());
  for (const Logit& logit : logits.keys) {
    sorted.emplace_back(logit.x, static_cast<int32_t>(keys.size()));
    keys.push_back(weight_of(logit, lse));
    heaviest = std::max(heaviest, keys.back().high);
    largest_delta = std::max(largest_delta, logit.delta());
  }

  const double u = arithmetic.weights.relative;
  const double eta = arithmetic.weights.absolute * heaviest;
  const auto rounding = [&](double weight, double step) {
    return std::max(u * weight, std::min(weight, step));
  };
  underflow = arithmetic.weights.absolute;
  for (size_t i = 0; i < keys.size(); ++i) {
    Weight& weight = keys[i];
    const double scale = logits.scales_weights ? scale_of(logits.keys[i]) : 1;
    weight.rounding = rounding(weight.high, eta);
    weight.scaled_rounding = logits.scales_weights ? rounding(weight.high, eta / scale) : 0;
    underflow = std::max(underflow, arithmetic.weights.absolute / scale);
    const double step = eta / std::min(1.0, scale);
    const bool is_subnormal = arithmetic.flush_below == 0 && u * weight.high < step;
    weight.aligned = is_subnormal ? std::min(weight.high, step) / u : weight.high;
    const double low = weight.high > 0 ? weight.p * (weight.p / weight.high) : 0;
    least_total += low - rounding(low, eta);
  }
  const auto n = static_cast<double>(keys.size());
  least_total *= std::max(0.0, 1 - kAddition * (n + kExtraAdditions) - narrow_error_of_total(arithmetic, n));

  std::ranges::sort(sorted, std::greater{}, &Sorted::value_type::first);
  by_logit.reserve(keys.size());
  ranked.reserve(keys.size());
  for (const auto& [x, index] : sorted) {
    by_logit.push_back(index);
    ranked.push_back(keys[index]);
  }
  bins = rounding_bins(sorted, logits.top, [&](int32_t i) { return keys[i].p; }, u, eta);
  repeats = repeats_of(bins.coarse);
  if (!logits.scales_weights) return;

  for (auto& [x, index] : sorted) x += std::log(scale_of(logits.keys[index]));
  std::ranges::sort(sorted, std::greater{}, &Sorted::value_type::first);
  scaled = rounding_bins(
      sorted, sorted[0].first, [&](int32_t i) { return keys[i].p * scale_of(logits.keys[i]); }, u, eta);
  std::vector<int32_t> rank_of(keys.size());
  for (int32_t rank = 0; rank < std::ssize(keys); ++rank) rank_of[by_logit[rank]] = rank;
  for (Bins* some : {&scaled->coarse, &scaled->fine, &scaled->fine_by_position}) {
    for (Bins::Entry& entry : some->entries) entry.rank = rank_of[sorted[entry.rank].second];
  }
}

}  // namespace attncheck::reference
