#include "reference/attention/short_accumulator.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

struct SizeBin {
  double sum = 0;
  double highest = 0;
  double lowest = 0;

  void mark() {
    highest = std::max(highest, sum);
    lowest = std::min(lowest, sum);
  }
};

// Terms whose sizes lie within one `step` may round alike, up to some place in their order. Gives the sum of
// those groups' squared ranges. No such place lies between neighbours of one size if they are `sorted`.
double squares_by_size(const std::vector<double>& terms, double step, bool sorted) {
  constexpr double kLastBin = 1 << 13;  // with 14 bits, no term is more steps than this
  std::vector<SizeBin> bins;
  for (size_t i = 0; i < terms.size(); ++i) {
    const double size = std::abs(terms[i]);
    const auto index = static_cast<size_t>(std::min(size / step, kLastBin));
    if (index >= bins.size()) bins.resize(index + 1);
    bins[index].sum += std::clamp(terms[i], -step, step);
    if (!sorted || i + 1 == terms.size() || std::abs(terms[i + 1]) != size) bins[index].mark();
  }
  double total = 0;
  for (const SizeBin& bin : bins) total += std::pow(bin.highest - bin.lowest, 2);
  return total;
}

// The grid changes as the keys go by, and a tooth's edge may lie at any size.
double squares_by_size(std::vector<double> terms, double step) {
  if (step == 0) return 0;
  const auto is_finite = [](double x) { return std::isfinite(x); };
  if (!is_finite(step) || !std::ranges::all_of(terms, is_finite)) return kInfinity;
  const double in_key_order = squares_by_size(terms, step, /*sorted=*/false);
  std::ranges::sort(terms, {}, [](double term) { return std::abs(term); });
  return std::max(in_key_order, squares_by_size(terms, step, /*sorted=*/true));
}

}  // namespace

// The sum lies on a grid, so an addition's error is an odd sawtooth in the term, and does not exceed the
// term.
AccumulatorErrors addition_errors(const std::vector<Channels>& terms, const Channels& step,
                                  ValueBins& value_bins) {
  const auto limit = [&](int64_t i) { return Channels(terms[i].min(step).max(-step)); };
  const Runs all(std::ssize(terms), limit);
  Channels squares = all.squares.max(value_bins.squares(
      std::ssize(terms), [&](int64_t i, int64_t c) { return std::abs(terms[i][c]); },
      [&](int64_t i, int64_t c) { return std::min(std::max(terms[i][c], -step[c]), step[c]); }));
  for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
    std::vector<double> channel(terms.size());
    std::ranges::transform(terms, channel.begin(), [&](const Channels& term) { return term[c]; });
    squares[c] = std::max(squares[c], squares_by_size(std::move(channel), step[c]));
  }
  return {all.range, squares};
}

// From whichever key a kernel starts, and in either direction. A rescaling cannot err by more than it changes
// the sum.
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

}  // namespace attncheck::reference
