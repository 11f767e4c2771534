#include "harness/ops/speculative/non_finite_rows.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "harness/generate/requests.h"
#include "reference/speculative/sampling.h"
#include "reference/speculative/verify_greedy.h"

namespace attncheck {
namespace {

using TokenRows = std::vector<Tensor>;  // each [V]

std::vector<int64_t> first_requests(int64_t count) {
  std::vector<int64_t> requests(count);
  std::iota(requests.begin(), requests.end(), 0);
  return requests;
}

// With a seed, the batch repeats one request, so all are spoiled alike.
void for_some_requests(int64_t batch, const Coins& coins, KeyedRandom random,
                       const std::function<void(int64_t, KeyedRandom)>& spoil) {
  if (coins.given()) for_some_rows(first_requests(batch), random, spoil);
  for (int64_t b = 0; !coins.given() && b < batch; ++b) spoil(b, random);
}

std::vector<int64_t> requests_where(int64_t batch, bool repeats_first,
                                    const std::function<bool(int64_t)>& test) {
  if (repeats_first) return first_requests(batch > 0 && test(0) ? batch : 0);
  std::vector<int64_t> requests = first_requests(batch);
  std::erase_if(requests, std::not_fn(test));
  return requests;
}

// Of so many rows, the first is on every path. Returns it, or another, or all.
std::vector<int64_t> rows_to_spoil(int64_t count, KeyedRandom random) {
  if (random("all").chance(0.3)) return first_requests(count);
  return {random("first").chance(0.6) ? 0 : random("row").below(count)};
}

void spoil_probabilities(const TokenRows& rows, KeyedRandom random) {
  if (rows.empty()) return;
  for (const int64_t i : rows_to_spoil(std::ssize(rows), random))
    spoil_values(rows[i], random("token").below(rows[i].shape[0]), true, random);
}

bool is_spoiled_row(const Tensor& probabilities) {
  return probabilities.first_non_finite(probabilities.data) >= 0;
}

void make_uniform(const TokenRows& rows) {
  for (const Tensor& row : rows) {
    if (is_spoiled_row(row)) row.fill(1 / static_cast<double>(row.shape[0]));
  }
}

TokenRows probabilities_of(const VerifySamplingArgs& a, int64_t request) {
  TokenRows rows;
  for (const int64_t node : a.tree.linked(request))
    rows.push_back(a.target_probs.select(0, request).select(0, node));
  return rows;
}

TokenRows probabilities_of(const VerifyChainArgs& a, int64_t request) {
  TokenRows rows;
  const int64_t sampled = a.sampled_drafts(request);
  for (int64_t s = 0, used = a.target_rows(request); s < used; ++s) {
    rows.push_back(a.target_probs.select(0, request).select(0, s));
    if (a.draft_probs && s < sampled) rows.push_back(a.draft_probs->select(0, request).select(0, s));
  }
  return rows;
}

bool has_no_argmax(const std::vector<double>& scores) {
  return !std::ranges::all_of(scores, [](double score) { return score < kInfinity; }) ||
         std::ranges::max(scores) == -kInfinity;
}

Verdict judge_token_range(const char* name, const Tensor& tokens, const Shape& index, int64_t token,
                          int64_t vocab) {
  if (token >= 0 && token < vocab) return {};
  return out_of_range(name, tokens, index, fmt::format("a token from 0 to {}", vocab - 1));
}

// `list` is [B,S+1]. Entries past the accepted ones may be -1; judge_entry(place) judges the others.
Verdict judge_list_range(const Tensors& actual, const char* list, int64_t request,
                         const std::function<Verdict(int64_t)>& judge_entry) {
  const int64_t steps = actual.at(list).shape[1] - 1;
  const int64_t length = actual.at("accept_length").integer(request);
  if (length < 0 || length > steps)
    return out_of_range("accept_length", actual.at("accept_length"), {request},
                        fmt::format("0 to {}", steps));
  for (int64_t place = 0; place <= steps; ++place) {
    if (place > length && actual.at(list).integer(request, place) == -1) continue;
    if (Verdict verdict = judge_entry(place); verdict.failed()) return verdict;
  }
  return {};
}

Verdict judge_tree_range(const DraftTree& tree, int64_t vocab, int64_t request, const Tensors& actual) {
  const std::vector<int64_t> own = integers_of(tree.retrieve_index.select(0, request));
  const Tensor& accepted = actual.at("accept_index");
  return judge_list_range(actual, "accept_index", request, [&](int64_t place) {
    const int64_t index = accepted.integer(request, place);
    if (std::ranges::count(own, index) == 0)
      return out_of_range("accept_index", accepted, {request, place}, "one of the request's retrieve_index");
    return judge_token_range("predict", actual.at("predict"), {index}, actual.at("predict").integer(index),
                             vocab);
  });
}

// Replaces these requests' outputs by the right ones.
void take_paths(const Tensors& right, const std::vector<int64_t>& requests, const Tensors& actual) {
  for (const int64_t b : requests) {
    for (const auto& [name, output] : actual) {
      if (name != "predict") output.slice(0, b, b + 1).copy_from(right.at(name).slice(0, b, b + 1));
    }
    if (!actual.contains("predict")) continue;
    for (const int64_t index : integers_of(right.at("accept_index").select(0, b))) {
      if (index >= 0) actual.at("predict").slice(0, index, index + 1).fill(right.at("predict").real(index));
    }
  }
}

}  // namespace

// The best token is one that the mask allows.
void NonFiniteGreedy::spoil(const VerifyGreedyArgs& a, KeyedRandom random) {
  for_some_rows(first_requests(a.tree.batch()), random, [&](int64_t b, KeyedRandom own) {
    const std::vector<int64_t> nodes = a.tree.linked(b);
    for (const int64_t i : rows_to_spoil(std::ssize(nodes), own)) {
      spoil_values(a.target.logits.select(0, b).select(0, nodes[i]),
                   reference::argmax(a.target.scores(b, nodes[i])), true, own);
    }
  });
}

std::vector<int64_t> NonFiniteGreedy::rows(const VerifyGreedyArgs& a) {
  return requests_where(a.tree.batch(), false, [&](int64_t b) {
    a.tree.check_request(b, a.target.vocab());
    return std::ranges::any_of(a.tree.linked(b),
                               [&](int64_t node) { return has_no_argmax(a.target.scores(b, node)); });
  });
}

void NonFiniteGreedy::make_finite(const VerifyGreedyArgs& a, int64_t row) {
  const auto is_spoiled = [&](int64_t node) { return has_no_argmax(a.target.scores(row, node)); };
  for (const int64_t node : a.tree.linked(row)) {
    if (is_spoiled(node)) a.target.logits.select(0, row).select(0, node).fill(0);
    if (a.target.bias && is_spoiled(node)) a.target.bias->select(0, row).fill(0);
  }
}

Verdict NonFiniteGreedy::judge_range(const VerifyGreedyArgs& a, int64_t row, const Tensors& actual) {
  return judge_tree_range(a.tree, a.target.vocab(), row, actual);
}

bool NonFiniteGreedy::excuse(const VerifyGreedyArgs& a, const std::vector<int64_t>& rows, Case& finite,
                             const Tensors& actual) {
  if (std::ssize(rows) == a.tree.batch()) return false;
  take_paths(reference::verify_greedy(VerifyGreedyArgs::read(finite.inputs, finite.params)), rows, actual);
  return true;
}

void NonFiniteTree::spoil(const VerifySamplingArgs& a, KeyedRandom random) {
  for_some_requests(a.batch(), a, random,
                    [&](int64_t b, KeyedRandom own) { spoil_probabilities(probabilities_of(a, b), own); });
}

std::vector<int64_t> NonFiniteTree::rows(const VerifySamplingArgs& a) {
  std::vector<int64_t> found = requests_where(a.batch(), !a.given(), [&](int64_t b) {
    a.tree.check_request(b, a.vocab());
    return std::ranges::any_of(probabilities_of(a, b), is_spoiled_row);
  });
  for (const int64_t b : found) a.tree.check_request(b, a.vocab());  // make_finite follows each one's links
  return found;
}

void NonFiniteTree::make_finite(const VerifySamplingArgs& a, int64_t row) {
  make_uniform(probabilities_of(a, row));
}

Verdict NonFiniteTree::judge_range(const VerifySamplingArgs& a, int64_t row, const Tensors& actual) {
  return judge_tree_range(a.tree, a.vocab(), row, actual);
}

bool NonFiniteTree::excuse(const VerifySamplingArgs& a, const std::vector<int64_t>& rows, Case& finite,
                           const Tensors& actual) {
  if (std::ssize(rows) == a.batch()) return false;
  take_paths(reference::verify_sampling(VerifySamplingArgs::read(finite.inputs, finite.params)), rows,
             actual);
  return true;
}

void NonFiniteChain::spoil(const VerifyChainArgs& a, KeyedRandom random) {
  for_some_requests(a.batch(), a, random,
                    [&](int64_t b, KeyedRandom own) { spoil_probabilities(probabilities_of(a, b), own); });
}

std::vector<int64_t> NonFiniteChain::rows(const VerifyChainArgs& a) {
  return requests_where(a.batch(), !a.given(), [&](int64_t b) {
    return std::ranges::any_of(probabilities_of(a, b), is_spoiled_row);
  });
}

void NonFiniteChain::make_finite(const VerifyChainArgs& a, int64_t row) {
  make_uniform(probabilities_of(a, row));
}

Verdict NonFiniteChain::judge_range(const VerifyChainArgs& a, int64_t row, const Tensors& actual) {
  const Tensor& tokens = actual.at("tokens");
  return judge_list_range(actual, "tokens", row, [&](int64_t place) {
    return judge_token_range("tokens", tokens, {row, place}, tokens.integer(row, place), a.vocab());
  });
}

bool NonFiniteChain::excuse(const VerifyChainArgs& a, const std::vector<int64_t>& rows, Case& finite,
                            const Tensors& actual) {
  if (std::ssize(rows) == a.batch()) return false;
  take_paths(reference::verify_chain(VerifyChainArgs::read(finite.inputs, finite.params)), rows, actual);
  return true;
}

}  // namespace attncheck
