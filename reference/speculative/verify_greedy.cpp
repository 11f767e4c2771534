#include "reference/speculative/verify_greedy.h"

#include <algorithm>

namespace attncheck::reference {

Path walk(const DraftTree& tree, int64_t request,
          const std::function<Step(int64_t node, const std::vector<int64_t>& children)>& decide) {
  Path path;
  for (int64_t node = 0; node >= 0; node = path.back().next) {
    const bool may_accept = std::ssize(path) < tree.steps;
    path.push_back(decide(node, may_accept ? tree.children(request, node) : std::vector<int64_t>{}));
  }
  return path;
}

Tensors tree_outputs(const DraftTree& tree, const std::function<Path(int64_t request)>& path_of) {
  Tensors outputs;
  for (const Output& output : tree.outputs())
    outputs[output.name] = Tensor::full(output.dtype, output.shape, -1);
  const Tensor& predict = outputs["predict"];
  const Tensor& accept_index = outputs["accept_index"];
  const Tensor& accept_length = outputs["accept_length"];
  for (int64_t b = 0; b < tree.batch(); ++b) {
    const Path path = path_of(b);
    for (int64_t i = 0; i < std::ssize(path); ++i) {
      const int64_t index = tree.retrieve_index.integer(b, path[i].node);
      predict.write(predict.at(index), static_cast<double>(path[i].token));
      accept_index.write(accept_index.at(b, i), static_cast<double>(index));
    }
    accept_length.write(accept_length.at(b), static_cast<double>(path.size() - 1));
  }
  return outputs;
}

int64_t argmax(const std::vector<double>& scores) {
  return std::max_element(scores.begin(), scores.end()) - scores.begin();
}

Tensors verify_greedy(const VerifyGreedyArgs& args) {
  return tree_outputs(args.tree, [&](int64_t request) {
    return walk(args.tree, request, [&](int64_t node, const std::vector<int64_t>& children) {
      const int64_t best = argmax(args.target.scores(request, node));
      for (const int64_t child : children) {
        if (args.tree.candidates.integer(request, child) == best) return Step{node, best, child};
      }
      return Step{node, best};
    });
  });
}

}  // namespace attncheck::reference
