#include "reference/speculative/sampling.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace attncheck::reference {
namespace {

class Purse {
 public:
  explicit Purse(const Coins& coins) : coins_(coins), random_(coins.seed) {}

  double fresh() { return static_cast<double>(random_() >> 11U) * 0x1p-53; }
  double coin(int64_t request, int64_t index) {
    return coins_.given() ? coins_.coins->real(request, index) : fresh();
  }
  double final_coin(int64_t request) { return coins_.given() ? coins_.final_coins->real(request) : fresh(); }

 private:
  const Coins& coins_;
  std::mt19937_64 random_;
};

}  // namespace

std::vector<double> row_of(const Tensor& probs, int64_t request, int64_t row) {
  std::vector<double> values(probs.shape[2]);
  probs.read_row(probs.at(request, row), values.data());
  return values;
}

WeightedSampler::WeightedSampler(std::vector<double> weights, const std::vector<double>& fallback)
    : weights_(std::move(weights)), running_(weights_.size()) {
  if (std::all_of(weights_.begin(), weights_.end(), [](double w) { return w == 0; })) weights_ = fallback;
  std::partial_sum(weights_.begin(), weights_.end(), running_.begin());
}

int64_t WeightedSampler::draw(double coin) const {
  const auto found = std::upper_bound(running_.begin(), running_.end(), coin * total());
  if (found != running_.end()) return found - running_.begin();
  return weights_.rend() - 1 -
         std::find_if(weights_.rbegin(), weights_.rend(), [](double w) { return w > 0; });
}

TreeRule::TreeRule(const VerifySamplingArgs& args, int64_t request, int64_t node,
                   const std::vector<int64_t>& tried)
    : p(row_of(args.target_probs, request, node)), threshold_single(args.threshold_single) {
  double accumulated = 0;
  for (const int64_t child : tried) {
    const int64_t token = args.tree.candidates.integer(request, child);
    accumulated += p[token];
    children.push_back({child, token, accumulated / std::max(args.threshold_acc, 1e-9)});
  }
}

const TreeRule::Child* TreeRule::accepted(double coin) const {
  for (const Child& child : children) {
    if (coin < child.boundary || p[child.token] >= threshold_single) return &child;
  }
  return nullptr;
}

WeightedSampler TreeRule::after_rejection() const {
  std::vector<double> rest = p;
  for (const Child& child : children) rest[child.token] = 0;
  return WeightedSampler(std::move(rest), p);
}

ChainRule::ChainRule(const VerifyChainArgs& args, int64_t request, int64_t position)
    : p(row_of(args.target_probs, request, position)), q(p.size()) {
  if (position == args.steps()) return;
  if (args.draft_probs) {
    q = row_of(*args.draft_probs, request, position);
  } else {
    q[args.draft_tokens->integer(request, position)] = 1;
  }
}

WeightedSampler ChainRule::after_rejection() const {
  std::vector<double> excess(p.size());
  for (size_t x = 0; x < p.size(); ++x) excess[x] = std::max(p[x] - q[x], 0.0);
  return WeightedSampler(std::move(excess), p);
}

Tensors verify_sampling(const VerifySamplingArgs& args) {
  Purse purse(args);
  return tree_outputs(args.tree, [&](int64_t request) {
    return walk(args.tree, request, [&](int64_t node, const std::vector<int64_t>& children) {
      const TreeRule rule(args, request, node, children);
      if (const auto* child = rule.accepted(purse.coin(request, node)))
        return Step{node, child->token, child->node};
      return Step{node, rule.after_rejection().draw(purse.final_coin(request))};
    });
  });
}

Tensors verify_chain(const VerifyChainArgs& args) {
  Purse purse(args);
  const Tensor tokens = Tensor::full(DType::i32, {args.batch(), args.steps() + 1}, -1);
  const Tensor accept_length = Tensor::zeros(DType::i32, {args.batch()});
  for (int64_t b = 0; b < args.batch(); ++b) {
    bool accepted = true;
    for (int64_t s = 0; accepted; ++s) {
      const ChainRule rule(args, b, s);
      const bool drafted = s < args.steps();
      const int64_t draft = !drafted            ? -1
                            : args.draft_tokens ? args.draft_tokens->integer(b, s)
                                                : WeightedSampler(rule.q).draw(purse.fresh());
      accepted = drafted && rule.accepts(draft, purse.coin(b, s));
      const int64_t token = accepted ? draft : rule.after_rejection().draw(purse.final_coin(b));
      tokens.write(tokens.at(b, s), static_cast<double>(token));
      accept_length.write(accept_length.at(b), static_cast<double>(s));
    }
  }
  return {{"tokens", tokens}, {"accept_length", accept_length}};
}

}  // namespace attncheck::reference
