#include "reference/speculative/sampling.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "reference/speculative/block_rule.h"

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

std::vector<double> one_hot(int64_t token, int64_t vocab) {
  std::vector<double> row(vocab);
  row[token] = 1;
  return row;
}

int64_t draft_at(const VerifyChainArgs& args, int64_t request, int64_t position, Purse& purse) {
  if (args.draft_tokens) return args.draft_tokens->integer(request, position);
  return WeightedSampler(row_of(*args.draft_probs, request, position)).draw(purse.fresh());
}

// On a greedy request's one-hot rows, any coin gives the same.
ChainStop stop_by_tokens(const VerifyChainArgs& args, int64_t request, Purse& purse) {
  std::vector<int64_t> accepted;
  for (int64_t s = 0, drafts = args.drafts(request);; ++s) {
    const ChainRule rule(args, request, s);
    const int64_t draft = s < drafts ? draft_at(args, request, s, purse) : -1;
    if (draft < 0 || !rule.accepts(draft, args.is_greedy(request) ? 0 : purse.coin(request, s)))
      return {std::move(accepted), rule.after_rejection()};
    accepted.push_back(draft);
  }
}

ChainStop stop_by_blocks(const VerifyChainArgs& args, int64_t request, Purse& purse) {
  std::vector<int64_t> drafts(args.drafts(request));
  for (int64_t s = 0; s < std::ssize(drafts); ++s) drafts[s] = draft_at(args, request, s, purse);
  const std::vector<double> ratios = block_ratios(args, request, drafts);
  int64_t length = std::ssize(drafts);
  while (length > 0 &&
         purse.coin(request, length - 1) >= block_boundary(args, request, length, ratios[length]))
    --length;
  drafts.resize(length);
  return {std::move(drafts), ChainRule(args, request, length).after_rejection(ratios[length])};
}

ChainStop stop_of(const VerifyChainArgs& args, int64_t request, Purse& purse) {
  return args.rule == AcceptanceRule::block && !args.is_greedy(request)
             ? stop_by_blocks(args, request, purse)
             : stop_by_tokens(args, request, purse);
}

int64_t last_token(const VerifyChainArgs& args, int64_t request, const WeightedSampler& sampler,
                   Purse& purse) {
  if (!args.draws(request)) return argmax(sampler.weights());
  return args.noise ? sampler.race(noise_of(args, request)) : sampler.draw(purse.final_coin(request));
}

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

int64_t WeightedSampler::race(const std::vector<double>& noise) const {
  std::vector<double> quotients(noise.size());
  std::ranges::transform(weights_, noise, quotients.begin(), std::divides{});
  return argmax(quotients);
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
    : is_last_(position == args.drafts(request)) {
  const bool is_greedy = args.is_greedy(request);
  if (is_last_ && args.has_bonus(request)) {
    p = one_hot(args.bonus_tokens->integer(request), args.vocab());
  } else {
    p = row_of(args.target_probs, request, position);
    if (is_greedy) p = one_hot(argmax(p), args.vocab());
  }
  if (is_last_) {
    q.resize(p.size());
  } else if (args.draft_probs && !is_greedy) {
    q = row_of(*args.draft_probs, request, position);
  } else {
    q = one_hot(args.draft_tokens->integer(request, position), args.vocab());
  }
}

std::vector<double> ChainRule::residual(double ratio) const {
  std::vector<double> excess = p;
  for (size_t x = 0; !is_last_ && x < p.size(); ++x) excess[x] = std::max(ratio * p[x] - q[x], 0.0);
  return excess;
}

ChainStop chain_stop(const VerifyChainArgs& args, int64_t request) {
  Purse purse(args);
  return stop_of(args, request, purse);
}

int64_t draw_last_token(const VerifyChainArgs& args, int64_t request, const WeightedSampler& sampler) {
  Purse purse(args);
  return last_token(args, request, sampler, purse);
}

std::vector<double> noise_of(const VerifyChainArgs& args, int64_t request) {
  std::vector<double> noise(args.vocab());
  args.noise->read_row(args.noise->at(request), noise.data());
  return noise;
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
    ChainStop stop = stop_of(args, b, purse);
    accept_length.write(accept_length.at(b), static_cast<double>(stop.accepted.size()));
    std::vector<int64_t> emitted = std::move(stop.accepted);
    emitted.push_back(last_token(args, b, stop.last, purse));
    for (int64_t s = 0; s < std::ssize(emitted); ++s)
      tokens.write(tokens.at(b, s), static_cast<double>(emitted[s]));
  }
  return {{"tokens", tokens}, {"accept_length", accept_length}};
}

}  // namespace attncheck::reference
