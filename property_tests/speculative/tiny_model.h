// A language model of one attention head. A token's query, key and value are random functions of the token
// and its position, and the head's output is both the hidden state and the logits.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/keyed_random.h"
#include "core/tensor.h"

namespace attncheck::testing {

class TinyModel {
 public:
  static constexpr int64_t kWidth = 16;  // the head size and the vocabulary
  static constexpr int64_t kPositions = 96;

  // Values are at most 1. An fp16 kernel's weights are off by at most 2^-11 for their rounding and 2^-12 for
  // exp, in the sum and in its divisor: 3·2^-11 in all, which leaves room for the fp32 sums.
  static constexpr double kError = 0x1p-9;

  using Tokens = std::vector<int64_t>;
  using State = std::vector<double>;

  explicit TinyModel(KeyedRandom random) : values_(table_.numel()) {
    for (int64_t i = 0; i < table_.numel(); ++i)
      values_[i] = random[i].uniform(-1, 1) * (i / kWidth % 3 == 0 ? 4 : 1);
    const Tensor flat = table_.reshaped({table_.numel()});
    flat.write_row(flat.data, values_.data());
    flat.read_row(flat.data, values_.data());
  }

  Tensor query(int64_t token, int64_t position) const { return entry(token, position).slice(0, 0, kWidth); }
  Tensor key_and_value(int64_t token, int64_t position) const {
    return entry(token, position).slice(0, kWidth, 3 * kWidth);
  }

  // At the last of these tokens, in float64 and with no cache. The first of them has position `first`.
  State hidden(const Tokens& tokens, int64_t first = 0) const {
    const auto row = [&](int64_t j) {
      return &values_.at((tokens[j] * kPositions + first + j) * 3 * kWidth);
    };
    const double* q = row(std::ssize(tokens) - 1);
    State state(kWidth);
    double total = 0;
    for (int64_t j = 0; j < std::ssize(tokens); ++j) {
      const double* k = row(j) + kWidth;
      const double weight = std::exp(std::inner_product(q, q + kWidth, k, 0.0) / std::sqrt(kWidth));
      for (int64_t c = 0; c < kWidth; ++c) state[c] += weight * k[kWidth + c];
      total += weight;
    }
    for (double& value : state) value /= total;
    return state;
  }

  static Tokens best_first(const State& logits) {
    Tokens order(kWidth);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
    return order;
  }

  // Plain greedy decoding. It also ends before a choice so close that rounding may decide it.
  Tokens decode(Tokens tokens, int64_t most, int64_t stop) const {
    for (; most > 0; --most) {
      const State logits = hidden(tokens);
      const Tokens order = best_first(logits);
      if (logits[order[0]] - logits[order[1]] <= 2 * kError) break;
      tokens.push_back(order[0]);
      if (order[0] == stop) break;
    }
    return tokens;
  }

 private:
  Tensor entry(int64_t token, int64_t position) const { return table_.select(0, token).select(0, position); }

  Tensor table_ = Tensor::zeros(DType::f16, {kWidth, kPositions, 3 * kWidth});
  std::vector<double> values_;
};

}  // namespace attncheck::testing
