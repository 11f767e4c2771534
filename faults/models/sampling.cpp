// target_probs and the three acceptance rules.
#include "reference/speculative/sampling.h"

#include <algorithm>
#include <numeric>

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {
namespace {

Floats floats(const std::vector<double>& values) { return {values.begin(), values.end()}; }

class Sampler {
 public:
  explicit Sampler(const Call& call)
      : call_(call),
        options_(call.options),
        random_(call.params.contains("seed") ? std::get<int64_t>(call.params.at("seed")) : 0) {}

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
      const Floats sums = running_sums(sorted);
      const auto edge = std::find_if(sums.begin(), sums.end() - 1, [&](float sum) { return sum >= mass; });
      const int64_t last =
          std::max<int64_t>(edge - sums.begin() - (call_.has(Fault::short_nucleus) ? 1 : 0), 0);
      keep(sorted[last], room_through(last));
    }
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
      const float u = coin(args, request, node);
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
      return reference::Step{node, draw(args, request, rest, p)};
    });
  }

  void chain(const VerifyChainArgs& args) {
    const Tensor& tokens = call_.outputs.at("tokens");
    const Tensor& lengths = call_.outputs.at("accept_length");
    tokens.fill(-1);
    for (int64_t b = 0; b < args.batch(); ++b) {
      int64_t s = 0;
      for (; s < args.steps(); ++s) {
        const reference::ChainRule rows(args, b, s);
        const int64_t x = args.draft_tokens ? args.draft_tokens->integer(b, s) : race(floats(rows.q), false);
        const float scaled = coin(args, b, s) * static_cast<float>(rows.q[x]);
        if (call_.has(Fault::inclusive_test) ? scaled > rows.p[x] : scaled >= rows.p[x]) break;
        tokens.write(tokens.at(b, s), static_cast<double>(x));
      }
      if (s == args.steps() || args.draft_tokens) clocks_.clear();
      const reference::ChainRule rows(args, b, call_.has(Fault::first_position) ? 0 : s);
      Floats rest = floats(rows.p);
      for (size_t x = 0; !call_.has(Fault::keeps_rejected) && x < rest.size(); ++x)
        rest[x] = std::max(rest[x] - static_cast<float>(rows.q[x]), 0.0F);
      tokens.write(tokens.at(b, s), static_cast<double>(draw(args, b, rest, floats(rows.p))));
      lengths.write(lengths.at(b), static_cast<double>(s));
    }
  }

 private:
  float uniform() { return static_cast<float>(random_() >> 40U) * 0x1p-24F; }

  float coin(const Coins& coins, int64_t request, int64_t index) {
    if (index == 0)
      first_coin_ = coins.given() ? static_cast<float>(coins.coins->real(request, 0)) : uniform();
    if (index == 0 || call_.has(Fault::one_coin)) return first_coin_;
    return coins.given() ? static_cast<float>(coins.coins->real(request, index)) : uniform();
  }

  // Each group of lanes is scanned by itself, and its total is carried on.
  Floats running_sums(const Floats& weights) const {
    const bool in_half_waves = call_.has(Fault::half_wave_total);
    const size_t group = in_half_waves ? 32 : options_.tile;
    Floats sums(weights.size());
    float carried = 0;
    for (size_t first = 0; first < weights.size(); first += group) {
      const size_t end = std::min(first + group, weights.size());
      float total = 0;
      for (size_t x = first; x < end; ++x) sums[x] = carried + (total += weights[x]);
      if (in_half_waves && first % 64 == 0)
        total = std::accumulate(weights.begin() + end, weights.begin() + std::min(end + 32, weights.size()),
                                0.0F);
      carried += total;
    }
    return sums;
  }

  float sum_of(const Floats& values) const {
    if (options_.backwards) return std::accumulate(values.rbegin(), values.rend(), 0.0F);
    const auto start = values.begin() + (call_.has(Fault::unordered_sum) ? arrival()() % values.size() : 0);
    return std::accumulate(values.begin(), start, std::accumulate(start, values.end(), 0.0F));
  }

  // With its own coins it races exponential clocks, which is the Gumbel trick.
  int64_t race(const Floats& weights, bool same_noise) {
    if (!same_noise) clocks_.clear();
    while (clocks_.size() < weights.size()) clocks_.push_back(-std::log(uniform() + 0x1p-26));
    size_t winner = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (weights[x] / clocks_[x] > weights[winner] / clocks_[winner]) winner = x;
    }
    return static_cast<int64_t>(winner);
  }

  int64_t draw(const Coins& coins, int64_t request, const Floats& rest, const Floats& p) {
    const Floats& weights = *std::max_element(rest.begin(), rest.end()) > 0 ? rest : p;
    if (!coins.given() && options_.gumbel) return race(weights, call_.has(Fault::shared_noise));
    const float last_coin = coins.given() ? static_cast<float>(coins.final_coins->real(request)) : uniform();
    const float mark = last_coin * sum_of(weights);
    const Floats sums = running_sums(weights);
    int64_t token = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (weights[x] > 0) token = static_cast<int64_t>(x);
      if (weights[x] > 0 && sums[x] > mark) break;
    }
    return token;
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

  void normalize(Floats& p) const { multiply(p, 1 / sum_of(p)); }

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
  std::mt19937_64 random_;
  float first_coin_ = 0;
  std::vector<double> clocks_;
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

void verify_chain(const Call& call) { Sampler(call).chain(VerifyChainArgs::read(call.inputs, call.params)); }

}  // namespace attncheck::faults
