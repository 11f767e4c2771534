// What the generators of `verify_sampling` and `verify_chain` share: probabilities, coins and trials.
#pragma once

#include <vector>

#include "harness/ops/speculative/rows_spec.h"
#include "reference/speculative/sampling.h"

namespace attncheck {

struct SamplingSpec : RowsSpec {
  enum class Family : uint8_t { sparse, dense, peaked };

  Family family = Family::sparse;

  bool operator==(const SamplingSpec&) const = default;

  static SettingRows<SamplingSpec, Tensor> settings();         // read from the probabilities
  int64_t draw_sampling(Draw& d, const DrawContext& context);  // as draw_rows

  // The requests to build: only the first, if it is to be repeated.
  RowsSpec distinct() const;

  // A row that gives most of the `favourites` a good share, and the others none.
  std::vector<double> probabilities(KeyedRandom random, const std::vector<int64_t>& favourites) const;

  // Repeats the request that the case holds, and gives it a seed.
  void make_trials(Case& c) const;
};

// Often 0, just under 1, or on or beside one of the ascending `boundaries`; else mostly below the last.
double some_coin(KeyedRandom random, const std::vector<double>& boundaries, double slack = 0);
double some_final_coin(KeyedRandom random, const reference::WeightedSampler& sampler);

// Why a contract's convention for coins does not fit a case, or empty.
std::string other_coins(const Coins& coins, const Contract& contract);

}  // namespace attncheck
