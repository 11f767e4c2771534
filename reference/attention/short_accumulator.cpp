#include "reference/attention/short_accumulator.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

// How often a running maximum can rise, from whichever key it starts and in either direction.
double most_rescalings(const std::vector<Logit>& keys) {
  size_t most = 0;
  const auto walk = [&](auto key, auto end) {
    std::vector<double> maxima;  // those that a kernel meets on its way from `key` back to the start
    for (; key != end; ++key) {
      while (!maxima.empty() && maxima.back() <= key->x) maxima.pop_back();
      maxima.push_back(key->x);
      most = std::max(most, maxima.size());
    }
  };
  walk(keys.begin(), keys.end());
  walk(keys.rbegin(), keys.rend());
  return static_cast<double>(most);
}

// Terms whose sizes lie within one `step` may round alike. Gives the sum of those groups' squared ranges.
Channels by_size(const std::vector<Channels>& terms, const std::vector<Channels>& cuts, const Channels& step,
                 double unit) {
  struct Bin {
    double sum = 0;
    double highest = 0;
    double lowest = 0;
  };
  const double last = std::floor(1 / unit);  // no term exceeds the range
  Channels total = Channels::Zero();
  for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
    std::vector<Bin> bins(static_cast<size_t>(last) + 1);
    for (size_t i = 0; i < terms.size(); ++i) {
      Bin& bin = bins[static_cast<size_t>(std::fmin(std::abs(terms[i][c]) / step[c], last))];
      bin.sum += cuts[i][c];
      bin.highest = std::max(bin.highest, bin.sum);
      bin.lowest = std::min(bin.lowest, bin.sum);
    }
    for (const Bin& bin : bins) total[c] += std::pow(bin.highest - bin.lowest, 2);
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
  return {all.range + most_rescalings(logits.keys) * step,
          all.squares.max(of_equals).max(by_size(terms, cuts, step, unit))};
}

}  // namespace attncheck::reference
