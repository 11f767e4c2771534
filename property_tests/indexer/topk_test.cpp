#include "reference/indexer/topk.h"

#include <algorithm>
#include <map>
#include <set>

#include "faults/search.h"
#include "property_tests/indexer/runs.h"

namespace attncheck::testing {
namespace {

using reference::top_places;
using Places = std::vector<int64_t>;
using Scores = std::vector<double>;
using Choose = std::function<Places(Scores, int64_t k)>;

// A kernel that chooses each row's places in its own way. A place of -1 is written as -1.
KernelFn kernel_of(const Choose& choose) {
  return [choose](const Call& call) {
    const TopkArgs args = TopkArgs::read(call.inputs, call.params);
    const Tensor indices = Tensor::full(DType::i32, {args.tokens(), args.k}, -1);
    for (int64_t row = 0; row < args.tokens(); ++row) {
      const Places names = reference::index_names(args, row);
      int64_t column = 0;
      for (const int64_t j : choose(args.window(row), args.k))
        indices.write(indices.at(row, column++), j < 0 ? -1 : static_cast<double>(names[j]));
    }
    return CallResult{{}, {{"indices", indices}}};
  };
}

Choose after(double (*change)(double)) {
  return [change](Scores scores, int64_t k) {
    std::ranges::transform(scores, scores.begin(), change);
    return top_places(scores, k);
  };
}

double cut_of(const Scores& scores, const Places& chosen) {
  double cut = kInfinity;
  for (const int64_t j : chosen) cut = std::min(cut, scores[j]);
  return cut;
}

TEST(TopkVerdict, AcceptsAnOrderByBits) {
  const Choose by_bits = after([](double x) { return x == 0 && std::signbit(x) ? -1e-300 : x; });
  const RunResult run = run_until_failure(source_of("topk"), kernel_of(by_bits), cases(50));
  EXPECT_EQ(run.failure, "");
  EXPECT_GE(run.passed, cases(49));
}

TEST(TopkVerdict, CatchesABinOverflowInAnyFiftyCases) {
  CaseSource source = source_of("topk");
  for (int64_t run = 0; run < cases(4); ++run, ++source.seed) {
    for (const char* fault : {"bin-buffer-of-4096", "bin-buffer-of-16384"}) {
      Backend kernel(faults::backend_name(faults::model_named(fault)));
      const std::string failure = run_until_failure(source, kernel.kernel_fn(), 50).failure;
      EXPECT_NE(failure.find("is left out with"), std::string::npos) << fault << ", seed " << source.seed;
    }
  }
}

TEST(TopkVerdict, CatchesSmallFaultsOfOrder) {
  const std::map<std::string, Choose> faults{
      {"one entry in 2,048 is wrong",
       [](Scores scores, int64_t k) {
         if (k != 2048 || std::ssize(scores) <= k) return top_places(scores, k);
         const double cut = cut_of(scores, top_places(scores, k));
         *std::ranges::find(scores, cut) = -kInfinity;
         return top_places(scores, k);
       }},
      {"-inf is never chosen",
       [](const Scores& scores, int64_t k) {
         Places places = top_places(scores, k);
         std::erase_if(places, [&](int64_t j) { return scores[j] == -kInfinity; });
         return places;
       }},
      {"negative scores order backwards", after([](double x) { return x < 0 ? 1 / x : x; })}};
  for (const auto& [name, choose] : faults)
    EXPECT_NE(run_until_failure(source_of("topk"), kernel_of(choose), RunOptions().cases).failure, "")
        << name;
}

TEST(TopkVerdict, CatchesFaultsAtTheEdgesOfTheWindowAndInTheTransforms) {
  const KernelFn right = kernel_of(top_places);
  for (const char* ignored : {"starts", "offsets"}) {
    const KernelFn kernel = [&](Call call) {
      if (call.inputs.contains(ignored))
        call.inputs[ignored] = Tensor::zeros(DType::i32, call.inputs[ignored].shape);
      return right(call);
    };
    EXPECT_NE(run_until_failure(source_of("topk", {"poison=stale"}), kernel, 50).failure, "") << ignored;
  }
}

Case small_topk() {
  return {
      "topk",
      {{"k", int64_t{3}}},
      {{"logits", tensor(DType::f32, {2, 6}, {kNaN, 5, 1, 9, 1, 0, 7, -kInfinity, kNaN, kNaN, kNaN, kNaN})},
       {"lengths", ints({5, 2})},
       {"starts", ints({1, 0})}}};
}

TEST(TopkVerdict, SaysWhatIsWrong) {
  const auto detail = [](const Places& indices) {
    return verdict_on(small_topk(), {{"indices", ints(indices).reshaped({2, 3})}}).detail;
  };
  EXPECT_EQ(detail({3, 2, 0, 1, 0, -1}), "");
  EXPECT_EQ(detail({3, 2, 1, 1, 0, -1}),
            "indices[0,2] is 1, with a score of 1, but 0 is left out with 5; the row misses 1 of its best 3; "
            "1 of 2 rows");
  EXPECT_EQ(detail({0, 2, 2, 1, 0, -1}),
            "indices[0,2] is 2, expected another key than indices[0,1]; 1 of 2 rows");
  EXPECT_EQ(detail({0, 2, 5, 1, 0, 2}),
            "indices[0,2] is 5, expected a key of the row, from 0 to 4; 2 of 2 rows");
  EXPECT_EQ(detail({0, 2, 1, 1, -1, 0}),
            "indices[1,1] is -1, expected a key, since the row must choose 2 of its 2; 1 of 2 rows");
}

TEST(TopkValidation, SaysWhatAndWhere) {
  Case c = small_topk();
  EXPECT_TRUE(refuses(c, "lengths", ints({5, 3}), "logits[1,2] is NaN"));
  EXPECT_TRUE(
      refuses(c, "lengths", ints({6, 2}), "lengths[0] is 6, but logits has 5 columns from starts[0] on"));
  EXPECT_TRUE(refuses(c, "lengths", ints({5, -4}), "lengths[1] is -4, which is negative"));
  EXPECT_TRUE(refuses(c, "starts", ints({-1, 0}), "starts[0] is -1"));
  EXPECT_TRUE(refuses(c, "offsets", ints({INT32_MAX - 3, 0}), "offsets[0] is 2147483644"));
  EXPECT_TRUE(refuses(c, "cu_seqlens_q", ints({0, 2}), "input 'page_table' is missing"));
  c.inputs["cu_seqlens_q"] = ints({0, 2});
  const auto table = [](const Places& slots) { return ints(slots).reshaped({1, std::ssize(slots)}); };
  EXPECT_TRUE(
      refuses(c, "page_table", table({4, 8, 6, 8, 1}), "page_table[0][1] and page_table[0][3] are both 8"));
  EXPECT_TRUE(refuses(c, "page_table", table({4, 8, 6, 7, -1}), "page_table[0][4] is -1"));
  EXPECT_TRUE(refuses(c, "page_table", table({4, 8, 6, 7}), "lengths[0] is 5, but page_table has 4 columns"));
  c.inputs["page_table"] = table({4, 8, 6, 7, 1, -1});
  EXPECT_TRUE(refuses(c, "cu_seqlens_q", ints({0, 1}), "gives that row no request"));
  EXPECT_TRUE(refuses(c, "offsets", ints({0, 0}), "give at most one"));
  c.params.clear();
  EXPECT_TRUE(refuses(c, "lengths", ints({5, 2}), "parameter 'k' is missing"));
}

TEST(TopkGenerator, ReachesTheHardRowsInFiftyCases) {
  std::set<std::string> seen;
  for_cases(source_of("topk"), 50, [&](const Case& c) {
    const TopkArgs args = TopkArgs::read(c.inputs, c.params);
    for (int64_t row = 0; row < args.tokens(); ++row) {
      const Scores scores = args.window(row);
      const int64_t beyond = std::ssize(scores) - args.k;
      if (std::abs(beyond) <= 1) seen.insert(fmt::format("k{:+}", beyond));
      if (scores.empty()) seen.insert("empty");
      if (args.k != 2048 || beyond <= 0) continue;
      if (scores.size() == 262144) seen.insert("256k");
      if (std::ranges::count_if(scores, [](double x) { return x >= 1 && x < 1.245; }) > 16384)
        seen.insert("crowded");
      if (std::ranges::count(scores, cut_of(scores, top_places(scores, args.k))) > 2000) seen.insert("ties");
    }
  });
  EXPECT_EQ(seen, (std::set<std::string>{"k-1", "k+0", "k+1", "empty", "256k", "crowded", "ties"}));
}

}  // namespace
}  // namespace attncheck::testing
