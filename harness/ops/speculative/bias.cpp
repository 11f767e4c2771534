#include "harness/ops/speculative/bias.h"

#include <cmath>

#include "core/error.h"
#include "reference/speculative/block_law.h"

namespace attncheck {
namespace {

// `for_each` takes a StepVisitor.
template <class ForEach>
SamplingBias bias_over(const ForEach& for_each) {
  SamplingBias result;
  double widest_gap = -1;
  for_each([&](int64_t node, int64_t depth, double reach, const reference::StepLaw& here) {
    const std::vector<double> emitted = here.emitted();
    for (int64_t x = 0; x < std::ssize(emitted); ++x) {
      const double gap = reach * std::abs(emitted[x] - here.target[x]);
      result.bias += gap / 2;
      if (gap <= widest_gap) continue;
      widest_gap = gap;
      result.furthest = {node, x, emitted[x], here.target[x]};
    }
    for (const auto& accepted : here.accepted) result.accept_length += reach * accepted.probability;
    if (depth == 0) result.first_token = result.bias;
  });
  return result;
}

SamplingBias bias_of(const reference::Law& law) {
  return bias_over([&](const reference::StepVisitor& visit) { reference::for_each_reached(law, visit); });
}

SamplingBias bias_of_chain(const VerifyChainArgs& args, int64_t request) {
  const bool is_sampled = !args.is_greedy(request);
  const bool drafting = is_sampled && args.draft_probs;
  if (!is_sampled || args.rule == AcceptanceRule::token)
    return bias_of(reference::chain_law(args, request, drafting));
  return bias_over([&](const reference::StepVisitor& visit) {
    reference::for_each_block_state(args, request, drafting, visit);
  });
}

// The arguments, with coins of 0 in place of the case's own or its seed. `spare` rows have no coin.
template <class Args>
Args checked_args(Case c, int64_t spare) {
  c.params.erase("seed");
  if (spare > 0) c.inputs.erase("noise");
  const auto probs = c.inputs.find("target_probs");
  if (probs != c.inputs.end() && probs->second.rank() == 3) {
    const Shape shape = probs->second.shape;
    probs->second.name = probs->first;
    expect_rows_of_tokens(probs->second);
    const Shape each{shape[0], shape[1] - spare};
    c.inputs["coins"] = Tensor::zeros(DType::f32, each);
    c.inputs["final_coins"] = Tensor::zeros(DType::f32, {shape[0]});
    if (spare > 0 && c.inputs.contains("draft_probs") && !c.inputs.contains("greedy"))
      c.inputs.try_emplace("draft_tokens", Tensor::zeros(DType::i32, each));
  }
  Args args = Args::read(c.inputs, c.params);
  args.check_values();
  return args;
}

}  // namespace

std::vector<SamplingBias> sampling_bias(const Case& c) {
  std::vector<SamplingBias> requests;
  const auto count = [&](int64_t batch) {
    return c.params.contains("seed") ? std::min<int64_t>(batch, 1) : batch;
  };
  if (c.op == "verify_sampling") {
    const auto args = checked_args<VerifySamplingArgs>(c, 0);
    for (int64_t b = 0; b < count(args.batch()); ++b)
      requests.push_back(bias_of(reference::tree_law(args, b)));
  } else if (c.op == "verify_chain") {
    const auto args = checked_args<VerifyChainArgs>(c, 1);
    for (int64_t b = 0; b < count(args.batch()); ++b) requests.push_back(bias_of_chain(args, b));
  } else {
    reject("its operation is '{}', but only verify_sampling and verify_chain have a bias",
           c.op.substr(0, 60));
  }
  return requests;
}

}  // namespace attncheck
