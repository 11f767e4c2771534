// The sampled acceptance rules, each a pure function of its coins.
#pragma once

#include <optional>
#include <vector>

#include "core/speculative/sampling.h"
#include "reference/speculative/verify_greedy.h"

namespace attncheck::reference {

std::vector<double> row_of(const Tensor& probs, int64_t request, int64_t row);

// A draw from weights.
class WeightedSampler {
 public:
  // From `fallback` if the weights are all 0.
  explicit WeightedSampler(std::vector<double> weights, const std::vector<double>& fallback = {});

  // The lowest token whose running sum exceeds coin * total.
  int64_t draw(double coin) const;

  // The token with the largest weight / noise, and the lowest among equals.
  int64_t race(const std::vector<double>& noise) const;

  const std::vector<double>& weights() const { return weights_; }
  double total() const { return running_.back(); }
  double before(int64_t token) const { return token == 0 ? 0 : running_[token - 1]; }
  double through(int64_t token) const { return running_[token]; }

 private:
  std::vector<double> weights_;
  std::vector<double> running_;
};

// The rule at one node of a tree.
struct TreeRule {
  struct Child {
    int64_t node;
    int64_t token;
    double boundary;  // a coin below it accepts
  };

  std::vector<double> p;
  std::vector<Child> children;
  double threshold_single;

  TreeRule(const VerifySamplingArgs& args, int64_t request, int64_t node, const std::vector<int64_t>& tried);

  const Child* accepted(double coin) const;  // or null
  WeightedSampler after_rejection() const;
};

// The rule at one position of a chain, from 0 to the request's number of drafts. A greedy request's rows are
// one-hot, and so is the row of a bonus token.
struct ChainRule {
  std::vector<double> p;
  std::vector<double> q;  // all 0 at the last position, which has no draft

  ChainRule(const VerifyChainArgs& args, int64_t request, int64_t position);

  bool accepts(int64_t draft, double coin) const { return coin * q[draft] < p[draft]; }

  // max(ratio * p - q, 0), or p at the last position. The ratio is the block rule's r.
  std::vector<double> residual(double ratio = 1) const;
  WeightedSampler after_rejection(double ratio = 1) const { return WeightedSampler(residual(ratio), p); }

 private:
  bool is_last_;
};

// Where a request of a chain stops.
struct ChainStop {
  std::vector<int64_t> accepted;
  WeightedSampler last;  // of the token after those
};

// These are for a case that gives its coins.
ChainStop chain_stop(const VerifyChainArgs& args, int64_t request);
int64_t draw_last_token(const VerifyChainArgs& args, int64_t request, const WeightedSampler& sampler);
std::vector<double> noise_of(const VerifyChainArgs& args, int64_t request);

// With a seed, these draw their own coins.
Tensors verify_sampling(const VerifySamplingArgs& args);
Tensors verify_chain(const VerifyChainArgs& args);

}  // namespace attncheck::reference
