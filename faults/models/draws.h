// A sampler's coins, sums and draws.
#pragma once

#include <algorithm>
#include <numeric>

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {

class Draws {
 public:
  explicit Draws(const Call& call)
      : call_(call),
        options_(call.options),
        coins_(call.input("coins")),
        random_(call.param<int64_t>("seed", 0)) {}

  float coin(int64_t request, int64_t index) {
    if (index == 0)
      first_coin_ = coins_ != nullptr ? static_cast<float>(coins_->real(request, 0)) : uniform();
    if (index == 0 || call_.has(Fault::one_coin)) return first_coin_;
    return coins_ != nullptr ? static_cast<float>(coins_->real(request, index)) : uniform();
  }

  // Each group of lanes is scanned by itself, and its total is carried on.
  Floats running_sums(const Floats& weights) const {
    const bool in_half_waves = call_.has(Fault::half_wave_total);
    const size_t group = in_half_waves ? 32 : options_.tile;
    Floats sums(weights.size());
    float carried = 0;
    for (size_t first = 0; first < weights.size(); first += group) {
      const size_t end = std::min(first + group, weights.size());
      float total = 0;
      for (size_t x = first; x < end; ++x) sums[x] = carried + (total += weights[x]);
      if (in_half_waves && first % 64 == 0)
        total = std::accumulate(weights.begin() + end, weights.begin() + std::min(end + 32, weights.size()),
                                0.0F);
      carried += total;
    }
    return sums;
  }

  float sum_of(const Floats& values) const {
    if (options_.backwards) return std::accumulate(values.rbegin(), values.rend(), 0.0F);
    const auto start = values.begin() + (call_.has(Fault::unordered_sum) ? arrival()() % values.size() : 0);
    return std::accumulate(values.begin(), start, std::accumulate(start, values.end(), 0.0F));
  }

  // With its own coins it races exponential clocks, which is the Gumbel trick.
  int64_t race(const Floats& weights, bool same_noise) {
    if (!same_noise) clocks_.clear();
    while (clocks_.size() < weights.size()) clocks_.push_back(-std::log(uniform() + 0x1p-26));
    size_t winner = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (weights[x] / clocks_[x] > weights[winner] / clocks_[winner]) winner = x;
    }
    return static_cast<int64_t>(winner);
  }

  int64_t draw(int64_t request, const Floats& rest, const Floats& p) {
    const Floats& weights = *std::max_element(rest.begin(), rest.end()) > 0 ? rest : p;
    if (const Tensor* noise = call_.input("noise")) {
      Floats quotients = row_at(*noise, request);
      for (size_t x = 0; x < weights.size(); ++x) quotients[x] = call_.divide(weights[x], quotients[x]);
      return std::ranges::max_element(quotients) - quotients.begin();
    }
    if (coins_ == nullptr && options_.gumbel) return race(weights, call_.has(Fault::shared_noise));
    const float last_coin =
        coins_ != nullptr ? static_cast<float>(call_.inputs.at("final_coins").real(request)) : uniform();
    const float mark = last_coin * sum_of(weights);
    const Floats sums = running_sums(weights);
    int64_t token = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (weights[x] > 0) token = static_cast<int64_t>(x);
      if (weights[x] > 0 && sums[x] > mark) break;
    }
    return token;
  }

  void forget_noise() { clocks_.clear(); }

 private:
  float uniform() { return static_cast<float>(random_() >> 40U) * 0x1p-24F; }

  const Call& call_;
  const ModelOptions& options_;
  const Tensor* coins_;  // null if it draws its own
  std::mt19937_64 random_;
  float first_coin_ = 0;
  std::vector<double> clocks_;
};

}  // namespace attncheck::faults
