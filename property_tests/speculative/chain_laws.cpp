// Laws of verify_chain's ragged batches, greedy requests, noise and bonus tokens, and of min-p. They hold for
// the reference and for every backend.
#include <algorithm>

#include "core/speculative/sampling.h"
#include "property_tests/speculative/acceptance_cases.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

// Of a batch of one.
Numbers chain_emits(KernelUnderTest& subject, const Case& c) {
  const Tensors out = subject.outputs(c);
  Numbers tokens(out.at("accept_length").integer(0) + 1);
  for (size_t s = 0; s < tokens.size(); ++s) tokens[s] = out.at("tokens").real(0, s);
  return tokens;
}

// The request with only its own drafts, and with one-hot rows in place of `greedy` and a bonus.
Case plain_request(const VerifyChainArgs& a, int64_t b) {
  const int64_t n = a.drafts(b);
  const auto first = [&](const Tensor& input, int64_t count) {
    return input.slice(0, b, b + 1).slice(1, 0, count).clone();
  };
  const Tensor p = first(a.target_probs, n + 1);
  Case c{"verify_chain",
         {},
         {{"draft_tokens", first(*a.draft_tokens, n)},
          {"target_probs", p},
          {"coins", a.is_greedy(b) ? Tensor::zeros(DType::f32, {1, n}) : first(*a.coins, n)},
          {"final_coins", Tensor::full(DType::f32, {1}, a.draws(b) ? a.final_coins->real(b) : 0)}}};
  if (a.draft_probs && !a.is_greedy(b)) c.inputs["draft_probs"] = first(*a.draft_probs, n);
  Numbers row(a.vocab());
  for (int64_t s = 0; s <= n; ++s) {
    const bool is_bonus = s == n && a.has_bonus(b);
    if (!is_bonus && !a.is_greedy(b)) continue;
    p.read_row(p.at(0, s), row.data());
    const int64_t token = is_bonus ? a.bonus_tokens->integer(b) : std::ranges::max_element(row) - row.begin();
    p.slice(1, s, s + 1).fill(0);
    p.write(p.at(0, s, token), 1);
  }
  return c;
}

TEST(LawsOfChains, EachRequestIsAPlainChainOfItsOwnDrafts) {
  KernelUnderTest subject("verify_chain");
  const std::string forms = R"({"supports": {"draft_lens": true, "cut_drafts": "any", "greedy": true,
                                             "bonus_tokens": "any", "batch": {"min": 1, "max": 6}}})";
  for_cases(source_of("verify_chain", {"large_vocab=false"}, forms), 22, [&](const Case& c) {
    const auto args = VerifyChainArgs::read(c.inputs, c.params);
    const Tensors whole = subject.outputs(c);
    for (int64_t b = 0; b < args.batch(); ++b) {
      Numbers alone = chain_emits(subject, plain_request(args, b));
      EXPECT_EQ(whole.at("accept_length").integer(b) + 1, std::ssize(alone)) << b;
      alone.resize(args.steps() + 1, -1);
      for (int64_t s = 0; s <= args.steps(); ++s) EXPECT_EQ(whole.at("tokens").real(b, s), alone[s]) << b;
    }
  });
}

TEST(LawsOfChains, ARequestThatIsCutShortNeverTakesItsBonus) {
  KernelUnderTest subject("verify_chain");
  const Case c = with_entry(chain_case({0, -1}, {1, 0, 0, 0, 1, 0, kNaN, kNaN, kNaN}, {1, 0, 0, 0, 1, 0}),
                            "bonus_tokens", 2);
  for (const char* rule : {"token", "block"}) {
    for (const double greedy : {0, 1}) {
      const Case form = with_entry(tuned(c, "rule", rule), "greedy", greedy);
      EXPECT_EQ(chain_emits(subject, form), (Numbers{0, 1}));
      EXPECT_EQ(chain_emits(subject, with_entry(form, "draft_lens", 1)), (Numbers{0, 2}));
      EXPECT_EQ(chain_emits(subject, with_entry(form, "draft_lens", 0)), (Numbers{2}));
    }
  }
}

TEST(LawsOfChains, TheLowestTokenWinsATie) {
  KernelUnderTest subject("verify_chain");
  const Numbers rows{0.25, 0.375, 0.375, 0.5, 0, 0.5};
  EXPECT_EQ(chain_emits(subject, with_entry(chain_case({2}, rows, {}), "greedy", 1)), (Numbers{1}));
  EXPECT_EQ(chain_emits(subject, with_entry(chain_case({1}, rows, {}), "greedy", 1)), (Numbers{1, 0}));
  EXPECT_EQ(chain_emits(subject, with_noise(chain_case({0}, rows, {}), {1e-9, 3, 3})), (Numbers{1}));
  EXPECT_EQ(chain_emits(subject, with_noise(chain_case({0}, rows, {}), {1e-9, 3, 2.5})), (Numbers{2}));
}

TEST(LawsOfChains, NoiseFallsBackOnTheTargetWhenNoWeightIsLeft) {
  KernelUnderTest subject("verify_chain");
  const Case c = chain_case({0}, {0, 0.25, 0.75, 1, 0, 0}, {0, 0.25, 0.75});
  EXPECT_EQ(chain_emits(subject, with_noise(c, {1e-9, 1, 4})), (Numbers{1}));
  EXPECT_EQ(chain_emits(subject, with_noise(c, {1e-9, 1, 2})), (Numbers{2}));
}

TEST(LawsOfChains, TheLongestBlockThatPassesIsAccepted) {
  KernelUnderTest subject("verify_chain");
  EXPECT_EQ(chain_emits(subject, block_case(0.9, 0.24)), (Numbers{0, 0, 2}));
  EXPECT_EQ(chain_emits(subject, block_case(0.19, 0.25)), (Numbers{0, 1}));
  EXPECT_EQ(chain_emits(subject, block_case(0.21, 0.25)), (Numbers{2}));
  EXPECT_EQ(chain_emits(subject, with_entry(block_case(0.49, 0.9), "draft_lens", 1)), (Numbers{0, 2}));
  // A draft with q = 0 ends the block, where the token rule accepts it. Before it h is 1, with no residual.
  const Case stray = chain_case({0, 0}, {1, 0, 0.25, 0.75, 1, 0}, {0.5, 0.5, 0, 1});
  EXPECT_EQ(chain_emits(subject, stray), (Numbers{0, 0, 0}));
  EXPECT_EQ(chain_emits(subject, tuned(with(stray, "coins", 1, 0), "rule", "block")).size(), 2);
  EXPECT_EQ(chain_emits(subject, tuned(with(stray, "target_probs", 2, 0), "rule", "block")), (Numbers{0, 1}));
}

TEST(LawsOfChains, MinPIsTheLastCutAndKeepsTies) {
  KernelUnderTest subject("target_probs");
  const auto kept = [&](Case c, double min_p) {
    const Tensor probs =
        subject.outputs(plus(std::move(c), "min_p", Tensor::full(DType::f32, {1}, min_p))).at("probs");
    std::string marks;
    for (int64_t x = 0; x < probs.numel(); ++x) marks += probs.real(0, 0, x) > 0 ? '1' : '0';
    return marks;
  };
  const Case c = logits_case({7, 6, 7, 5, 6, -kInfinity});  // weights of 1, 0.37 and 0.14
  EXPECT_EQ(kept(c, 1), "101000");
  EXPECT_EQ(kept(c, 0.36), "111010");
  EXPECT_EQ(kept(c, 0), "111110");
  EXPECT_EQ(kept(with(c, "temperature", 0, 2), 0.36), "111110");
  // The maxima hold 0.70 of the whole mass, but 0.73 of what min-p leaves.
  EXPECT_EQ(kept(plus(c, "top_p", Tensor::full(DType::f32, {1}, 0.71)), 0.36), "111010");
  EXPECT_EQ(kept(with(logits_case({-3e38, 3e38, 2}), "temperature", 0, 3e38), 0.2), "011");
}

}  // namespace
}  // namespace attncheck::testing
