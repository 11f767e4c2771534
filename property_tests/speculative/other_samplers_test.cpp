// Right samplers that are not ours must pass, and their near misses must not.
#include <algorithm>
#include <cmath>
#include <random>

#include "property_tests/speculative/acceptance_cases.h"
#include "reference/speculative/sampling.h"

namespace attncheck::testing {
namespace {

Verdict verdict_on(const Case& c, const Tensors& outputs) {
  return CaseCheck(c, operation_named(c.op).contract(c.params.contains("seed") ? kOwnCoins : "{}"))
      .judge(outputs);
}

::testing::AssertionResult is(Outcome outcome, const Verdict& verdict, const std::string& text = "") {
  if (verdict.outcome == outcome && verdict.detail.find(text) != std::string::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << name_of(verdict.outcome) << ": " << verdict.detail;
}

Verdict verdict_on_row(const Case& c, const Numbers& probs) {
  return verdict_on(c, {{"probs", tensor(DType::f32, {1, 1, std::ssize(probs)}, probs)}});
}

Numbers summing_to(double total, Numbers weights) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight *= total / sum;
  return weights;
}

// The weights are 4, five times 1, and 1/2. `marks` has a 1 for each token that the kernel keeps.
Verdict verdict_on_choice(double top_k, double top_p, const std::string& marks) {
  Numbers weights{1, 1, 4, 1, 1, 1, 0.5};
  Numbers logits;
  for (size_t x = 0; x < weights.size(); ++x) {
    logits.push_back(std::log(weights[x]));
    if (marks[x] == '0') weights[x] = 0;
  }
  Case c = logits_case(logits);
  c.inputs["top_k"] = Tensor::full(DType::i32, {1}, top_k);
  c.inputs["top_p"] = Tensor::full(DType::f32, {1}, top_p);
  return verdict_on_row(c, summing_to(1, weights));
}

TEST(OtherSamplers, ACutKeepsAWholeTieOrJustEnoughOfIt) {
  for (const auto& [top_k, top_p] : {std::pair{3.0, 1.0}, {0, 0.6}}) {  // each needs two of the five
    for (const char* right : {"1111110", "1110000", "0010110", "1010010"})
      EXPECT_TRUE(is(Outcome::pass, verdict_on_choice(top_k, top_p, right))) << right;
    for (const char* wrong : {"0010000", "1111100", "1111111", "1010001", "1101000", "1101110"})
      EXPECT_TRUE(is(Outcome::fail, verdict_on_choice(top_k, top_p, wrong))) << wrong;
    EXPECT_TRUE(
        is(Outcome::fail, verdict_on_choice(top_k, top_p, "1010000"), "keeps 1 of that tie, where 2"));
    EXPECT_TRUE(
        is(Outcome::fail, verdict_on_choice(top_k, top_p, "1111000"), "keeps 3 of that tie, where 2"));
  }
}

// Top-k leaves a mass of 9 if it keeps the tie, and 8 if it splits it. Of those, 0.85 is 7.65 or 6.8.
TEST(OtherSamplers, TopPGoesByTheMassThatTopKLeft) {
  for (const char* right : {"1111110", "1111100", "1111000"})
    EXPECT_TRUE(is(Outcome::pass, verdict_on_choice(5, 0.85, right))) << right;
  EXPECT_TRUE(is(Outcome::fail, verdict_on_choice(5, 0.85, "1110000")));
  EXPECT_TRUE(is(Outcome::pass, verdict_on_choice(3, 0.85, "1111100")));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_choice(3, 0.85, "1111000")));
}

TEST(OtherSamplers, ALargeVocabularyIsHeldToItsShapeAndItsSum) {
  std::mt19937_64 random(seed());
  std::normal_distribution<float> normal(0, 2);
  Numbers logits(262144);
  for (double& logit : logits) logit = normal(random);
  const Case c = logits_case(logits);
  const auto softmax = [&](double scale, double total) {
    Numbers weights = logits;
    for (double& weight : weights) weight = std::exp(weight * scale);
    return summing_to(total, weights);
  };
  EXPECT_TRUE(is(Outcome::pass, verdict_on_row(c, softmax(1, 1.002))));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_row(c, softmax(1, 1.02))));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_row(c, softmax(1.0001, 1)), "the row's own sum"));
}

TEST(OtherSamplers, NoTemperatureMakesTheBoundVacuous) {
  for (const double temperature : {1e-40, 1e-9, 1e-6}) {
    const Case c = with(logits_case({20, 19, 20, -5}), "temperature", 0, temperature);
    EXPECT_TRUE(is(Outcome::pass, verdict_on_row(c, {0.5, 0, 0.5, 0})));
    for (const Numbers& wrong : {Numbers{0, 0, 0, 0}, {0, 1, 0, 0}, {0.4, 0.2, 0.4, 0}, {9, 0, 9, 0}})
      EXPECT_TRUE(is(Outcome::fail, verdict_on_row(c, wrong))) << temperature;
  }
}

TEST(OtherSamplers, ARequestIsUndecidedIfAnyChoiceWouldPass) {
  Case close = repeated(logits_case({0, 1}), 2);
  close = with(with(close, "logits", 2, 1e7), "logits", 3, 1e7 + 1);
  const Tensor probs = tensor(DType::f32, {2, 1, 2}, summing_to(2, {1, std::exp(1), 1, std::exp(1)}));
  EXPECT_TRUE(is(Outcome::weak, verdict_on(close, {{"probs", probs}}), "request 1, node 0"));
  EXPECT_TRUE(is(Outcome::pass, verdict_on_row(logits_case({1e7, 1e7}), {0.5, 0.5})));

  const Case faint = with(with(repeated(chain_case({}, {0.5, 0.5}, {}), 2), "target_probs", 2, 1e-40),
                          "target_probs", 3, 1e-40);
  const Operation& chain = operation_named(faint.op);
  EXPECT_TRUE(is(Outcome::weak, verdict_on(faint, chain.reference(faint)), "request 1, any possible"));
}

// Block verification (arXiv 2403.10444) of two drafts over two tokens. It gives up on all drafts in a share
// `idle` of the trials, which is lossless too.
Verdict verdict_on_blocks(bool drawn_drafts, double idle, bool skips_residual = false) {
  constexpr int64_t kTrials = 16384;
  const Numbers p{0.3, 0.7};
  const Numbers q{0.7, 0.3};
  const Case c = trials_of(chain_case({0, 1}, {0.3, 0.7, 0.3, 0.7, 0.3, 0.7}, {0.7, 0.3, 0.7, 0.3}), kTrials);
  const Tensor& drafts = c.inputs.at("draft_tokens");
  const Tensor tokens = Tensor::full(DType::i32, {kTrials, 3}, -1);
  const Tensor lengths = Tensor::zeros(DType::i32, {kTrials});
  std::mt19937_64 random(seed());
  const auto coin = [&] { return std::uniform_real_distribution<double>()(random); };
  for (int64_t b = 0; b < kTrials; ++b) {
    for (int64_t s = 0; drawn_drafts && s < 2; ++s) drafts.write(drafts.at(b, s), coin() < q[0] ? 0 : 1);
    int64_t length = 0;
    Numbers weights = p;
    double joint = 1;
    for (int64_t s = 0, last = coin() < idle ? -1 : 2; s <= last; ++s) {
      const Numbers rest{std::max(joint * p[0] - q[0], 0.0), std::max(joint * p[1] - q[1], 0.0)};
      const double mass = rest[0] + rest[1];
      if (coin() < (s == 2 ? joint : mass / (mass + 1 - joint))) {
        length = s;
        weights = s == 2 || skips_residual ? p : rest;
      }
      if (s < 2) joint = std::min(joint * p[drafts.integer(b, s)] / q[drafts.integer(b, s)], 1.0);
    }
    for (int64_t s = 0; s < length; ++s) tokens.write(tokens.at(b, s), drafts.real(b, s));
    tokens.write(tokens.at(b, length), static_cast<double>(reference::WeightedSampler(weights).draw(coin())));
    lengths.write(lengths.at(b), static_cast<double>(length));
  }
  return verdict_on(c, {{"tokens", tokens}, {"accept_length", lengths}});
}

// Our rule accepts each draft with a chance of 0.6, so 0.96 in all. Block verification accepts 1.08.
TEST(OtherSamplers, ALosslessChainMayBeLongerButNotShorter) {
  const Verdict block = verdict_on_blocks(true, 0);
  EXPECT_TRUE(is(Outcome::pass, block, "mean acceptance length 1."));
  EXPECT_TRUE(is(Outcome::pass, block, "against 0.960 for our rule"));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_blocks(true, 0.25), "accepts too few drafts"));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_blocks(true, 0, true), "is emitted in"));
}

TEST(OtherSamplers, FixedDraftsCannotDecideAnotherRule) {
  EXPECT_TRUE(is(Outcome::weak, verdict_on_blocks(false, 0), "drawn from draft_probs in each trial"));
}

// It draws the target's token first, and then accepts a child that holds it, but for a share `idle` of
// trials.
Verdict verdict_on_matching(const Case& one, double idle) {
  const Case c = trials_of(one, 8192);
  const auto args = VerifySamplingArgs::read(c.inputs, c.params);
  std::mt19937_64 random(seed());
  const auto coin = [&] { return std::uniform_real_distribution<double>()(random); };
  const auto decide = [&](int64_t node, const std::vector<int64_t>& children) {
    reference::Step step{
        node, reference::WeightedSampler(reference::row_of(args.target_probs, 0, node)).draw(coin())};
    for (const int64_t child : children)
      step.next = args.tree.candidates.integer(0, child) == step.token ? child : step.next;
    if (coin() < idle) step.next = -1;
    return step;
  };
  return verdict_on(c, reference::tree_outputs(
                           args.tree, [&](int64_t b) { return reference::walk(args.tree, b, decide); }));
}

TEST(OtherSamplers, ALosslessTreePassesThoughDuplicatesBiasOurRule) {
  EXPECT_TRUE(is(Outcome::pass, verdict_on_matching(fork_case(0, 1), 0), "against 0.750"));
  EXPECT_TRUE(is(Outcome::pass, verdict_on_matching(fork_case(0, 0), 0), "against 0.250"));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_matching(fork_case(0, 1), 0.3), "mean acceptance length 0.5"));
  EXPECT_TRUE(is(Outcome::fail, verdict_on_matching(fork_case(0, 0), 0.3)));
}

TEST(OtherSamplers, TheBiasOfOurRuleOnDuplicatesIsNoPass) {
  const Case c = trials_of(fork_case(0, 0), 8192);
  const auto args = VerifySamplingArgs::read(c.inputs, c.params);
  std::mt19937_64 random(seed());
  // The first draft is accepted as the target has it, and its duplicate gets a second chance.
  const auto decide = [&](int64_t node, const std::vector<int64_t>& children) {
    const double coin = std::uniform_real_distribution<double>()(random);
    if (children.empty())
      return reference::Step{
          node, reference::WeightedSampler(reference::row_of(args.target_probs, 0, node)).draw(coin)};
    if (coin >= 0.5) return reference::Step{node, coin < 5.0 / 6 ? 1 : 2};
    reference::Step step{node, 0};
    step.next = children[coin < 0.25 ? 0 : 1];
    return step;
  };
  const Tensors outputs =
      reference::tree_outputs(args.tree, [&](int64_t b) { return reference::walk(args.tree, b, decide); });
  EXPECT_TRUE(is(Outcome::weak, verdict_on(c, outputs), "siblings with one token"));
}

}  // namespace
}  // namespace attncheck::testing
