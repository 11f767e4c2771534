#include "reference/speculative/target_probs.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "reference/speculative/verify_greedy.h"

namespace attncheck::reference {
namespace {

Eigen::ArrayXd descending(Eigen::ArrayXd values) {
  std::sort(values.begin(), values.end(), std::greater{});
  return values;
}

Eigen::ArrayXd normalized(const Eigen::ArrayXd& weights) { return weights / weights.sum(); }

// The value at which the descending sum first reaches `mass`.
double nucleus_edge(const Eigen::ArrayXd& p, double mass) {
  double sum = 0;
  for (const double value : descending(p)) {
    sum += value;
    if (sum >= mass) return value;
  }
  return 0;
}

}  // namespace

Sampler Sampler::of(const TargetProbsArgs& args, int64_t request) {
  const int64_t k = args.top_k ? args.top_k->integer(request) : 0;
  return {args.temperature.real(request), k <= 0 ? args.vocab() : std::min(k, args.vocab()),
          args.top_p ? std::min(args.top_p->real(request), 1.0) : 1,
          args.min_p ? args.min_p->real(request) : 0};
}

std::vector<double> Sampler::probabilities(const std::vector<double>& scores) const {
  std::vector<double> result(scores.size());
  if (temperature == 0) {
    result[argmax(scores)] = 1;
    return result;
  }
  const Eigen::Map<const Eigen::ArrayXd> z(scores.data(), std::ssize(scores));
  Eigen::Map<Eigen::ArrayXd> p(result.data(), z.size());
  // Eigen's own exp does not give 0 for -inf.
  p = normalized(((z - z.maxCoeff()) / temperature).unaryExpr([](double x) { return std::exp(x); }));
  if (top_k < z.size()) p = normalized((z >= descending(z)[top_k - 1]).select(p, 0));
  if (top_p < 1) p = normalized((p >= nucleus_edge(p, top_p)).select(p, 0));
  if (min_p > 0) p = normalized(((z - z.maxCoeff()) / temperature >= std::log(min_p)).select(p, 0));
  return result;
}

Tensors target_probs(const TargetProbsArgs& args) {
  const Tensor probs = Tensor::zeros(DType::f64, args.logits.shape);
  parallel_for(args.batch() * args.nodes(), [&](int64_t row) {
    const int64_t request = row / args.nodes();
    const int64_t node = row % args.nodes();
    probs.write_row(probs.at(request, node),
                    Sampler::of(args, request).probabilities(args.scores(request, node)).data());
  });
  return {{"probs", probs}};
}

}  // namespace attncheck::reference
