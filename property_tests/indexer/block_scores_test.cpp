// `block_scores`: its edge rules, its bad input, and what its verdict tells apart.
#include "core/indexer/block_scores.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

// Five keys in blocks of two, on pages of three. The queries are at positions 2, 3 and 4; then comes padding.
Case five_keys_in_blocks() {
  return {"block_scores",
          {{"block", int64_t{2}}},
          {{"q", tensor(DType::f32, {4, 1, 1}, {1, 1, -1, kNaN})},
           {"k_cache", tensor(DType::f32, {2, 3, 1}, {-1, 7, kNaN, -4, -3, -2})},
           {"cu_seqlens_q", Tensor::of(DType::i32, {0, 3})},
           {"seq_lens", Tensor::of(DType::i32, {5})},
           {"block_table", tensor(DType::i32, {1, 2}, {1, 0})}}};
}

Verdict verdict_on_scores(const Case& c, const std::vector<double>& scores) {
  return CaseCheck(c, operation_named("block_scores").contract("{}"))
      .judge({{"scores", tensor(DType::f32, {4, 1, 3}, scores)}});
}

TEST(BlockScores, ABlockEndsAtTheQueryAndTheScaleComesBeforeTheMaximum) {
  constexpr double kNone = -kInfinity;
  Case c = five_keys_in_blocks();
  const auto gives = [&](const std::vector<double>& scores) {
    return close(operation_named("block_scores").reference(c),
                 {{"scores", tensor(DType::f64, {4, 1, 3}, scores)}});
  };
  EXPECT_TRUE(gives({-3, -2, kNone, -3, -1, kNone, 4, 2, -7, kNone, kNone, kNone}));
  c.params["scale"] = -2.0;
  EXPECT_TRUE(gives({8, 4, kNone, 8, 4, kNone, -6, -2, 14, kNone, kNone, kNone}));
}

TEST(BlockScores, AForcedBlockMustBeatEveryOther) {
  Case c = five_keys_in_blocks();
  c.params["local_blocks"] = int64_t{1};
  const auto fails_with = [&](double forced) {
    return verdict_on_scores(c, {-3, forced, kNaN, -3, forced, 5, 4, 2, forced, kNaN, 0, 0}).failed();
  };
  for (const double forced : {kInfinity, 1e30, 1e29}) EXPECT_FALSE(fails_with(forced)) << forced;
  for (const double forced : {1e28, -kInfinity, kNaN}) EXPECT_TRUE(fails_with(forced)) << forced;
  EXPECT_TRUE(verdict_on_scores(c, {-3, 1e30, 0, -3, 1e30, 0, 4, 1e30, 1e30, 0, 0, 0}).failed());
  c.params["scale"] = 1e29;
  EXPECT_TRUE(verdict_on_scores(c, {-3e29, 1e30, 0, -3e29, 1e30, 0, 4e29, 2e29, 3e29, 0, 0, 0}).failed());
  EXPECT_FALSE(verdict_on_scores(c, {-3e29, 1e30, 0, -3e29, 1e30, 0, 4e29, 2e29, 5e29, 0, 0, 0}).failed());
}

TEST(BlockScores, BadInputIsNamed) {
  const auto refuses = [](const std::function<void(Case&)>& change, const std::string& text) {
    Case c = five_keys_in_blocks();
    change(c);
    EXPECT_TRUE(rejects([&] { verdict_on_scores(c, std::vector<double>(12)); }, text));
  };
  refuses([](Case& c) { c.params.erase("block"); }, "parameter 'block' is missing");
  refuses([](Case& c) { c.params["first_blocks"] = int64_t{-1}; }, "'first_blocks' is -1");
  refuses([](Case& c) { c.inputs["seq_lens"].fill(6); }, "k_cache[0,2,0] is NaN");
  refuses([](Case& c) { c.inputs["block_table"].fill(2); },
          "block_table[0][0] is 2, but k_cache has 2 pages");
  refuses([](Case& c) { c.inputs["cu_seqlens_q"] = Tensor::of(DType::i32, {0, 4}); }, "q[3,0,0] is NaN");
  refuses([](Case& c) { c.inputs["q"] = Tensor::zeros(DType::f16, {4, 1, 1}); },
          "k_cache is f32, but must be f16");
}

TEST(BlockScores, ScoresInBf16PassOnlyIfTheContractSaysSo) {
  const Operation& op = operation_named("block_scores");
  const CaseSource source =
      source_of("block_scores", {"lk=100", "lq=3", "batch=1", "block=16", "first_blocks=0"});
  for_cases(source, 8, [&](const Case& c) {
    const Tensor exact = op.reference(c).at("scores");
    const Tensor flat = exact.reshaped({exact.numel()});
    std::vector<double> scores(flat.numel());
    for (int64_t i = 0; i < flat.numel(); ++i) scores[i] = decode(kBF16, encode(kBF16, flat.real(i)));
    const Tensors rounded{{"scores", tensor(DType::f32, exact.shape, scores)}};
    EXPECT_TRUE(op.judge(c, source.contract, rounded).failed());
    EXPECT_FALSE(op.judge(c, op.contract(R"({"arithmetic": {"partials": "bf16"}})"), rounded).failed());
  });
}

}  // namespace
}  // namespace attncheck::testing
