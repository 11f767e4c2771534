// Validation, the edges of each verdict, and the exact bias.
#include <algorithm>
#include <cmath>

#include "core/speculative/target_probs.h"
#include "harness/ops/speculative/bias.h"
#include "property_tests/speculative/acceptance_cases.h"

namespace attncheck::testing {
namespace {

CaseCheck examine(const Case& c) {
  return {c, operation_named(c.op).contract(c.params.contains("seed") ? kOwnCoins : "{}")};
}

::testing::AssertionResult refused(const Case& c, const std::string& text) {
  return rejects([&] { examine(c); }, text);
}

TEST(AcceptanceValidation, BadLinksAreNamed) {
  const Case c = fork_case(0, 1);
  EXPECT_TRUE(refused(with(c, "next_sibling", 2, 1), "next_sibling[0,2] is 1, which closes a cycle"));
  EXPECT_TRUE(refused(with(c, "next_token", 1, 1), "next_token[0,1] is 1, which closes a cycle"));
  EXPECT_TRUE(refused(with(c, "next_token", 2, 0), "next_token[0,2] is 0, which closes a cycle"));
  EXPECT_TRUE(refused(with(with(c, "next_token", 0, -1), "next_token", 2, 1), "closes a cycle"));
  EXPECT_TRUE(refused(with(c, "next_token", 1, 3), "next_token[0,1] is 3, which leaves the tree"));
  EXPECT_TRUE(refused(with(c, "next_sibling", 2, -2), "leaves the tree"));
  EXPECT_TRUE(refused(with(c, "next_token", 1, 2), "another link leads to that node"));
  EXPECT_TRUE(refused(with(c, "next_sibling", 0, 2), "the root has no sibling"));
  EXPECT_TRUE(refused(with(c, "retrieve_index", 2, 1), "retrieve_index[0,2] is 1 again"));
  EXPECT_TRUE(refused(with(c, "retrieve_index", 2, 3), "a permutation of 0 to 2"));
  EXPECT_TRUE(refused(tuned(c, "steps", int64_t{1} << 60), "parameter 'steps'"));
}

TEST(AcceptanceValidation, BadTokensProbabilitiesAndCoinsAreNamed) {
  const Case chain = chain_case({1}, {0.5, 0.5, 1, 0}, {0, 1});
  EXPECT_TRUE(
      refused(with(fork_case(0, 1), "candidates", 2, 3), "candidates[0,2] is 3, but the vocabulary has 3"));
  EXPECT_TRUE(refused(with(chain, "draft_tokens", 0, -2), "draft_tokens[0,0] is -2"));
  EXPECT_TRUE(refused(with(chain, "draft_probs", 1, 0), "draft_probs[0,0] is all 0"));
  for (const Case& c : {fork_case(0, 1), chain}) {
    EXPECT_TRUE(refused(with(c, "target_probs", 1, kNaN), "target_probs[0,0,1] is NaN"));
    EXPECT_TRUE(refused(with(c, "target_probs", 1, -0.5), "cannot be negative"));
    for (const double coin : {1.0, -0.5, kNaN}) {
      EXPECT_TRUE(refused(with(c, "coins", 0, coin), "a coin must be in [0,1)"));
      EXPECT_TRUE(refused(with(c, "final_coins", 0, coin), "final_coins[0] is"));
    }
    EXPECT_TRUE(refused(tuned(c, "seed", int64_t{1}), "gives them as inputs"));
    const Case trials = trials_of(c, 2);
    EXPECT_TRUE(refused(with(trials, "target_probs", trials.inputs.at("target_probs").numel() - 1, 0.125),
                        "the batch must repeat one request"));
    const Operation& operation = operation_named(c.op);
    EXPECT_EQ(CaseCheck(trials, operation.contract("{}")).verdict().outcome, Outcome::skip);
    EXPECT_EQ(CaseCheck(c, operation.contract(kOwnCoins)).verdict().outcome, Outcome::skip);
  }
}

TEST(AcceptanceValidation, BadLogitsAndSettingsAreNamed) {
  const Case c = logits_case({1, -kInfinity});
  EXPECT_TRUE(refused(plus(c, "vocab_mask", Tensor::full(DType::i32, {1, 1, 1}, -2)), "allows no token"));
  EXPECT_TRUE(refused(with(c, "logits", 0, kNaN), "logits[0,0,0] is NaN"));
  EXPECT_TRUE(refused(plus(c, "bias", Tensor::full(DType::f32, {1, 2}, kInfinity)), "bias[0,0] is infinite"));
  EXPECT_TRUE(refused(plus(c, "top_p", Tensor::zeros(DType::f32, {1})), "top_p[0] is 0"));
  EXPECT_TRUE(refused(with(c, "temperature", 0, -1), "temperature[0] is -1"));
}

// The verdict on a path from the root of a fork: to a child, or to none if `child` is 0.
Verdict judge_fork(const Case& c, double child, const Numbers& predict) {
  return examine(c).judge({{"predict", tensor(DType::i32, {3}, predict)},
                           {"accept_index", tensor(DType::i32, {1, 2}, {0, child > 0 ? child : -1})},
                           {"accept_length", Tensor::full(DType::i32, {1}, child > 0 ? 1 : 0)}});
}

TEST(AcceptanceVerdict, AtABoundaryEitherBranchIsFollowedAndThenJudged) {
  const Case edge = with(fork_case(0, 1), "coins", 0, 0.25);
  EXPECT_FALSE(judge_fork(edge, 1, {0, 0, 7}).failed());
  EXPECT_FALSE(judge_fork(edge, 2, {1, 7, 2}).failed());
  EXPECT_TRUE(judge_fork(edge, 1, {0, 2, -1}).failed());  // the other branch's final token
  EXPECT_TRUE(judge_fork(edge, 0, {2, -1, -1}).failed());
  EXPECT_TRUE(judge_fork(with(edge, "coins", 0, 0.25 + 1e-6), 1, {0, 0, -1}).failed());
  EXPECT_TRUE(judge_fork(with(edge, "coins", 0, 0.25 - 1e-6), 2, {1, -1, 2}).failed());
}

TEST(AcceptanceVerdict, AnImpossibleTokenNeedsAThresholdOfZero) {
  const Case c = with(with(fork_case(0, 1), "coins", 0, 0), "target_probs", 0, 0);
  EXPECT_TRUE(judge_fork(c, 1, {0, 0, -1}).failed());
  EXPECT_TRUE(judge_fork(tuned(c, "threshold_single", 1e-60), 1, {0, 0, -1}).failed());
  EXPECT_FALSE(judge_fork(tuned(c, "threshold_single", 0.0), 1, {0, 0, -1}).failed());
}

TEST(AcceptanceVerdict, NoChangeToOneSpecifiedOutputPasses) {
  for (const Case& c :
       {fork_case(0, 1), chain_case({1, 0}, {0.5, 0.5, 0.1, 0.9, 1, 0}, {0.5, 0.5, 0.6, 0.4})}) {
    const Tensors right = operation_named(c.op).reference(c);
    EXPECT_EQ(examine(c).judge(right).outcome, Outcome::pass);
    for (const auto& [name, output] : right) {
      const Tensor flat = output.reshaped({output.numel()});
      for (int64_t i = 0; i < flat.numel(); ++i) {
        const double kept = flat.real(i);
        for (const double other : {kept - 1, kept + 1, 2e9, -2e9}) {
          flat.write(flat.at(i), other);
          EXPECT_EQ(examine(c).judge(right).failed(), name != "predict" || kept >= 0) << name << i << other;
        }
        flat.write(flat.at(i), kept);
      }
    }
  }
}

TEST(AcceptanceVerdict, ProbabilitiesAreHeldToAFewPartsInAMillion) {
  const Case c = plus(logits_case({0, 0, std::log(2.0), -1}), "top_k", Tensor::full(DType::i32, {1}, 2));
  const auto judge = [&](const Numbers& p) {
    return examine(c).judge({{"probs", tensor(DType::f32, {1, 1, 4}, p)}});
  };
  EXPECT_EQ(judge({0.25, 0.25, 0.5, 0}).outcome, Outcome::pass);
  EXPECT_TRUE(judge({0.25, 0.25, 0.5 + 5e-6, 0}).failed());
  EXPECT_NE(judge({0.25, 0.25, 0.5, 1e-30}).detail.find("it keeps token 3"), std::string::npos);
  EXPECT_NE(judge({0, 0, 1, 0}).detail.find("it drops token 0"), std::string::npos);
}

// Here the errors of a weight and of the sum do not cancel, as they do in a division.
TEST(AcceptanceVerdict, ASoftmaxThroughItsLogSumExpPasses) {
  const Names plain{"top_k=false", "top_p=false", "greedy=false", "large_vocab=false"};
  for_cases(source_of("target_probs", plain), 40, [](const Case& c) {
    const auto args = TargetProbsArgs::read(c.inputs, c.params);
    const Tensor probs = Tensor::zeros(DType::f32, args.logits.shape);
    for (int64_t b = 0; b < args.batch(); ++b) {
      for (int64_t node = 0; node < args.nodes(); ++node) {
        Numbers row = args.scores(b, node);
        for (double& z : row) z = static_cast<float>(z) / static_cast<float>(args.temperature.real(b));
        const auto most = static_cast<float>(*std::max_element(row.begin(), row.end()));
        float sum = 0;
        for (const double z : row) sum += std::exp(static_cast<float>(z) - most);
        const float lse = most + std::log(sum);
        for (double& z : row) z = std::exp(static_cast<float>(z) - lse);
        probs.write_row(probs.at(b, node), row.data());
      }
    }
    const Verdict verdict = examine(c).judge({{"probs", probs}});
    EXPECT_FALSE(verdict.failed()) << verdict.detail;
  });
}

// A kernel that emits first tokens in exactly these proportions. It accepts the fixed draft, token 0.
Verdict judge_frequencies(const Numbers& emitted, int64_t trials) {
  const Tensor tokens = Tensor::full(DType::i32, {trials, 2}, -1);
  const Tensor lengths = Tensor::zeros(DType::i32, {trials});
  for (int64_t b = 0; b < trials; ++b) {
    const double place = (static_cast<double>(b) + 0.5) / static_cast<double>(trials);
    tokens.write(tokens.at(b, 0), place < emitted[0] ? 0 : place < emitted[0] + emitted[1] ? 1 : 2);
    if (place >= emitted[0]) continue;
    tokens.write(tokens.at(b, 1), 0);
    lengths.write(lengths.at(b), 1);
  }
  return examine(trials_of(chain_case({0}, {0.1, 0.6, 0.3, 1, 0, 0}, {}), trials))
      .judge({{"tokens", tokens}, {"accept_length", lengths}});
}

TEST(AcceptanceVerdict, ADistributionIsHeldToTheBiasThatItStates) {
  const int64_t trials =
      source_of("verify_chain", {}, kOwnCoins).generate(0).inputs.at("target_probs").shape[0];
  const Verdict right = judge_frequencies({0.1, 0.6, 0.3}, trials);
  EXPECT_EQ(right.outcome, Outcome::pass) << right.detail;
  EXPECT_LT(right.typical_bound, 0.03);
  EXPECT_NE(right.detail.find("false alarms 1e-12"), std::string::npos) << right.detail;
  EXPECT_TRUE(
      judge_frequencies({0.1, 0.6 - right.typical_bound, 0.3 + right.typical_bound}, trials).failed());
  const Verdict biased = judge_frequencies({0.102, 0.630, 0.268}, trials);
  EXPECT_TRUE(biased.failed());
  EXPECT_NE(biased.detail.find("or 0.2680; expected 0.3000"), std::string::npos) << biased.detail;
  EXPECT_EQ(judge_frequencies({0.1, 0.6, 0.3}, 100).outcome, Outcome::weak);
}

// Moves each row to the nearest multiples of 2^-20 that sum to 1, which fp32 holds exactly.
void make_exact(const Tensor& probs) {
  const Tensor rows = probs.reshaped({probs.shape[0] * probs.shape[1], probs.shape[2]});
  Numbers p(rows.shape[1]);
  for (int64_t row = 0; row < rows.shape[0]; ++row) {
    rows.read_row(rows.at(row), p.data());
    for (double& value : p) value = std::floor(value * 0x1p20) * 0x1p-20;
    *std::max_element(p.begin(), p.end()) += 1 - std::accumulate(p.begin(), p.end(), 0.0);
    rows.write_row(rows.at(row), p.data());
  }
}

TEST(AcceptanceBias, RandomTreesAndChainsAreLossless) {
  const auto lossless = [](const Case& c) {
    make_exact(c.inputs.at("target_probs"));
    if (c.inputs.contains("draft_probs")) make_exact(c.inputs.at("draft_probs"));
    for (const SamplingBias& request : sampling_bias(c)) EXPECT_LT(request.bias, 1e-12);
  };
  for_cases(source_of("verify_sampling", {"large_vocab=false", "padding=false", "duplicate_siblings=false",
                                          "threshold_single=false", "threshold_acc=false"}),
            40, lossless);
  for_cases(source_of("verify_chain", {"large_vocab=false"}), 40, lossless);
  const std::string forms = R"({"supports": {"rule": "block", "draft_lens": "any", "cut_drafts": "any",
                                             "greedy": "any", "bonus_tokens": "any", "noise": "any"}})";
  for_cases(source_of("verify_chain", {"large_vocab=false", "poison=stale"}, forms), 20, lossless);
}

TEST(AcceptanceBias, ThresholdsAndDuplicatesHaveTheBiasWorkedOutByHand) {
  const auto expect = [](const Case& c, double bias, double accept_length) {
    const SamplingBias found = sampling_bias(c).at(0);
    EXPECT_NEAR(found.bias, bias, 1e-12);
    EXPECT_NEAR(found.first_token, bias, 1e-12);
    EXPECT_NEAR(found.accept_length, accept_length, 1e-12);
  };
  expect(fork_case(0, 1), 0, 0.75);
  expect(fork_case(0, 0), 0.25, 0.5);                                  // (1/2, 1/3, 1/6)
  expect(tuned(fork_case(0, 2), "threshold_acc", 0.8), 0.125, 0.625);  // (5/16, 3/8, 5/16)
  expect(tuned(fork_case(1, 0), "threshold_single", 0.5), 0.5, 1);     // (0, 1, 0)
  expect(chain_case({0}, {0.25, 0.75, 1, 0}, {0.5, 0.5}), 0, 0.75);
  const SamplingBias deep =
      sampling_bias(tuned(tree_case({0, 0, 1}, {1, 2, -1}, {-1, -1, -1}, {0.25, 0.75, 0.5, 0.5, 1, 0}, 2),
                          "threshold_single", 0.5))[0];
  EXPECT_EQ(deep.first_token, 0);
  EXPECT_EQ(deep.bias, 0.25 * 0.5);
  EXPECT_EQ(deep.furthest.node, 1);
}

TEST(AcceptanceBias, TheCommandPrintsItForACaseWithoutCoins) {
  const ScratchFolder folder;
  Case c = fork_case(0, 2);
  c.inputs.erase("coins");
  c.inputs.erase("final_coins");
  save_case(c, folder / "tree");
  const Ran ran = attncheck({"bias", folder / "tree", "--threshold-acc", "0.8"});
  EXPECT_EQ(ran.status, 0);
  EXPECT_TRUE(ran.said("0.125 ") && ran.said("node 0, token 1: 0.375 for 0.5")) << ran.output;
  save_case(logits_case({1}), folder / "logits");
  EXPECT_EQ(attncheck({"bias", folder / "logits"}).status, 2);
}

TEST(AcceptanceVerdict, ARunWithOwnCoinsStatesItsPower) {
  const ScratchFolder folder;
  write_text_file(folder / "own.json", kOwnCoins);
  const Ran ran = attncheck({"run", "--backend", "emu-cuda", "--op", "verify_chain", "--cases", "1",
                             "--contract", folder / "own.json"});
  EXPECT_EQ(ran.status, 0);
  EXPECT_TRUE(ran.said("65536 trials see a bias of 0.02")) << ran.output;
}

}  // namespace
}  // namespace attncheck::testing
