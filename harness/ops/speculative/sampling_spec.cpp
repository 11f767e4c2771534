#include "harness/ops/speculative/sampling_spec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

constexpr double kLastCoin = 1 - 0x1p-24;

}  // namespace

SettingRows<SamplingSpec, Tensor> SamplingSpec::settings() {
  SettingRows<SamplingSpec, Tensor> rows;
  rows.add_part(RowsSpec::settings(), std::identity{}, std::identity{});
  rows.add(Setting::choice("family", {"sparse", "dense", "peaked"}))
      .member(&SamplingSpec::family)
      .weights({{"sparse", 2}, {"dense", 2}, {"peaked", 1}});
  return rows;
}

int64_t SamplingSpec::draw_sampling(Draw& d, const DrawContext& context) {
  settings_of<SamplingSpec>().draw(*this, d, context);
  return draw_rows(d, context);
}

RowsSpec SamplingSpec::distinct() const {
  RowsSpec rows = *this;
  if (trials) rows.batch = 1;
  return rows;
}

std::vector<double> SamplingSpec::probabilities(KeyedRandom random,
                                                const std::vector<int64_t>& favourites) const {
  std::vector<double> p(vocab);
  const auto sum = [&] { return std::accumulate(p.begin(), p.end(), 0.0); };
  if (family == Family::peaked) {  // in quarters, so that sums are exact and meet thresholds exactly
    for (int64_t i = 0, token = 0; i < 4; ++i) {
      const KeyedRandom quarter = random("quarter")[i];
      const bool favoured = !favourites.empty() && quarter("favoured").chance(0.7);
      if (i == 0 || quarter("moves").chance(0.6))
        token = favoured ? favourites[quarter.below(std::ssize(favourites))] : edge_token(quarter, vocab);
      p[token] += 0.25;
    }
    return p;
  }
  // A long tail would widen the bound on a running sum beyond its tokens, so it is mostly very light.
  const KeyedRandom each = random("weight");
  const double spread = vocab > 4096 && random("steep").chance(0.8) ? 8 : vocab > 16 ? 2 : 0.7;
  for (int64_t x = 0; family == Family::dense && x < vocab; ++x) p[x] = std::exp(spread * each[x].normal());
  const double unit = family == Family::dense ? sum() / 8 : 1;
  for (int64_t i = 0; i <= random("heads").below(8); ++i)
    p[edge_token(random("head")[i], vocab)] += unit * each[i][0].uniform(0.05, 1);
  const double share = sum() * 3 / static_cast<double>(std::max<size_t>(favourites.size(), 1));
  for (const int64_t x : favourites) p[x] = each[x][1].chance(0.15) ? 0 : share * each[x][2].uniform(0.1, 1);
  if (sum() == 0) p[edge_token(random("only"), vocab)] = 1;
  const double total = sum();
  for (double& value : p) value = static_cast<float>(value / total);
  return p;
}

void SamplingSpec::make_trials(Case& c) const {
  c.inputs.erase("coins");
  c.inputs.erase("final_coins");
  for (auto& entry : c.inputs) {
    Tensor repeated = entry.second;
    repeated.shape[0] = batch;
    repeated.strides[0] = 0;
    entry.second = repeated.clone();
  }
  c.params["seed"] = KeyedRandom(seed)("seed").below(INT32_MAX);
}

double some_coin(KeyedRandom random, const std::vector<double>& boundaries, double slack) {
  const int64_t kind = random("kind").below(10);
  if (kind == 0) return 0;
  if (kind == 1) return kLastCoin;
  double coin = random.uniform();
  if (!boundaries.empty() && kind < 6) {
    const double boundary = boundaries[random("which").below(std::ssize(boundaries))];
    const double clear = 1.5 * std::max(slack, 0x1p-20 * boundary);  // just too far to be forgiven
    const double unit = 0x1p-23 * boundary;
    coin = boundary + std::array{0.0, unit, -unit, clear, -clear, clear, -clear}[random("side").below(7)];
  } else if (!boundaries.empty() && kind < 9) {
    coin *= std::min(boundaries.back(), 1.0);
  }
  return std::clamp(coin, 0.0, kLastCoin);
}

double some_final_coin(KeyedRandom random, const reference::WeightedSampler& sampler) {
  const int64_t token = sampler.draw(random("token").uniform());
  const double total = sampler.total();
  if (random("anywhere").chance(0.3)) return std::min(random.uniform(), kLastCoin);
  return some_coin(random, {sampler.before(token) / total, sampler.through(token) / total},
                   reference::draw_slack(sampler) / total);
}

std::string other_coins(const Coins& coins, const Contract& contract) {
  const bool own = contract.conventions.coins == CoinSource::own;
  if (own != coins.given()) return "";
  return own ? "the kernel draws its own coins, so it needs a case with 'seed'"
             : R"(a case with 'seed' needs the contract {"conventions": {"coins": "own"}})";
}

}  // namespace attncheck
