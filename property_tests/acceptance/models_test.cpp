// Models of other people's kernels, in fp32 with plain sequential sums. The right one must pass, and default
// runs must catch each flaw.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "property_tests/acceptance/cases.h"
#include "reference/speculative/sampling.h"

namespace attncheck::testing {
namespace {

enum class Flaw : uint8_t {
  none,
  half_wave_total,    // in a scan, the lower half of 64 lanes gets the upper half's total
  first_position,     // the final token comes from the distributions at the start
  shared_noise,       // a draft and its replacement use the same Gumbel noise
  inclusive_test,     // a coin equal to the sum accepts
  unordered_sum,      // the normalizer is added up in another order at each call
  one_coin,           // every node or position uses the first one's coin
  keeps_rejected,     // the final token may be one that was just rejected
  strict_threshold,   // a probability equal to threshold_single does not pass it
  last_among_equals,  // the argmax is the highest token among equals
  cuts_ties,          // top-k keeps exactly k
  short_nucleus,      // top-p drops the token that reaches it
  ignores_mask,
  ignores_bias,
};

using Floats = std::vector<float>;

Floats floats(const Numbers& values) { return {values.begin(), values.end()}; }

class Model {
 public:
  explicit Model(Flaw flaw) : flaw_(flaw) {}

  Execution operator()(const Case& call) {
    if (call.params.contains("seed")) random_.seed(std::get<int64_t>(call.params.at("seed")));
    if (call.op == "target_probs") {
      const auto args = TargetProbsArgs::read(call.inputs, call.params);
      const Tensor& probs = call.actual.at("probs");
      for (int64_t b = 0; b < args.batch(); ++b) {
        for (int64_t node = 0; node < args.nodes(); ++node) {
          const Floats p = probabilities(args, b, node);
          probs.write_row(probs.at(b, node), Numbers(p.begin(), p.end()).data());
        }
      }
      return {{}, call.actual};
    }
    if (call.op == "verify_greedy") return {{}, greedy(VerifyGreedyArgs::read(call.inputs, call.params))};
    if (call.op == "verify_sampling") return {{}, tree(VerifySamplingArgs::read(call.inputs, call.params))};
    return {{}, chain(VerifyChainArgs::read(call.inputs, call.params), call.actual)};
  }

 private:
  float uniform() { return static_cast<float>(random_() >> 40U) * 0x1p-24F; }

  float coin(const Coins& coins, int64_t request, int64_t index) {
    if (index == 0)
      first_coin_ = coins.given() ? static_cast<float>(coins.coins->real(request, 0)) : uniform();
    if (index == 0 || flaw_ == Flaw::one_coin) return first_coin_;
    return coins.given() ? static_cast<float>(coins.coins->real(request, index)) : uniform();
  }

  Floats running_sums(const Floats& weights) const {
    Floats sums(weights.size());
    float carried = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (flaw_ == Flaw::half_wave_total && x % 64 == 32) {
        const auto end = weights.begin() + std::min(x + 32, weights.size());
        carried = std::accumulate(weights.begin() + x, end, x > 32 ? sums[x - 33] : 0.0F);
      }
      sums[x] = carried += weights[x];
    }
    return sums;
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
    if (!coins.given() && flaw_ != Flaw::half_wave_total) return race(weights, flaw_ == Flaw::shared_noise);
    const float last_coin = coins.given() ? static_cast<float>(coins.final_coins->real(request)) : uniform();
    const float mark = last_coin * std::accumulate(weights.rbegin(), weights.rend(), 0.0F);
    const Floats sums = running_sums(weights);
    int64_t token = 0;
    for (size_t x = 0; x < weights.size(); ++x) {
      if (weights[x] > 0) token = static_cast<int64_t>(x);
      if (weights[x] > 0 && sums[x] > mark) break;
    }
    return token;
  }

  Floats scores(TargetLogits target, int64_t request, int64_t node) const {
    if (flaw_ == Flaw::ignores_mask) target.vocab_mask.reset();
    if (flaw_ == Flaw::ignores_bias) target.bias.reset();
    return floats(target.scores(request, node));
  }

  int64_t argmax(const Floats& z) const {
    if (flaw_ == Flaw::last_among_equals) return z.rend() - 1 - std::max_element(z.rbegin(), z.rend());
    return std::max_element(z.begin(), z.end()) - z.begin();
  }

  void normalize(Floats& p) {
    const auto start = p.begin() + (flaw_ == Flaw::unordered_sum ? random_() % p.size() : 0);
    const float scale = 1 / std::accumulate(p.begin(), start, std::accumulate(start, p.end(), 0.0F));
    for (float& value : p) value *= scale;
  }

  // It scales before it subtracts the maximum, sorts, and cuts by probability rather than by logit.
  Floats probabilities(const TargetProbsArgs& args, int64_t request, int64_t node) {
    const Floats z = scores(args, request, node);
    Floats p(z.size());
    const auto temperature = static_cast<float>(args.temperature.real(request));
    if (temperature == 0) {
      p[argmax(z)] = 1;
      return p;
    }
    std::transform(z.begin(), z.end(), p.begin(), [&](float score) { return score * (1 / temperature); });
    const float most = p[argmax(p)];
    for (float& value : p) value = std::exp(value - most);
    normalize(p);
    Floats sorted = p;
    std::sort(sorted.rbegin(), sorted.rend());
    const auto keep = [&](float least, int64_t room) {
      for (float& value : p) value = value > least || (value == least && room-- > 0) ? value : 0;
      normalize(p);
      sorted = p;
      std::sort(sorted.rbegin(), sorted.rend());
    };
    if (const int64_t k = args.top_k ? args.top_k->integer(request) : 0; k > 0 && k < args.vocab()) {
      const int64_t room = std::count(sorted.begin(), sorted.begin() + k, sorted[k - 1]);
      keep(sorted[k - 1], flaw_ == Flaw::cuts_ties ? room : args.vocab());
    }
    if (const double mass = args.top_p ? args.top_p->real(request) : 1; mass < 1) {
      const Floats sums = running_sums(sorted);
      const auto edge = std::find_if(sums.begin(), sums.end() - 1, [&](float sum) { return sum >= mass; });
      keep(sorted[std::max<int64_t>(edge - sums.begin() - (flaw_ == Flaw::short_nucleus ? 1 : 0), 0)],
           args.vocab());
    }
    return p;
  }

  template <class Decide>
  static Tensors walk(const DraftTree& drafts, Decide decide) {
    return reference::tree_outputs(drafts, [&](int64_t request) {
      return reference::walk(drafts, request, [&](int64_t node, const std::vector<int64_t>& children) {
        return decide(request, node, children);
      });
    });
  }

  Tensors greedy(const VerifyGreedyArgs& args) const {
    return walk(args.tree, [&](int64_t request, int64_t node, const std::vector<int64_t>& children) {
      reference::Step step{node, argmax(scores(args.target, request, node))};
      for (auto child = children.rbegin(); child != children.rend(); ++child)
        step.next = args.tree.candidates.integer(request, *child) == step.token ? *child : step.next;
      return step;
    });
  }

  Tensors tree(const VerifySamplingArgs& args) {
    return walk(args.tree, [&](int64_t request, int64_t node, const std::vector<int64_t>& children) {
      const Floats p = floats(reference::row_of(args.target_probs, request, node));
      Floats rest = p;
      const float u = coin(args, request, node);
      const auto single = static_cast<float>(args.threshold_single);
      const float scale = 1 / std::max(static_cast<float>(args.threshold_acc), 1e-9F);
      float sum = 0;
      for (const int64_t child : children) {
        const int64_t x = args.tree.candidates.integer(request, child);
        sum += p[x];
        if ((flaw_ == Flaw::inclusive_test ? u <= sum * scale : u < sum * scale) ||
            (flaw_ == Flaw::strict_threshold ? p[x] > single : p[x] >= single)) {
          return reference::Step{node, x, child};
        }
        if (flaw_ != Flaw::keeps_rejected) rest[x] = 0;
      }
      if (flaw_ == Flaw::first_position && node > 0)
        rest = floats(reference::row_of(args.target_probs, request, 0));
      return reference::Step{node, draw(args, request, rest, p)};
    });
  }

  Tensors chain(const VerifyChainArgs& args, const Tensors& outputs) {
    const Tensor& tokens = outputs.at("tokens");
    const Tensor& lengths = outputs.at("accept_length");
    tokens.fill(-1);
    for (int64_t b = 0; b < args.batch(); ++b) {
      int64_t s = 0;
      for (; s < args.steps(); ++s) {
        const reference::ChainRule rows(args, b, s);
        const int64_t x = args.draft_tokens ? args.draft_tokens->integer(b, s) : race(floats(rows.q), false);
        const float scaled = coin(args, b, s) * static_cast<float>(rows.q[x]);
        if (flaw_ == Flaw::inclusive_test ? scaled > rows.p[x] : scaled >= rows.p[x]) break;
        tokens.write(tokens.at(b, s), static_cast<double>(x));
      }
      if (s == args.steps() || args.draft_tokens) clocks_.clear();
      const reference::ChainRule rows(args, b, flaw_ == Flaw::first_position ? 0 : s);
      Floats rest = floats(rows.p);
      for (size_t x = 0; flaw_ != Flaw::keeps_rejected && x < rest.size(); ++x)
        rest[x] = std::max(rest[x] - static_cast<float>(rows.q[x]), 0.0F);
      tokens.write(tokens.at(b, s), static_cast<double>(draw(args, b, rest, floats(rows.p))));
      lengths.write(lengths.at(b), static_cast<double>(s));
    }
    return outputs;
  }

  Flaw flaw_;
  std::mt19937_64 random_{seed()};
  float first_coin_ = 0;
  Numbers clocks_;
};

const std::string kOwnDrafts = R"({"conventions": {"coins": "own"}, "supports": {"own_drafts": true}})";

// The first failure in a run of `count` cases, shrunk; or else the last result.
TrialResult first_failure(const std::string& op, Flaw flaw, const std::string& contract, int64_t count,
                          Seconds shrink_time = {}) {
  const CaseSource source = source_of(op, {}, contract);
  const Executor kernel = Model(flaw);
  TrialResult result;
  for (int64_t index = 0; index < count && !result.verdict.failed(); ++index)
    result = Trial(source, index, [=] { return shrink_time; }).run(kernel);
  return result;
}

TEST(AcceptanceModels, ARightKernelWithOtherArithmeticPasses) {
  for (const char* op : {"target_probs", "verify_greedy", "verify_sampling", "verify_chain"}) {
    const TrialResult result = first_failure(op, Flaw::none, "{}", cases(100));
    EXPECT_FALSE(result.verdict.failed()) << op << ": " << result.summary << ": " << result.verdict.detail;
  }
}

TEST(AcceptanceModels, ARightKernelWithGumbelNoisePasses) {
  for (const auto& [op, contract] :
       {std::pair{"verify_sampling", kOwnCoins}, {"verify_chain", kOwnCoins}, {"verify_chain", kOwnDrafts}}) {
    const TrialResult result = first_failure(op, Flaw::none, contract, cases(3));
    EXPECT_EQ(result.verdict.outcome, Outcome::pass) << result.summary << ": " << result.verdict.detail;
  }
}

TEST(AcceptanceModels, ADefaultRunCatchesEachFlaw) {
  struct Plant {
    const char* op;
    Flaw flaw;
    std::string contract = "{}";
    Fault fault = Fault::wrong;
  };
  const std::vector<Plant> plants{
      {"target_probs", Flaw::half_wave_total},
      {"target_probs", Flaw::unordered_sum, R"({"promises": {"repeatable": true}})", Fault::unrepeatable},
      {"target_probs", Flaw::last_among_equals},
      {"target_probs", Flaw::cuts_ties},
      {"target_probs", Flaw::short_nucleus},
      {"target_probs", Flaw::ignores_mask},
      {"target_probs", Flaw::ignores_bias},
      {"verify_greedy", Flaw::last_among_equals},
      {"verify_greedy", Flaw::ignores_mask},
      {"verify_greedy", Flaw::ignores_bias},
      {"verify_sampling", Flaw::half_wave_total},
      {"verify_sampling", Flaw::first_position},
      {"verify_sampling", Flaw::inclusive_test},
      {"verify_sampling", Flaw::one_coin},
      {"verify_sampling", Flaw::keeps_rejected},
      {"verify_sampling", Flaw::strict_threshold},
      {"verify_sampling", Flaw::one_coin, kOwnCoins},
      {"verify_sampling", Flaw::half_wave_total, kOwnCoins},
      {"verify_chain", Flaw::half_wave_total},
      {"verify_chain", Flaw::first_position},
      {"verify_chain", Flaw::inclusive_test},
      {"verify_chain", Flaw::one_coin},
      {"verify_chain", Flaw::keeps_rejected},
      {"verify_chain", Flaw::first_position, kOwnCoins},
      {"verify_chain", Flaw::one_coin, kOwnCoins},
      {"verify_chain", Flaw::shared_noise, kOwnDrafts}};
  for (const Plant& plant : plants) {
    const TrialResult result = first_failure(plant.op, plant.flaw, plant.contract, RunOptions().cases);
    EXPECT_EQ(result.verdict.fault, plant.fault) << plant.op << ", flaw " << static_cast<int>(plant.flaw);
  }
}

TEST(AcceptanceModels, AFailureShrinksAndIsExplained) {
  const TrialResult result = first_failure("verify_sampling", Flaw::inclusive_test, "{}", 200, Seconds(60));
  EXPECT_GT(result.shrink_steps, 0);
  EXPECT_NE(result.smallest_verdict.detail.find("of probability 0; the coin is 0,"), std::string::npos)
      << result.smallest_verdict.detail;
}

}  // namespace
}  // namespace attncheck::testing
