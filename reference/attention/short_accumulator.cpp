#include "reference/attention/short_accumulator.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

// The most that rescalings can lose, as a share of the sum, from whichever key a kernel starts and in either
// direction. A rescaling cannot err by more than it changes the sum.
double lost_in_rescalings(const std::vector<Logit>& keys, double unit) {
  struct Maximum {
    double x;
    double lost;  // from here on
  };
  double most = 0;
  const auto walk = [&](auto key, const auto& end) {
    std::vector<Maximum> maxima;  // those that a kernel meets on its way from `key` back to the start
    for (; key != end; ++key) {
      while (!maxima.empty() && maxima.back().x <= key->x) maxima.pop_back();
      const double lost =
          maxima.empty() ? unit : maxima.back().lost + std::min(unit, maxima.back().x - key->x);
      maxima.push_back({key->x, lost});
      most = std::max(most, lost);
    }
  };
  walk(keys.begin(), keys.end());
  walk(keys.rbegin(), keys.rend());
  return most;
}

struct Span {
  double sum = 0;
  double highest = 0;
  double lowest = 0;

  void add(double term) {
    sum += term;
    highest = std::max(highest, sum);
    lowest = std::min(lowest, sum);
  }
};

// Terms whose sizes lie within one `step` may round alike, up to some place in their order. Gives the sum of
// those groups' squared ranges.
double squares_by_size(const std::vector<double>& terms, double step, double unit) {
  const double last = std::floor(1 / unit);  // no term exceeds the range
  std::vector<Span> bins(static_cast<size_t>(last) + 1);
  for (const double term : terms)
    bins[static_cast<size_t>(std::fmin(std::abs(term) / step, last))].add(std::clamp(term, -step, step));
  double total = 0;
  for (const Span& bin : bins) total += std::pow(bin.highest - bin.lowest, 2);
  return total;
}

// The grid changes as the keys go by, and a tooth's edge may lie at any size.
Channels by_size(const std::vector<Channels>& terms, const Channels& step, double unit) {
  Channels total = Channels::Constant(kInfinity);
  std::vector<double> channel(terms.size());
  for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
    std::ranges::transform(terms, channel.begin(), [&](const Channels& term) { return term[c]; });
    if (!std::ranges::all_of(channel, [](double term) { return std::isfinite(term); })) continue;
    const double in_key_order = squares_by_size(channel, step[c], unit);
    std::ranges::stable_sort(channel, {}, [](double term) { return std::abs(term); });
    total[c] = std::max(in_key_order, squares_by_size(channel, step[c], unit));
  }
  return total;
}

}  // namespace

// The sum lies on the format's grid, so an addition's error is an odd sawtooth in the term. It exceeds
// neither the term nor half a step of that grid.
AccumulatorErrors accumulator_errors(const RowLogits& logits, const std::vector<Channels>& terms,
                                     const Channels& range, double unit, ValueBins& value_bins) {
  const Channels step = unit * range;
  std::vector<Channels> cuts;
  cuts.reserve(terms.size());
  for (const Channels& term : terms) cuts.emplace_back(term.min(step).max(-step));
  const Runs all(std::ssize(cuts), [&](int64_t i) { return cuts[i]; });
  const Channels of_equals = value_bins.squares(
      std::ssize(terms), [&](int64_t i, int64_t c) { return std::abs(terms[i][c]); },
      [&](int64_t i, int64_t c) { return cuts[i][c]; });
  return {all.range + lost_in_rescalings(logits.keys, unit) * range,
          all.squares.max(of_equals).max(by_size(terms, step, unit))};
}

}  // namespace attncheck::reference
