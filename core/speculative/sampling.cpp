#include "core/speculative/sampling.h"

#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/indices.h"

namespace attncheck {
namespace {

Coins read_coins(Arguments& in, const Params& params, int64_t batch, Axis each) {
  if (!params.contains("seed")) {
    if (!in.has("coins"))
      reject("input 'coins' is missing; a kernel that draws its own takes parameter 'seed'");
    Coins given{in.tensor("coins", {DType::f32}, {{"B", batch}, each})};
    if (!in.has("noise")) {
      given.final_coins = in.tensor("final_coins", {DType::f32}, {{"B", batch}});
    } else if (in.has("final_coins")) {
      reject("input 'noise' replaces 'final_coins', but the case has both");
    }
    return given;
  }
  if (in.has("coins") || in.has("final_coins"))
    reject("parameter 'seed' is for a kernel that draws its own coins, but the case gives them as inputs");
  if (in.has("noise"))
    reject("parameter 'seed' is for a kernel that draws its own random numbers, but the case gives 'noise'");
  return {{}, {}, in.integer("seed", 0, 0)};
}

Tensor read_target(const Arguments& in, const char* rows) {
  Tensor probs = in.tensor("target_probs", {DType::f32}, {{"B"}, {rows}, {"V"}});
  expect_rows_of_tokens(probs);
  return probs;
}

void expect_coin(const Tensor& coins, const Shape& index) {
  const double coin = index.size() == 1 ? coins.real(index[0]) : coins.real(index[0], index[1]);
  if (std::isnan(coin) || coin < 0 || coin >= 1)
    reject("{}{} is {:.9g}, but a coin must be in [0,1)", coins.name, to_string(index), coin);
}

void expect_noise(const Tensor& noise, int64_t request) {
  std::vector<double> values(noise.shape[1]);
  noise.read_row(noise.at(request), values.data());
  for (int64_t x = 0; x < noise.shape[1]; ++x) {
    if (!std::isfinite(values[x])) reject_non_finite(noise.name, {request, x}, values[x]);
    if (values[x] <= 0) reject("noise[{},{}] is {:g}, but must be above 0", request, x, values[x]);
  }
}

void expect_probabilities(const Tensor& probs, int64_t request, int64_t row) {
  std::vector<double> values(probs.shape[2]);
  probs.read_row(probs.at(request, row), values.data());
  double sum = 0;
  for (int64_t x = 0; x < probs.shape[2]; ++x) {
    if (!std::isfinite(values[x])) reject_non_finite(probs.name, {request, row, x}, values[x]);
    if (values[x] < 0)
      reject("{}[{},{},{}] is {:g}, but a probability cannot be negative", probs.name, request, row, x,
             values[x]);
    sum += values[x];
  }
  if (sum == 0) reject("{}[{},{}] is all 0, but some token must be possible", probs.name, request, row);
  if (sum > largest(kF32) / 2)
    reject("{}[{},{}] sums to {:g}, which is too large for fp32", probs.name, request, row, sum);
}

// How many requests must be checked, once it is known that a batch with a seed repeats its first.
int64_t distinct_requests(const Coins& coins, const std::vector<std::optional<Tensor>>& repeated) {
  const int64_t batch = repeated[0]->shape[0];
  if (coins.given()) return batch;
  for (const std::optional<Tensor>& tensor : repeated) {
    if (const int64_t other = tensor ? first_other_request(*tensor) : -1; other >= 0) {
      reject("{0}[{1}] differs from {0}[0], but with 'seed' the batch must repeat one request", tensor->name,
             other);
    }
  }
  return std::min<int64_t>(batch, 1);
}

}  // namespace

int64_t first_other_request(const Tensor& tensor) {
  if (tensor.numel() == 0) return -1;
  const Tensor whole = tensor.compact();
  const int64_t bytes = whole.bytes() / whole.shape[0];
  for (int64_t request = 1; request < whole.shape[0]; ++request) {
    if (std::memcmp(whole.at(request), whole.data, bytes) != 0) return request;
  }
  return -1;
}

VerifySamplingArgs VerifySamplingArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(
      inputs, params,
      {"candidates", "retrieve_index", "next_token", "next_sibling", "target_probs", "coins", "final_coins"},
      {"steps", "threshold_single", "threshold_acc", "seed"});
  const Tensor probs = read_target(in, "n");
  return {read_coins(in, params, probs.shape[0], {"n", probs.shape[1]}),
          DraftTree::read(in, probs.shape[0], probs.shape[1]),
          probs,
          in.real("threshold_single", 1, 0),
          in.real("threshold_acc", 1, 0),
          in.filled()};
}

void VerifySamplingArgs::check_values() const {
  tree.check_retrieve_index();
  const int64_t requests =
      distinct_requests(*this, {target_probs, tree.candidates, tree.next_token, tree.next_sibling});
  for (int64_t b = 0; b < requests; ++b) {
    tree.check_request(b, vocab());
    for (const int64_t node : tree.linked(b)) {
      expect_probabilities(target_probs, b, node);
      if (given()) expect_coin(*coins, {b, node});
    }
    if (given()) expect_coin(*final_coins, {b});
  }
}

VerifyChainArgs VerifyChainArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params,
               {"draft_tokens", "target_probs", "draft_probs", "coins", "final_coins", "draft_lens", "greedy",
                "noise", "bonus_tokens"},
               {"seed", "rule"});
  VerifyChainArgs a;
  a.target_probs = read_target(in, "S+1");
  const Axis batch{"B", a.batch()};
  const Axis steps{"S", a.steps()};
  const Axis vocab{"V", a.vocab()};
  static_cast<Coins&>(a) = read_coins(in, params, a.batch(), steps);
  a.draft_probs = in.optional_tensor("draft_probs", {DType::f32}, {batch, steps, vocab});
  if (in.has("draft_tokens") || a.given() || !a.draft_probs || in.has("greedy"))
    a.draft_tokens = in.tensor("draft_tokens", kIndexTypes, {batch, steps});
  a.draft_lens = in.optional_tensor("draft_lens", kIndexTypes, {batch});
  a.greedy = in.optional_tensor("greedy", kMaskTypes, {batch});
  a.noise = in.optional_tensor("noise", {DType::f32}, {batch, vocab});
  a.bonus_tokens = in.optional_tensor("bonus_tokens", kIndexTypes, {batch});
  if (params.contains("rule") && in.choice("rule", "token", kAcceptanceRules) == "block")
    a.rule = AcceptanceRule::block;
  a.params = in.filled();
  return a;
}

int64_t VerifyChainArgs::draft_len(int64_t request) const {
  return draft_lens ? checked_entry(*draft_lens, "a number of drafts", 0, steps(), request) : steps();
}

int64_t VerifyChainArgs::drafts(int64_t request) const {
  const int64_t offered = draft_len(request);
  for (int64_t s = 0; draft_tokens && s < offered; ++s) {
    if (draft_tokens->integer(request, s) == -1) return s;
  }
  return offered;
}

void VerifyChainArgs::check_values() const {
  const int64_t requests = distinct_requests(*this, {target_probs, draft_probs, draft_lens, greedy});
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t count = drafts(b);
    if (!given() && count != drafts(0)) {
      reject(
          "draft_tokens[{}] has {} and draft_tokens[0] has {}, but with 'seed' the batch must repeat one "
          "request",
          b, count_of(count, "draft"), drafts(0));
    }
    for (int64_t s = 0; s < count; ++s) {
      if (draft_tokens) expect_token(*draft_tokens, b, s, vocab());
      if (given() && !is_greedy(b)) expect_coin(*coins, {b, s});
    }
    if (has_bonus(b)) checked_entry(*bonus_tokens, "a token", 0, vocab() - 1, b);
    if (final_coins && draws(b)) expect_coin(*final_coins, {b});
    if (noise && draws(b)) expect_noise(*noise, b);
    for (int64_t s = 0, rows = b < requests ? target_rows(b) : 0; s < rows; ++s) {
      expect_probabilities(target_probs, b, s);
      if (draft_probs && s < count && !is_greedy(b)) expect_probabilities(*draft_probs, b, s);
    }
  }
  if (!draft_probs) distinct_requests(*this, {draft_tokens});
}

std::vector<Output> VerifyChainArgs::outputs() const {
  return {{"tokens", DType::i32, {batch(), steps() + 1}}, {"accept_length", DType::i32, {batch()}}};
}

}  // namespace attncheck
