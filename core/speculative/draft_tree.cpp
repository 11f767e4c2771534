#include "core/speculative/draft_tree.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

// A depth-first search from the root, and then from each node that is left. Only padding may share a target.
void check_links(const DraftTree& tree, int64_t request) {
  enum class State : uint8_t { unseen, open, closed };
  struct Frame {
    int64_t node;
    int followed;  // of its two links
  };
  std::vector<State> states(tree.nodes());
  std::vector<Frame> stack;
  for (int64_t start = 0; start < tree.nodes(); ++start) {
    if (states[start] == State::unseen) stack.push_back({start, 0});
    while (!stack.empty()) {
      const auto [node, followed] = stack.back();
      states[node] = followed == 2 ? State::closed : State::open;
      if (followed == 2) {
        stack.pop_back();
        continue;
      }
      ++stack.back().followed;
      const Tensor& links = followed == 0 ? tree.next_token : tree.next_sibling;
      const int64_t next = links.integer(request, node);
      const auto refuse = [&, from = node](std::string_view why) {
        reject("{}[{},{}] is {}, {}", links.name, request, from, next, why);
      };
      if (next == -1) continue;
      if (next < 0 || next >= tree.nodes())
        refuse(
            fmt::format("which leaves the tree: a link is -1 or one of {}", count_of(tree.nodes(), "node")));
      if (states[next] == State::open) refuse("which closes a cycle of links");
      if (node == 0 && followed == 1) refuse("but the root has no sibling: expected -1");
      if (states[next] == State::closed && start == 0) refuse("but another link leads to that node too");
      if (states[next] == State::unseen) stack.push_back({next, 0});
    }
  }
}

}  // namespace

void expect_token(const Tensor& tokens, int64_t request, int64_t index, int64_t vocab) {
  const int64_t token = tokens.integer(request, index);
  if (token < 0 || token >= vocab) {
    reject("{}[{},{}] is {}, but the vocabulary has {}", tokens.name, request, index, token,
           count_of(vocab, "token"));
  }
}

DraftTree DraftTree::read(Arguments& in, int64_t batch, int64_t nodes) {
  const auto table = [&](const char* name) {
    return in.tensor(name, kIndexTypes, {{"B", batch}, {"n", nodes}});
  };
  DraftTree tree{table("candidates"), table("retrieve_index"), table("next_token"), table("next_sibling")};
  in.require("steps");
  tree.steps = in.integer("steps", 0);
  expect_size("parameter 'steps'", tree.steps, 0, limits::kTreeSteps);
  expect_size("B * (steps + 1)", batch * (tree.steps + 1), 0, limits::kTokens);
  return tree;
}

std::vector<Output> DraftTree::outputs() const {
  return {{"accept_index", DType::i32, {batch(), steps + 1}},
          {"predict", DType::i32, {batch() * nodes()}},
          {"accept_length", DType::i32, {batch()}}};
}

void DraftTree::check_retrieve_index() const {
  const int64_t count = batch() * nodes();
  std::vector<bool> taken(count);
  for (int64_t b = 0; b < batch(); ++b) {
    for (int64_t node = 0; node < nodes(); ++node) {
      const int64_t index = retrieve_index.integer(b, node);
      const bool inside = index >= 0 && index < count;
      if (!inside || taken[index]) {
        reject("retrieve_index[{},{}] is {}{}, but retrieve_index must be a permutation of 0 to {}", b, node,
               index, inside ? " again" : "", count - 1);
      }
      taken[index] = true;
    }
  }
}

void DraftTree::check_request(int64_t request, int64_t vocab) const {
  check_links(*this, request);
  for (const int64_t node : linked(request)) expect_token(candidates, request, node, vocab);
}

std::vector<int64_t> DraftTree::children(int64_t request, int64_t node) const {
  std::vector<int64_t> found;
  for (int64_t child = next_token.integer(request, node); child >= 0;
       child = next_sibling.integer(request, child)) {
    found.push_back(child);
  }
  return found;
}

std::vector<int64_t> DraftTree::linked(int64_t request) const {
  std::vector<int64_t> found{0};
  for (size_t i = 0; i < found.size(); ++i) {
    for (const int64_t child : children(request, found[i])) found.push_back(child);
  }
  return found;
}

VerifyGreedyArgs VerifyGreedyArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params,
               {"candidates", "retrieve_index", "next_token", "next_sibling", "logits", "bias", "vocab_mask"},
               {"steps"});
  const TargetLogits target = TargetLogits::read(in);
  const DraftTree tree = DraftTree::read(in, target.batch(), target.nodes());
  return {target, tree, in.filled()};
}

void VerifyGreedyArgs::check_values() const {
  tree.check_retrieve_index();
  for (int64_t b = 0; b < tree.batch(); ++b) {
    tree.check_request(b, target.vocab());
    for (const int64_t node : tree.linked(b)) target.check_row(b, node);
  }
}

}  // namespace attncheck
