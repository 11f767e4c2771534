// The errors that the numbers of one row gather, step by step: how large each can be, and how large their sum
// can be with any fixed signs, which is what an output of the Hadamard transform holds.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

namespace attncheck::reference {

class RowErrors {
 public:
  using ArrayXd = Eigen::ArrayXd;

  // A step rounds value[j], and so errs by at most radius[j].
  struct Step {
    ArrayXd value;
    ArrayXd radius;
  };

  explicit RowErrors(const std::vector<int64_t>& partner)
      : partner_(partner), each_(ArrayXd::Zero(std::ssize(partner))) {}

  // Rounding value[j] moves number j by at most own[j], and its partner by at most other[j].
  void add(const ArrayXd& value, const ArrayXd& own, const ArrayXd& other) {
    each_ += own + other(partner_);
    gather({value, own + other}, groups_);
  }

  const ArrayXd& each() const { return each_; }

  // It is passed with a chance of at most 2 exp(-log_odds).
  double signed_sum(double log_odds) const { return tail(groups_, log_odds); }

  static double sum_of(const Step& step, double log_odds) {
    std::vector<double> groups;
    gather(step, groups);
    return tail(groups, log_odds);
  }

 private:
  // Numbers whose significands agree to eight bits may round alike, so they count as one error.
  static void gather(const Step& step, std::vector<double>& groups) {
    constexpr unsigned kBits = 8;
    std::array<double, 1U << kBits> bins{};
    for (Eigen::Index j = 0; j < step.value.size(); ++j)
      bins[(std::bit_cast<uint64_t>(step.value[j]) >> (52U - kBits)) % bins.size()] += step.radius[j];
    std::copy_if(bins.begin(), bins.end(), std::back_inserter(groups), [](double g) { return g > 0; });
  }

  // Independent uniform errors of at most g add up to at most lambda * sqrt(sum g^2). Any part of an error
  // can be given its worst case instead, which is better for what lies above sqrt(sum g^2) / lambda.
  static double tail(const std::vector<double>& groups, double log_odds) {
    const Eigen::Map<const ArrayXd> g(groups.data(), std::ssize(groups));
    const double lambda = std::sqrt(2 * log_odds / 3);
    double least = g.sum();
    double cut = least;
    for (int round = 0; round < 4; ++round) {
      const double norm = std::sqrt(g.min(cut).square().sum());
      least = std::min(least, (g - cut).max(0).sum() + lambda * norm);
      cut = norm / lambda;
    }
    return least;
  }

  const std::vector<int64_t>& partner_;
  ArrayXd each_;
  std::vector<double> groups_;
};

}  // namespace attncheck::reference
