// Small cases written out by hand, for the tests of acceptance.
#pragma once

#include <numeric>
#include <vector>

#include "property_tests/support/support.h"

namespace attncheck::testing {

using Numbers = std::vector<double>;

inline const std::string kOwnCoins = R"({"conventions": {"coins": "own"}})";

// One request. `rows` holds each node's probabilities, and every coin is a half.
inline Case tree_case(const Numbers& tokens, const Numbers& next_token, const Numbers& next_sibling,
                      const Numbers& rows, int64_t steps) {
  const int64_t n = std::ssize(tokens);
  Numbers indices(n);
  std::iota(indices.begin(), indices.end(), 0);
  return {"verify_sampling",
          {{"steps", steps}},
          {{"candidates", tensor(DType::i32, {1, n}, tokens)},
           {"retrieve_index", tensor(DType::i32, {1, n}, indices)},
           {"next_token", tensor(DType::i32, {1, n}, next_token)},
           {"next_sibling", tensor(DType::i32, {1, n}, next_sibling)},
           {"target_probs", tensor(DType::f32, {1, n, std::ssize(rows) / n}, rows)},
           {"coins", Tensor::full(DType::f32, {1, n}, 0.5)},
           {"final_coins", Tensor::full(DType::f32, {1}, 0.5)}}};
}

// A root with two children, which hold these tokens, over three tokens of probability 1/4, 1/2 and 1/4.
inline Case fork_case(double first, double second) {
  return tree_case({0, first, second}, {1, -1, -1}, {-1, 2, -1}, {0.25, 0.5, 0.25, 1, 0, 0, 0, 0, 1}, 1);
}

// One request. An empty `q` is left out.
inline Case chain_case(const Numbers& drafts, const Numbers& p, const Numbers& q) {
  const int64_t steps = std::ssize(drafts);
  const int64_t vocab = std::ssize(p) / (steps + 1);
  Case c{"verify_chain",
         {},
         {{"draft_tokens", tensor(DType::i32, {1, steps}, drafts)},
          {"target_probs", tensor(DType::f32, {1, steps + 1, vocab}, p)},
          {"coins", Tensor::full(DType::f32, {1, steps}, 0.5)},
          {"final_coins", Tensor::full(DType::f32, {1}, 0.5)}}};
  if (!q.empty()) c.inputs["draft_probs"] = tensor(DType::f32, {1, steps, vocab}, q);
  return c;
}

// One row at a temperature of 1.
inline Case logits_case(const Numbers& logits) {
  return {"target_probs",
          {},
          {{"logits", tensor(DType::f32, {1, 1, std::ssize(logits)}, logits)},
           {"temperature", Tensor::full(DType::f32, {1}, 1)}}};
}

// Writes the element at a flat index of an input.
inline Case with(Case c, const std::string& name, int64_t flat, double value) {
  const Tensor copy = c.inputs[name] = c.inputs.at(name).clone();
  copy.write(copy.reshaped({copy.numel()}).at(flat), value);
  return c;
}

inline Case plus(Case c, const std::string& name, const Tensor& input) {
  c.inputs[name] = input;
  return c;
}

inline Case tuned(Case c, const std::string& name, const Value& value) {
  c.params[name] = value;
  return c;
}

// Gives a chain of one request an input that has one index or flag.
inline Case with_entry(Case c, const std::string& name, double value) {
  return plus(std::move(c), name, Tensor::full(name == "greedy" ? DType::u8 : DType::i32, {1}, value));
}

inline Case with_noise(Case c, const Numbers& noise) {
  c.inputs.erase("final_coins");
  return plus(std::move(c), "noise", tensor(DType::f32, {1, std::ssize(noise)}, noise));
}

// Two drafts under the block rule: r is 1/2 and then 1/4, and h is 1/5 and then 1/4. The residuals are
// (0, 1/4, 1/4) and (0, 1/8, 0), and the last row of p is token 2's.
inline Case block_case(double first_coin, double second_coin) {
  Case c = chain_case({0, 0}, {0.5, 0.25, 0.25, 0.25, 0.25, 0.5, 0, 0, 1}, {1, 0, 0, 0.5, 0, 0.5});
  c.inputs["coins"] = tensor(DType::f32, {1, 2}, {first_coin, second_coin});
  return tuned(c, "rule", "block");
}

// A batch of copies of the case's one request.
inline Case repeated(Case c, int64_t batch) {
  for (auto& [name, one] : c.inputs) {
    Shape shape = one.shape;
    shape[0] = batch;
    const Tensor many = Tensor::zeros(one.dtype, shape);
    fill_pattern(many.data, many.bytes(), one.data, one.bytes());
    if (name == "retrieve_index") {
      for (int64_t i = 0; i < many.numel(); ++i) many.write(many.at(0, i), static_cast<double>(i));
    }
    one = many;
  }
  return c;
}

// Likewise, for a kernel that draws its own coins.
inline Case trials_of(Case c, int64_t trials) {
  c.inputs.erase("coins");
  c.inputs.erase("final_coins");
  c.params["seed"] = static_cast<int64_t>(seed() >> 1U);
  return repeated(c, trials);
}

}  // namespace attncheck::testing
