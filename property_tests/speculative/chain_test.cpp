// Validation, verdicts and the exact bias of verify_chain's opt-in forms, and of min-p.
#include <cmath>

#include "core/keyed_random.h"
#include "harness/ops/speculative/bias.h"
#include "property_tests/speculative/acceptance_cases.h"

namespace attncheck::testing {
namespace {

const std::string kChainForms = R"("supports": {"rule": "any", "draft_lens": "any", "cut_drafts": "any",
    "greedy": "any", "noise": "any", "bonus_tokens": "any", "impossible_drafts": "any"})";

std::string chain_contract(bool own_coins) {
  return "{" + kChainForms + (own_coins ? R"(, "conventions": {"coins": "own"}})" : "}");
}

CaseCheck check_of_form(const Case& c) {
  return {c,
          operation_named(c.op).contract(c.op == "target_probs" ? R"({"supports": {"min_p": "any"}})"
                                                                : chain_contract(c.params.contains("seed")))};
}

// For a batch of one.
Verdict verdict_on_tokens(const Case& c, Numbers tokens) {
  const auto length = static_cast<double>(tokens.size() - 1);
  const int64_t width = c.inputs.at("target_probs").shape[1];
  tokens.resize(width, -1);
  return check_of_form(c).judge({{"tokens", tensor(DType::i32, {1, width}, tokens)},
                                 {"accept_length", Tensor::full(DType::i32, {1}, length)}});
}

::testing::AssertionResult fails_with(const Verdict& verdict, const std::string& text) {
  if (verdict.failed() && verdict.detail.find(text) != std::string::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << name_of(verdict.outcome) << ": " << verdict.detail;
}

TEST(ChainForms, BadInputIsNamed) {
  const auto refused = [](const Case& c, const std::string& text) {
    return rejects([&] { check_of_form(c); }, text);
  };
  const Case c = block_case(0.5, 0.5);
  EXPECT_TRUE(refused(tuned(c, "rule", "fly"), "one of token, block"));
  EXPECT_TRUE(refused(with_entry(c, "draft_lens", 3), "draft_lens[0] is 3, but must be a number of drafts"));
  EXPECT_TRUE(refused(with_entry(c, "draft_lens", -1), "from 0 to 2"));
  EXPECT_TRUE(refused(with_entry(c, "bonus_tokens", 3), "bonus_tokens[0] is 3, but must be a token"));
  EXPECT_TRUE(refused(with_noise(c, {1, 0, 1}), "noise[0,1] is 0, but must be above 0"));
  EXPECT_TRUE(refused(with_noise(c, {1, kNaN, 1}), "noise[0,1] is NaN"));
  EXPECT_TRUE(refused(plus(c, "noise", Tensor::full(DType::f32, {1, 3}, 1)), "replaces 'final_coins'"));
  EXPECT_TRUE(refused(trials_of(with_noise(c, {1, 1, 1}), 2), "the case gives 'noise'"));
  EXPECT_TRUE(refused(with(trials_of(c, 2), "draft_tokens", 3, -1), "draft_tokens[1] has 1 draft"));
  EXPECT_TRUE(refused(with(trials_of(with_entry(c, "greedy", 0), 2), "greedy", 1, 1), "greedy[1] differs"));
  // A request that is cut short reads its row n, though it has a bonus token.
  const Case cut = with(with_entry(c, "bonus_tokens", 0), "draft_tokens", 1, -1);
  EXPECT_TRUE(refused(with(cut, "target_probs", 3, -1), "target_probs[0,1,0] is -1"));
  for (const double min_p : {-0.1, 1.5, kNaN})
    EXPECT_TRUE(refused(plus(logits_case({1}), "min_p", Tensor::full(DType::f32, {1}, min_p)),
                        "must be from 0 to 1"));
}

TEST(ChainForms, AContractGetsOnlyThoseThatItNames) {
  const Case c = chain_case({0}, {0.5, 0.5, 1, 0}, {});
  for (const Case& form :
       {tuned(c, "rule", "block"), with(c, "draft_tokens", 0, -1), with_entry(c, "draft_lens", 1),
        with_entry(c, "greedy", 0), with_entry(c, "bonus_tokens", 0), with_noise(c, {1, 1})})
    EXPECT_EQ(CaseCheck(form, operation_named(c.op).contract("{}")).verdict().outcome, Outcome::skip);
  EXPECT_FALSE(CaseCheck(tuned(c, "rule", "token"), operation_named(c.op).contract("{}"))
                   .info()
                   .params.contains("rule"));
}

TEST(ChainForms, ABlockMustPassAndEveryLongerOneMustFail) {
  EXPECT_EQ(verdict_on_tokens(block_case(0.1, 0.9), {0, 1}).outcome, Outcome::pass);
  EXPECT_TRUE(fails_with(verdict_on_tokens(block_case(0.1, 0.1), {0, 1}), "the prefix of 2 passes"));
  EXPECT_TRUE(fails_with(verdict_on_tokens(block_case(0.9, 0.1), {2}), "the prefix of 2 passes"));
  EXPECT_TRUE(fails_with(verdict_on_tokens(block_case(0.3, 0.9), {0, 1}), "the prefix of 1 fails"));
  for (const Numbers& tokens : {Numbers{0, 1}, {2}})
    EXPECT_FALSE(verdict_on_tokens(block_case(0.2, 0.9), tokens).failed());
  EXPECT_TRUE(verdict_on_tokens(block_case(0.2 + 1e-6, 0.9), {0, 1}).failed());
  EXPECT_TRUE(verdict_on_tokens(block_case(0.2 - 1e-6, 0.9), {2}).failed());
  // Without r, the residual would hold token 2.
  const Case unscaled = with(with(block_case(0.01, 0.9), "draft_probs", 3, 0.625), "draft_probs", 5, 0.375);
  EXPECT_TRUE(
      fails_with(verdict_on_tokens(with(unscaled, "final_coins", 0, 0.9), {0, 2}), "leaves no weight"));
  // A coin of 0 does not pass an h of 0.
  EXPECT_TRUE(verdict_on_tokens(with(block_case(0, 0), "target_probs", 0, 0), {0, 0, 2}).failed());
}

// With p = q and a ratio that rounds to just under 1, h is 0 in place of 1.
TEST(ChainForms, AnIllConditionedBoundaryMayGoEitherWay) {
  const Case c = tuned(chain_case({0, 0}, {0.3, 0.7, 0, 1, 1, 0}, {0.3, 0.7, 0, 1}), "rule", "block");
  EXPECT_EQ(verdict_on_tokens(c, {0, 1}).outcome, Outcome::pass);
  EXPECT_EQ(verdict_on_tokens(c, {1}).outcome, Outcome::pass);
  EXPECT_TRUE(verdict_on_tokens(c, {0, 0}).failed());
  EXPECT_TRUE(verdict_on_tokens(c, {0, 0, 0}).failed());
}

TEST(ChainForms, ARaceOverAResidualOfNearlyNothingIsUndecided) {
  const Case c = tuned(chain_case({0, 3}, {0.49999994, 0.5, 0, 0, 0.25, 0.25, 0.5, 0, 0.25, 0.25, 0.25, 0.25},
                                  {0.5, 0.5, 0, 0, 0.24999997, 0.24999997, 0.49999994, 0}),
                       "rule", "block");
  const Case raced = with_noise(with(with(c, "coins", 0, 0), "coins", 1, 0.5), {1, 9, 90, 1});
  EXPECT_EQ(verdict_on_tokens(raced, {0, 2}).outcome, Outcome::weak);
}

TEST(ChainForms, WrongTokensFail) {
  const Case c = chain_case({0}, {0.25, 0.375, 0.375, 0.5, 0, 0.5}, {});
  EXPECT_TRUE(fails_with(verdict_on_tokens(with_noise(c, {1, 3, 3}), {2}), "token 1 ties with it"));
  EXPECT_TRUE(fails_with(verdict_on_tokens(with_noise(c, {1, 3, 3.00001}), {2}), "the noise gives token 1"));
  EXPECT_FALSE(verdict_on_tokens(with_noise(c, {1, 3, 3.0000003}), {2}).failed());
  EXPECT_TRUE(fails_with(verdict_on_tokens(with_noise(c, {1e-9, 3, 3}), {0}), "leaves no weight"));
  EXPECT_EQ(verdict_on_tokens(with_noise(c, {3e38, 3e38, 2e38}), {1}).outcome, Outcome::weak);
  const Case greedy = with_entry(c, "greedy", 1);
  EXPECT_TRUE(fails_with(verdict_on_tokens(greedy, {2}), "the argmax is token 1"));
  EXPECT_TRUE(fails_with(verdict_on_tokens(with(greedy, "draft_tokens", 0, 1), {1}), "it rejects token 1"));
  const Case bonus = with_entry(with(c, "coins", 0, 0), "bonus_tokens", 1);
  EXPECT_TRUE(fails_with(verdict_on_tokens(bonus, {0, 2}), "the bonus token, 1"));
  EXPECT_TRUE(fails_with(verdict_on_tokens(with_entry(bonus, "draft_lens", 0), {0, 1}), "number of drafts"));
}

TEST(ChainForms, MinPIsJudgedAsACut) {
  const auto judge = [](double min_p, const Numbers& p) {
    return check_of_form(plus(logits_case({0, std::log(0.5), std::log(0.5)}), "min_p",
                              Tensor::full(DType::f32, {1}, min_p)))
        .judge({{"probs", tensor(DType::f32, {1, 1, 3}, p)}});
  };
  for (const Numbers& p : {Numbers{1, 0, 0}, {0.5, 0.25, 0.25}})
    EXPECT_EQ(judge(0.5, p).outcome, Outcome::pass);
  EXPECT_TRUE(judge(0.5, {2.0 / 3, 1.0 / 3, 0}).failed());  // it splits a tie
  EXPECT_TRUE(fails_with(judge(0.49999, {1, 0, 0}), "with min_p"));
  EXPECT_TRUE(fails_with(judge(0.50001, {0.5, 0.25, 0.25}), "it keeps token 1"));
  EXPECT_TRUE(judge(0.6, {0.5, 0, 0}).failed());  // it does not renormalize
}

// Each row of p is (1/4, 3/4), and each of q is (3/4, 1/4).
Case opposed_chain(int64_t steps) {
  Numbers p;
  Numbers q;
  for (int64_t s = 0; s <= steps; ++s) p.insert(p.end(), {0.25, 0.75});
  for (int64_t s = 0; s < steps; ++s) q.insert(q.end(), {0.75, 0.25});
  return tuned(chain_case(Numbers(steps), p, q), "rule", "block");
}

TEST(ChainForms, OwnCoinsAreHeldToTheBlockRulesLength) {
  const Case c = trials_of(opposed_chain(4), 8192);
  const Tensor& drafts = c.inputs.at("draft_tokens");
  for (int64_t i = 0; i < drafts.numel(); ++i)
    drafts.write(drafts.at(0, i), KeyedRandom(seed())[i].chance(0.25) ? 1 : 0);
  const Operation& chain = operation_named(c.op);
  EXPECT_EQ(check_of_form(c).judge(chain.reference(c)).outcome, Outcome::pass);
  EXPECT_TRUE(
      fails_with(check_of_form(c).judge(chain.reference(tuned(c, "rule", "token"))), "too few drafts"));
  const Case fixed = trials_of(block_case(0, 0), 8192);
  EXPECT_EQ(check_of_form(fixed).judge(chain.reference(fixed)).outcome, Outcome::pass);
  EXPECT_EQ(check_of_form(fixed).judge(chain.reference(tuned(fixed, "rule", "token"))).outcome,
            Outcome::weak);
}

// The mean length is the sum of the means of r.
double mean_ratios(const Case& c, int64_t position = 0, double ratio = 1) {
  const Tensor& q = c.inputs.at("draft_probs");
  double sum = 0;
  for (int64_t x = 0; position < q.shape[1] && x < q.shape[2]; ++x) {
    const double next =
        std::min(ratio * c.inputs.at("target_probs").real(0, position, x) / q.real(0, position, x), 1.0);
    sum += q.real(0, position, x) * (next + mean_ratios(c, position + 1, next));
  }
  return sum;
}

TEST(ChainForms, TheBlockRuleHasNoBiasAndItsExactLength) {
  const SamplingBias two = sampling_bias(opposed_chain(2)).at(0);
  EXPECT_LT(two.bias, 1e-15);
  EXPECT_NEAR(two.accept_length, 0.5 + 0.375, 1e-15);
  EXPECT_NEAR(sampling_bias(tuned(opposed_chain(2), "rule", "token")).at(0).accept_length, 0.5 + 0.25, 1e-15);
  // A row that sums to 2 is accepted too often: the tokens come as (1/2, 1/2).
  const Case heavy = with(with(opposed_chain(1), "target_probs", 0, 0.5), "target_probs", 1, 1.5);
  EXPECT_NEAR(sampling_bias(heavy).at(0).first_token, 0.25, 1e-15);

  // Here there are too many ratios, so they are rounded to a grid.
  constexpr int64_t kVocab = 32;
  Numbers rows(7 * kVocab, 0x1p-10);
  for (int64_t row = 0; row < 7; ++row) {
    for (int64_t i = 0; i < 1024 - kVocab; ++i) {
      const KeyedRandom random = KeyedRandom(seed())[row][i];
      rows[row * kVocab + random.below(1 + random[0].below(kVocab)) * (2 * row + 1) % kVocab] += 0x1p-10;
    }
  }
  const auto middle = rows.begin() + 4 * kVocab;
  const Case wide =
      tuned(chain_case({0, 0, 0}, {rows.begin(), middle}, {middle, rows.end()}), "rule", "block");
  const SamplingBias rounded = sampling_bias(wide).at(0);
  EXPECT_LT(rounded.bias, 1e-12);
  EXPECT_LE(rounded.accept_length, mean_ratios(wide) + 1e-12);
  EXPECT_NEAR(rounded.accept_length, mean_ratios(wide), 1e-5);
}

TEST(ChainForms, TheCommandComparesTheRules) {
  const ScratchFolder folder;
  save_case(with_noise(opposed_chain(2), {1, 1}), folder / "chain");
  EXPECT_TRUE(attncheck({"bias", folder / "chain"}).said(" 0.875 "));
  EXPECT_TRUE(attncheck({"bias", folder / "chain", "--rule", "token"}).said(" 0.75 "));
  EXPECT_TRUE(attncheck({"bias", folder / "chain", "--rule", "fly"}).said("one of token, block"));
}

TEST(ChainForms, TheReferencePassesOnGeneratedCases) {
  for (const bool own_coins : {false, true}) {
    const CaseSource source =
        source_of("verify_chain", {"large_vocab=false", "rule=block"}, chain_contract(own_coins));
    for_cases(source, own_coins ? 4 : 44, [&](const Case& c) {
      const Verdict verdict = CaseCheck(c, source.contract).judge(source.operation->reference(c));
      ASSERT_FALSE(verdict.failed()) << verdict.detail;
      EXPECT_EQ(verdict.outcome, Outcome::pass) << verdict.detail;
    });
  }
}

}  // namespace
}  // namespace attncheck::testing
