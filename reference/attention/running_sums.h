// Signed sums over a row's keys, for a few channels at once. Errors that keys share act on such sums, which
// shrink with the output as the keys grow in number.
#pragma once

#include <Eigen/Core>
#include <bit>
#include <vector>

#include "reference/attention/row_weights.h"
#include "reference/attention/state.h"

namespace attncheck::reference {

inline constexpr int64_t kChannelsAtOnce = kChannelsForFree + 1;
using Channels = Eigen::Array<double, 1, kChannelsAtOnce>;

struct RunningSum {
  Channels sum = Channels::Zero();
  Channels highest = Channels::Zero();
  Channels lowest = Channels::Zero();

  // No run of consecutive terms has a larger sum.
  Channels range() const { return highest - lowest; }

  void add(const Channels& term) {
    sum += term;
    highest = highest.max(sum);
    lowest = lowest.min(sum);
  }

  void append(const RunningSum& next) {
    highest = highest.max(sum + next.highest);
    lowest = lowest.min(sum + next.lowest);
    sum += next.sum;
  }
};

// What term(0), term(1), ... add up to in that order.
struct Runs {
  Channels size = Channels::Zero();  // the sum of the magnitudes
  Channels squares = Channels::Zero();
  Channels sum;
  Channels range;
  Channels run_squares;  // however the terms are cut into runs of one length, the sum of their squared ranges

  // Take blocks that are once to twice as long as the runs. A run lies within two of them, and a block meets
  // at most three runs, which gives the factor 6.
  template <class Term>
  Runs(int64_t count, Term term) {
    constexpr int64_t kShortest = 8;  // `squares` stands in for blocks of 1, 2 and 4
    std::vector<RunningSum> blocks((count + kShortest - 1) / kShortest);
    for (int64_t i = 0; i < count; ++i) {
      const Channels t = term(i);
      size += t.abs();
      squares += t.square();
      blocks[i / kShortest].add(t);
    }
    Channels most = squares;
    for (size_t step = 1; step < 2 * blocks.size(); step *= 2) {
      Channels level = Channels::Zero();
      for (size_t b = 0; b < blocks.size(); b += step) {
        if (step > 1 && b + step / 2 < blocks.size()) blocks[b].append(blocks[b + step / 2]);
        level += blocks[b].range().square();
      }
      most = most.max(level);
    }
    sum = blocks[0].sum;
    range = blocks[0].range();
    run_squares = 6 * most;
  }
};

// Calls take(running sum, sum of squares) for each bin of term(rank). Keys with equal logits come in no known
// order, so the range covers all of their positive terms first, and all of their negative ones first.
template <class Term, class Take>
void for_bins(const Bins& bins, Term term, Take take) {
  RunningSum running;
  Channels squares = Channels::Zero();
  for (auto entry = bins.entries.begin(); entry != bins.entries.end(); ++entry) {
    Channels t = term(entry->rank);
    squares += t.square();
    if (entry->after == Bins::After::tie) {
      RunningSum tied{t, t.max(0), t.min(0)};
      while (entry->after == Bins::After::tie) {
        t = term((++entry)->rank);
        squares += t.square();
        tied = {tied.sum + t, tied.highest + t.max(0), tied.lowest + t.min(0)};
      }
      running.append(tied);
    } else {
      running.add(t);
    }
    if (entry->after != Bins::After::next_bin) continue;
    take(running, squares);
    running = {};
    squares.setZero();
  }
}

// Adds up terms by their key's value, in bins as fine as bf16, and gives the sum of the bins' squares.
class ValueBins {
 public:
  template <class Value, class Term>
  Channels squares(int64_t count, Value value, Term term) {
    sums_.resize(size_t{1} << kBits);
    Channels total = Channels::Zero();
    for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
      const auto bin = [&](int64_t i) -> double& {
        return sums_[std::bit_cast<uint32_t>(static_cast<float>(value(i, c))) >> (32U - kBits)];
      };
      for (int64_t i = 0; i < count; ++i) bin(i) += term(i, c);
      for (int64_t i = 0; i < count; ++i) {
        double& sum = bin(i);
        total[c] += sum * sum;
        sum = 0;
      }
    }
    return total;
  }

 private:
  static constexpr unsigned kBits = 16;

  std::vector<double> sums_;  // all 0 between calls
};

}  // namespace attncheck::reference
