// target_probs and the two acceptance rules of trees.
#include "reference/speculative/sampling.h"

#include <algorithm>

#include "faults/models/draws.h"

namespace attncheck::faults {
namespace {

Floats floats(const std::vector<double>& values) { return {values.begin(), values.end()}; }

class Sampler {
 public:
  explicit Sampler(const Call& call) : call_(call), options_(call.options), draws_(call) {}

  // It scales before it subtracts the maximum, sorts, and cuts by probability rather than by logit.
  Floats probabilities(const TargetProbsArgs& args, int64_t request, int64_t node) const {
    const Floats z = scores(args, request, node);
    Floats p(z.size());
    const auto temperature = static_cast<float>(args.temperature.real(request));
    if (temperature == 0) {
      p[argmax(z)] = 1;
      return p;
    }
    std::transform(z.begin(), z.end(), p.begin(), [&](float score) { return score * (1 / temperature); });
    const float most = p[argmax(p)];
    for (float& value : p) value = exp_below(options_, value, most);
    normalize(p);
    if (call_.has(Fault::min_p_first)) cut_by_min_p(p, z, request);
    Floats sorted = p;
    std::sort(sorted.rbegin(), sorted.rend());
    const auto keep = [&](float least, int64_t room) {
      for (float& value : p) value = value > least || (value == least && room-- > 0) ? value : 0;
      normalize(p);
      sorted = p;
      std::sort(sorted.rbegin(), sorted.rend());
    };
    const auto room_through = [&](int64_t last) {
      return options_.splits_ties ? std::count(sorted.begin(), sorted.begin() + last + 1, sorted[last])
                                  : args.vocab();
    };
    if (const int64_t k = args.top_k ? args.top_k->integer(request) : 0; k > 0 && k < args.vocab()) {
      const bool drops = call_.has(Fault::drops_ties) && sorted[k] == sorted[k - 1] && sorted[k] < sorted[0];
      keep(sorted[k - 1], drops ? 0 : room_through(k - 1));
    }
    if (const double mass = args.top_p ? args.top_p->real(request) : 1; mass < 1) {
      const Floats sums = draws_.running_sums(sorted);
      const auto edge = std::find_if(sums.begin(), sums.end() - 1, [&](float sum) { return sum >= mass; });
      const int64_t last =
          std::max<int64_t>(edge - sums.begin() - (call_.has(Fault::short_nucleus) ? 1 : 0), 0);
      keep(sorted[last], room_through(last));
    }
    if (!call_.has(Fault::min_p_first)) cut_by_min_p(p, z, request);
    return p;
  }

  void greedy(const VerifyGreedyArgs& args) const {
    walk(args.tree, [&](int64_t request, int64_t node, const std::vector<int64_t>& children) {
      reference::Step step{node, argmax(scores(args.target, request, node))};
      for (auto child = children.rbegin(); child != children.rend(); ++child)
        step.next = args.tree.candidates.integer(request, *child) == step.token ? *child : step.next;
      return step;
    });
  }

  void tree(const VerifySamplingArgs& args) {
    walk(args.tree, [&](int64_t request, int64_t node, const std::vector<int64_t>& children) {
      const Floats p = floats(reference::row_of(args.target_probs, request, node));
      Floats rest = p;
      const float u = draws_.coin(request, node);
      const auto single = static_cast<float>(args.threshold_single);
      const float scale = 1 / std::max(static_cast<float>(args.threshold_acc), 1e-9F);
      float sum = 0;
      for (const int64_t child : children) {
        const int64_t x = args.tree.candidates.integer(request, child);
        sum += p[x];
        if ((call_.has(Fault::inclusive_test) ? u <= sum * scale : u < sum * scale) ||
            (call_.has(Fault::strict_threshold) ? p[x] > single : p[x] >= single)) {
          return reference::Step{node, x, child};
        }
        if (!call_.has(Fault::keeps_rejected)) rest[x] = 0;
      }
      if (call_.has(Fault::first_position) && node > 0)
        rest = floats(reference::row_of(args.target_probs, request, 0));
      return reference::Step{node, draws_.draw(request, rest, p)};
    });
  }

 private:
  // `z` are the scores before the temperature.
  void cut_by_min_p(Floats& p, const Floats& z, int64_t request) const {
    if (call_.input("min_p") == nullptr) return;
    const auto share = static_cast<float>(call_.input("min_p")->real(request));
    const float least = share * std::ranges::max(p);
    const float lowest_score = std::ranges::max(z) + std::log(share);
    for (size_t x = 0; x < p.size(); ++x) {
      if (call_.has(Fault::min_p_before_temperature) ? z[x] < lowest_score : p[x] < least) p[x] = 0;
    }
    normalize(p);
  }

  Floats scores(TargetLogits target, int64_t request, int64_t node) const {
    if (call_.has(Fault::vocab_mask_ignored)) target.vocab_mask.reset();
    if (call_.has(Fault::bias_ignored)) target.bias.reset();
    return floats(target.scores(request, node));
  }

  int64_t argmax(const Floats& z) const {
    if (call_.has(Fault::last_among_equals)) return z.rend() - 1 - std::max_element(z.rbegin(), z.rend());
    if (call_.has(Fault::argmax_starts_outside) &&
        std::ranges::none_of(z, [](float x) { return x > kNothing; }))
      return std::ssize(z);
    return std::max_element(z.begin(), z.end()) - z.begin();
  }

  void normalize(Floats& p) const { multiply(p, 1 / draws_.sum_of(p)); }

  template <class Decide>
  void walk(const DraftTree& drafts, Decide decide) const {
    const Tensors outputs = reference::tree_outputs(drafts, [&](int64_t request) {
      return reference::walk(drafts, request, [&](int64_t node, const std::vector<int64_t>& children) {
        return decide(request, node, children);
      });
    });
    for (const auto& [name, output] : outputs) call_.outputs.at(name).copy_from(output);
  }

  const Call& call_;
  const ModelOptions& options_;
  Draws draws_;
};

}  // namespace

void target_probs(const Call& call) {
  const auto args = TargetProbsArgs::read(call.inputs, call.params);
  const Tensor& probs = call.outputs.at("probs");
  const Sampler sampler(call);
  for (int64_t b = 0; b < args.batch(); ++b) {
    for (int64_t node = 0; node < args.nodes(); ++node)
      store_row(probs, probs.at(b, node), sampler.probabilities(args, b, node));
  }
}

void verify_greedy(const Call& call) {
  Sampler(call).greedy(VerifyGreedyArgs::read(call.inputs, call.params));
}

void verify_sampling(const Call& call) {
  Sampler(call).tree(VerifySamplingArgs::read(call.inputs, call.params));
}

}  // namespace attncheck::faults
