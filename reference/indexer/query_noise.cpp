#include "reference/indexer/query_noise.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

namespace attncheck::reference {
namespace {

template <unsigned kBits>
void count_alike(std::span<const double> values, std::vector<double>& copies) {
  std::array<uint16_t, 1U << kBits> bins{};
  const auto bin = [&](double x) -> uint16_t& {
    return bins[(std::bit_cast<uint64_t>(x) >> (52U - kBits)) % bins.size()];
  };
  for (const double x : values) bin(x) += x != 0 ? 1 : 0;
  // Significands near 1 are the commonest, by a factor of 1 / ln 2. Chance gets three deviations more.
  const double mean = static_cast<double>(values.size()) / std::numbers::ln2 / bins.size();
  const double by_chance = std::floor(mean + 3 * std::sqrt(mean));
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != 0) copies[i] = std::max(copies[i], bin(values[i]) - by_chance);
  }
}

}  // namespace

QueryNoise QueryNoise::zeros(const IndexProjectArgs& args) {
  return {Tensor::zeros(DType::f64, {args.tokens(), args.heads(), args.head_dim()}),
          Tensor::zeros(DType::f64, {args.tokens(), args.heads()}),
          Tensor::zeros(DType::f64, {args.tokens(), args.rope.dim / 2}), args.rope, args.hadamard};
}

// m equal errors add up to at most what m independent ones do that each have m times the variance.
void QueryNoise::add_last_rounding(int64_t token, std::span<const double> values,
                                   std::span<const double> radii) const {
  const int64_t heads = variance.shape[1];
  const int64_t d = variance.shape[2];
  auto* all = reinterpret_cast<double*>(variance.at(token));
  for (int64_t h = 0; h < heads; ++h) {
    const std::vector<double> copies = copies_of(values.subspan(h * d, d));
    for (int64_t i = 0; i < d; ++i) all[h * d + i] += copies[i] * radii[h * d + i] * radii[h * d + i] / 3;
  }
  std::vector<double> column(heads);
  for (int64_t i = 0; heads > 1 && i < d; ++i) {
    for (int64_t h = 0; h < heads; ++h) column[h] = values[h * d + i];
    const std::vector<double> copies = copies_of(column);
    for (int64_t h = 0; h < heads; ++h) all[h * d + i] *= copies[h];
  }
}

std::vector<double> copies_of(std::span<const double> values) {
  std::vector<double> copies(values.size(), 1);
  count_alike<5>(values, copies);   // a quarter of an FP8 step
  count_alike<8>(values, copies);   // half a bf16 step
  count_alike<12>(values, copies);  // so close that chance explains none
  return copies;
}

}  // namespace attncheck::reference
