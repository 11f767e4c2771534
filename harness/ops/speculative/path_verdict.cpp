#include "harness/ops/speculative/path_verdict.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/judge/element_verdict.h"

namespace attncheck {
namespace {

Verdict wrong_entry(const Tensors& actual, const char* name, const Shape& index, std::string_view wanted) {
  return wrong_element(name, actual.at(name), index, 0, 0, wanted);
}

std::string any_token(int64_t vocab) { return fmt::format("a token from 0 to {}", vocab - 1); }

// `list` is [B,S+1]: accept_length + 1 entries, and then -1.
Verdict judge_length(const Tensors& actual, const char* list, int64_t request) {
  const Tensor& entries = actual.at(list);
  const int64_t steps = entries.shape[1] - 1;
  const int64_t length = actual.at("accept_length").integer(request);
  if (length < 0 || length > steps)
    return wrong_entry(actual, "accept_length", {request}, fmt::format("0 to {}", steps));
  for (int64_t place = length + 1; place <= steps; ++place) {
    if (entries.integer(request, place) != -1)
      return wrong_entry(actual, list, {request, place}, fmt::format("-1, as accept_length is {}", length));
  }
  return {};
}

}  // namespace

PathReader tree_paths(const DraftTree& tree, int64_t vocab, const Tensors& actual) {
  return [&tree, vocab, &actual](int64_t b, reference::Path& path) {
    if (Verdict verdict = judge_length(actual, "accept_index", b); verdict.failed()) return verdict;
    const Tensor& accept_index = actual.at("accept_index");
    const int64_t length = actual.at("accept_length").integer(b);
    if (const int64_t root = tree.retrieve_index.integer(b, 0); accept_index.integer(b, 0) != root)
      return wrong_entry(actual, "accept_index", {b, 0}, fmt::format("{}, the root's retrieve_index", root));
    for (int64_t depth = 0, node = 0; depth <= length; ++depth, node = path.back().next) {
      const int64_t index = tree.retrieve_index.integer(b, node);
      const int64_t token = actual.at("predict").integer(index);
      if (token < 0 || token >= vocab) return wrong_entry(actual, "predict", {index}, any_token(vocab));
      path.push_back({node, token});
      if (depth == length) break;
      const std::vector<int64_t> children = tree.children(b, node);
      const auto child = std::find_if(children.begin(), children.end(), [&](int64_t other) {
        return tree.retrieve_index.integer(b, other) == accept_index.integer(b, depth + 1);
      });
      if (child == children.end()) {
        return wrong_entry(
            actual, "accept_index", {b, depth + 1},
            fmt::format("the retrieve_index of a child of node {}, as accept_length is {}", node, length));
      }
      if (const int64_t drafted = tree.candidates.integer(b, *child); token != drafted) {
        return wrong_entry(actual, "predict", {index},
                           fmt::format("{}, the token of node {}, which was accepted", drafted, *child));
      }
      path.back().next = *child;
    }
    return Verdict{};
  };
}

PathReader chain_paths(const VerifyChainArgs& args, const Tensors& actual) {
  return
      [&args, &drafts = args.draft_tokens, vocab = args.vocab(), &actual](int64_t b, reference::Path& path) {
        if (Verdict verdict = judge_length(actual, "tokens", b); verdict.failed()) return verdict;
        const int64_t length = actual.at("accept_length").integer(b);
        if (const int64_t count = args.drafts(b); length > count)
          return wrong_entry(actual, "accept_length", {b},
                             fmt::format("0 to {}, the request's number of drafts", count));
        if (length == args.target_rows(b) &&
            actual.at("tokens").integer(b, length) != args.bonus_tokens->integer(b)) {
          return wrong_entry(
              actual, "tokens", {b, length},
              fmt::format("the bonus token, {}, as all drafts are accepted", args.bonus_tokens->integer(b)));
        }
        for (int64_t position = 0; position <= length; ++position) {
          const int64_t token = actual.at("tokens").integer(b, position);
          if (position < length && drafts && token != drafts->integer(b, position)) {
            return wrong_entry(
                actual, "tokens", {b, position},
                fmt::format("the draft, {}, as accept_length is {}", drafts->integer(b, position), length));
          }
          if (token < 0 || token >= vocab)
            return wrong_entry(actual, "tokens", {b, position}, any_token(vocab));
          path.push_back({position, token, position < length ? position + 1 : -1});
        }
        return Verdict{};
      };
}

Verdict judge_steps(
    int64_t batch, const PathReader& read,
    const std::function<Verdict(int64_t request, int64_t depth, const reference::Step&)>& judge) {
  Verdict all;
  reference::Path path;
  for (int64_t request = 0; request < batch && !all.failed(); ++request) {
    path.clear();
    all = both(all, read(request, path));
    for (int64_t depth = 0; depth < std::ssize(path) && !all.failed(); ++depth) {
      Verdict step = judge(request, depth, path[depth]);
      if (step.outcome != Outcome::pass) step.detail = fmt::format("request {}, {}", request, step.detail);
      all = both(all, step);
    }
  }
  return all;
}

Tensors on_paths(const Tensors& actual) {
  const Tensor& predict = actual.at("predict");
  const Tensor indices = actual.at("accept_index").reshaped({actual.at("accept_index").numel()});
  const Tensor kept = Tensor::full(predict.dtype, predict.shape, -1);
  for (int64_t i = 0; i < indices.numel(); ++i) {
    const int64_t index = indices.integer(i);
    if (index >= 0 && index < kept.numel()) kept.write(kept.at(index), predict.real(index));
  }
  Tensors defined_outputs = actual;
  defined_outputs["predict"] = kept;
  return defined_outputs;
}

// Rounding keeps order, so it can only make ties, and the lowest token wins those. Each of the two sums is
// off by half a unit, and a subnormal score may count as 0.
bool may_be_argmax(const std::vector<double>& scores, int64_t token, bool biased) {
  const double most = scores[reference::argmax(scores)];
  const double slack = (biased ? 2 * reference::kEps * std::abs(most) : 0) + 2 * reference::kTiniest;
  return scores[token] >= most - slack &&
         std::none_of(scores.begin(), scores.begin() + token,
                      [&](double earlier) { return earlier >= scores[token]; });
}

bool any_may_be_argmax(const std::vector<double>& scores, bool biased) {
  double highest = -kInfinity;
  int64_t first = -1;
  for (int64_t x = 0; x < std::ssize(scores); ++x) {
    if (scores[x] == -kInfinity) continue;
    if (scores[x] <= highest) return false;
    highest = scores[x];
    if (first < 0) first = x;
  }
  return scores[first] < highest && may_be_argmax(scores, first, biased);
}

}  // namespace attncheck
