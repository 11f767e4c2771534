// Laws of acceptance. They hold for the reference and for every backend.
#include <cmath>
#include <map>

#include "property_tests/speculative/acceptance_cases.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

using Tokens = std::vector<int64_t>;

// With probabilities in quarters, every boundary of every coin is one of these.
const Numbers kBoundaries{0, 1.0 / 4, 1.0 / 3, 1.0 / 2, 2.0 / 3, 3.0 / 4, 1};
constexpr int64_t kIntervals = 6;

// Takes the next digit off `grid`, sets a coin inside that interval, and returns its length.
double toss(int64_t& grid, const Tensor& coins, std::byte* coin) {
  const int64_t interval = std::exchange(grid, grid / kIntervals) % kIntervals;
  coins.write(coin, (kBoundaries[interval] + kBoundaries[interval + 1]) / 2);
  return kBoundaries[interval + 1] - kBoundaries[interval];
}

// The largest gap between the chance that a token follows a prefix and the target's, over all prefixes.
double largest_gap(const std::map<Tokens, double>& sequences,
                   const std::function<double(const Tokens& prefix, int64_t token)>& target, int64_t vocab) {
  std::map<Tokens, Numbers> following;
  for (const auto& [tokens, chance] : sequences) {
    for (auto next = tokens.begin(); next != tokens.end(); ++next)
      following.try_emplace(Tokens(tokens.begin(), next), vocab).first->second[*next] += chance;
  }
  EXPECT_GT(following.size(), 2);
  double gap = 0;
  for (const auto& [prefix, chances] : following) {
    const double total = std::accumulate(chances.begin(), chances.end(), 0.0);
    for (int64_t x = 0; x < vocab; ++x) gap = std::max(gap, std::abs(chances[x] / total - target(prefix, x)));
  }
  return gap;
}

// Four tokens, `spacing` apart in the vocabulary, so that a wide one needs a whole block.
Numbers spaced(const Numbers& quarters, int64_t spacing) {
  Numbers rows(quarters.size() * spacing);
  for (size_t i = 0; i < quarters.size(); ++i) rows[i * spacing] = quarters[i] / 4;
  return rows;
}

// The root has children 3 and 1, in that order; node 1 has 2 and 4. One batch covers every interval.
double gap_of_tree(const Params& thresholds, int64_t spacing) {
  const auto z = static_cast<double>(spacing);
  const Numbers rows = spaced({1, 2, 0, 1, 1, 1, 1, 1, 0, 3, 1, 0, 2, 0, 1, 1, 0, 0, 0, 4}, spacing);
  Case c = repeated(tree_case({0, z, 3 * z, 0, 2 * z}, {3, 2, -1, -1, -1}, {-1, -1, 4, 1, -1}, rows, 2),
                    kIntervals * kIntervals * kIntervals);
  c.params.insert(thresholds.begin(), thresholds.end());
  const Tensor& coins = c.inputs["coins"];
  const Tensor& last = c.inputs["final_coins"];
  Numbers chances;
  for (int64_t b = 0; b < last.numel(); ++b) {
    int64_t grid = b;
    chances.push_back(toss(grid, coins, coins.at(b, 0)) * toss(grid, coins, coins.at(b, 1)) *
                      toss(grid, last, last.at(b)));
  }
  const Tensors out = KernelUnderTest(c.op).outputs(c);
  std::map<Tokens, double> sequences;
  for (int64_t b = 0; b < last.numel(); ++b) {
    Tokens tokens;
    for (int64_t i = 0; i <= out.at("accept_length").integer(b); ++i)
      tokens.push_back(out.at("predict").integer(out.at("accept_index").integer(b, i)) / spacing);
    sequences[tokens] += chances[b];
  }
  const std::map<Tokens, int64_t> nodes{{{}, 0}, {{1}, 1}, {{1, 3}, 2}, {{0}, 3}, {{1, 2}, 4}};
  return largest_gap(
      sequences, [&](const Tokens& prefix, int64_t x) { return rows[(4 * nodes.at(prefix) + x) * spacing]; },
      4);
}

TEST(LawsOfAcceptance, ATreeEmitsTheTargetExactly) {
  for (const int64_t spacing : {1, 300}) EXPECT_LT(gap_of_tree({}, spacing), 1e-12) << spacing;
}

TEST(LawsOfAcceptance, RelaxedThresholdsBiasATreeByAKnownAmount) {
  EXPECT_NEAR(gap_of_tree({{"threshold_acc", 0.5}}, 1), 0.25, 1e-12);
  EXPECT_NEAR(gap_of_tree({{"threshold_single", 0.5}}, 1), 0.25, 1e-12);
}

TEST(LawsOfAcceptance, AChainEmitsTheTargetExactly) {
  const Numbers p = spaced({1, 2, 0, 1, 2, 1, 1, 0, 1, 1, 1, 1}, 1);
  const Numbers q = spaced({3, 0, 1, 0, 1, 3, 0, 0}, 1);
  const std::vector<Tokens> drafts{{0, 0}, {0, 1}, {2, 0}, {2, 1}};
  Case c = repeated(chain_case({0, 0}, p, q), 4 * kIntervals * kIntervals * kIntervals);
  const Tensor& coins = c.inputs["coins"];
  const Tensor& last = c.inputs["final_coins"];
  const Tensor& drafted = c.inputs["draft_tokens"];
  Numbers chances;
  for (int64_t b = 0; b < last.numel(); ++b) {
    int64_t grid = b / 4;
    chances.push_back(toss(grid, last, last.at(b)));
    for (int64_t s = 0; s < 2; ++s) {
      drafted.write(drafted.at(b, s), static_cast<double>(drafts[b % 4][s]));
      chances[b] *= q[4 * s + drafts[b % 4][s]] * toss(grid, coins, coins.at(b, s));
    }
  }
  const Tensors out = KernelUnderTest(c.op).outputs(c);
  std::map<Tokens, double> sequences;
  for (int64_t b = 0; b < last.numel(); ++b) {
    Tokens tokens(out.at("accept_length").integer(b) + 1);
    for (size_t s = 0; s < tokens.size(); ++s) tokens[s] = out.at("tokens").integer(b, s);
    sequences[tokens] += chances[b];
  }
  EXPECT_LT(largest_gap(
                sequences, [&](const Tokens& prefix, int64_t x) { return p[4 * prefix.size() + x]; }, 4),
            1e-12);
}

TEST(LawsOfAcceptance, ADrawFallsBackOnTheTargetWhenNoWeightIsLeft) {
  const Case chain = chain_case({0}, {0, 0.25, 0.75, 1, 0, 0}, {0, 0.25, 0.75});
  EXPECT_EQ(KernelUnderTest(chain.op).outputs(chain).at("tokens").integer(0, 0), 2);
  const Case tree = tree_case({0, 1}, {1, -1}, {-1, -1}, {0, 0.25, 1, 0}, 1);
  EXPECT_EQ(KernelUnderTest(tree.op).outputs(tree).at("predict").integer(0), 1);
}

TEST(LawsOfAcceptance, SamplingAtATemperatureOfZeroIsGreedy) {
  KernelUnderTest greedy("verify_greedy");
  KernelUnderTest target("target_probs");
  KernelUnderTest sampling("verify_sampling");
  for_cases(greedy.source({"padding=false", "large_vocab=false"}), 20, [&](const Case& c) {
    const Shape shape = c.inputs.at("candidates").shape;
    Case logits{"target_probs", {}, {{"temperature", Tensor::zeros(DType::f32, {shape[0]})}}};
    Case sampled{"verify_sampling", c.params};
    for (const auto& [name, input] : c.inputs)
      (contains({"logits", "bias", "vocab_mask"}, name) ? logits : sampled).inputs[name] = input;
    const Tensor probs = target.outputs(logits).at("probs").reshaped({c.inputs.at("logits").numel()});
    Numbers values(probs.numel());
    probs.read_row(probs.data, values.data());
    sampled.inputs["target_probs"] = tensor(DType::f32, c.inputs.at("logits").shape, values);
    sampled.inputs["coins"] = Tensor::zeros(DType::f32, shape);
    sampled.inputs["final_coins"] = Tensor::full(DType::f32, {shape[0]}, 1 - 0x1p-24);
    EXPECT_TRUE(greedy.same(greedy.outputs(c), sampling.outputs(sampled)));
  });
}

TEST(LawsOfAcceptance, TiesSurviveBothCuts) {
  KernelUnderTest subject("target_probs");
  const auto kept = [&](const char* cut, DType dtype, double value) {
    Case c = logits_case({0.0, 1, -0.0, -5, 0.0, -kInfinity});
    c.inputs[cut] = Tensor::full(dtype, {1}, value);
    const Tensor probs = subject.outputs(c).at("probs");
    std::string marks;
    for (int64_t x = 0; x < 6; ++x) marks += probs.real(0, 0, x) > 0 ? '1' : '0';
    return marks;
  };
  EXPECT_EQ(kept("top_k", DType::i32, 1), "010000");
  EXPECT_EQ(kept("top_k", DType::i32, 2), "111010");
  EXPECT_EQ(kept("top_k", DType::i64, 0x1p40 + 1), "111110");
  EXPECT_EQ(kept("top_p", DType::f32, 1e-30), "010000");
  EXPECT_EQ(kept("top_p", DType::f32, 0.5), "111010");
}

// An evenly spaced sample of the row sees only the possible tokens, or none of them.
TEST(LawsOfAcceptance, BothCutsFindTokensAtAFixedPeriod) {
  constexpr int64_t kVocab = 32768;
  KernelUnderTest subject("target_probs");
  for (const auto& [phase, others] : {std::pair{0, -kInfinity}, {0, -50.0}, {16, -kInfinity}, {16, -50.0}}) {
    Numbers logits(kVocab, others);
    for (int64_t x = phase; x < kVocab; x += 32) logits[x] = static_cast<double>(x) / kVocab;
    const auto kept = [&](const char* cut, DType dtype, double value) {
      Case c = logits_case(logits);
      c.inputs[cut] = Tensor::full(dtype, {1}, value);
      const Tensor probs = subject.outputs(c).at("probs");
      int64_t count = 0;
      for (int64_t x = 0; x < kVocab; ++x) count += probs.real(0, 0, x) > 0 ? 1 : 0;
      return count;
    };
    EXPECT_EQ(kept("top_k", DType::i32, 100), 100) << phase << ", " << others;
    // The highest n of the 1,024 hold (1 - e^(-n/1024)) / (1 - 1/e) of the mass.
    EXPECT_EQ(kept("top_p", DType::f32, 0.9), 862) << phase << ", " << others;
  }
}

TEST(LawsOfAcceptance, ExtremeLogitsAndTemperaturesAreTaken) {
  KernelUnderTest subject("target_probs");
  for (const double temperature : {1e-40, 1e-5, 1.0, 3e38}) {
    const Case c = with(logits_case({-3e38, 3e38, 2, -kInfinity}), "temperature", 0, temperature);
    EXPECT_NEAR(subject.outputs(c).at("probs").real(0, 0, 1), temperature < 2 ? 1 : 0.665241, 1e-5);
  }
}

TEST(LawsOfAcceptance, OwnCoinsPassByDistribution) {
  std::optional<Backend> backend;
  if (subject() != "reference") backend.emplace(subject());
  const std::string drafting = R"({"conventions": {"coins": "own"}, "supports": {"own_drafts": "any"}})";
  const std::string blocks =
      R"({"conventions": {"coins": "own"}, "supports": {"own_drafts": "any", "rule": "block",
      "draft_lens": "any", "cut_drafts": "any", "greedy": "any", "bonus_tokens": "any"}})";
  for (const auto& [op, contract] :
       {std::pair{"verify_sampling", kOwnCoins}, {"verify_chain", drafting}, {"verify_chain", blocks}}) {
    const CaseSource source = source_of(op, {}, contract);
    for_cases(source, 6, [&](const Case& c) {
      CaseCheck check(c, source.contract);
      const Verdict verdict =
          backend ? check.run(backend->kernel_fn()) : check.judge(source.operation->reference(c));
      // Two assertions, so that a failure does not shrink to a case that is only too small to tell.
      ASSERT_FALSE(verdict.failed()) << verdict.detail;
      EXPECT_EQ(verdict.outcome, Outcome::pass) << verdict.detail;
    });
  }
}

}  // namespace
}  // namespace attncheck::testing
