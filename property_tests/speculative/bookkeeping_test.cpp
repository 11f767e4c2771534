// Validation and generators of the index builders and the tree operations, and the host functions.
#include "core/error.h"
#include "property_tests/support/support.h"
#include "reference/speculative/engine_rules.h"

namespace attncheck::testing {
namespace {

using reference::DraftInput;
using reference::Simulation;
using reference::SlotPool;
using List = std::vector<int64_t>;

Tensor indices_of(const std::vector<double>& values, Shape shape = {}) {
  if (shape.empty()) shape = {std::ssize(values)};
  return tensor(DType::i64, shape, values);
}

Case valid_case(const std::string& op) {
  const Tensors table{{"req_to_token", indices_of({-1, -1, -1, -1, -1, -1, 5, 6, 7, 8, 9, -1}, {2, 6})},
                      {"req_pool_indices", indices_of({1})},
                      {"seq_lens", indices_of({1})}};
  const Tensor rows = Tensor::zeros(DType::bf16, {4, 3});
  const int64_t two = 2;
  const std::map<std::string, Case> all{
      {"kv_indices", {op, {}, table}},
      {"draft_kv_indices", {op, {{"steps", two}, {"topk", two}, {"page_size", int64_t{1}}}, table}},
      {"pad_sequences", {op, {{"max_len", two}}, {{"x", rows}, {"cu_seqlens", indices_of({0, 1, 3})}}}},
      {"build_tree",
       {op,
        {{"topk", two}},
        {{"parent_list", indices_of({-1, 0, 1}, {1, 3})},
         {"selected_index", indices_of({0, 2, 3}, {1, 3})},
         {"seq_lens", indices_of({4})}}}},
      {"commit",
       {op,
        {{"page_size", two}},
        {{"accept_index", indices_of({0, 1, -1, 2, -1, -1}, {2, 3})},
         {"predict", indices_of({5, 6, 7, -1})},
         {"cache_loc", indices_of({0, 1, 2, 3})},
         {"seq_lens", indices_of({0, 2})}}}},
      {"move_kv",
       {op,
        {},
        {{"cache", rows},
         {"source_slots", indices_of({1, 1, -1})},
         {"kept_slots", indices_of({0, 2, -1})}}}}};
  return all.at(op);
}

TEST(Bookkeeping, BadInputIsNamed) {
  struct Row {
    std::string op;
    Tensors inputs;
    std::string message;
    Params params;
  };
  const std::vector<Row> rows{
      {"kv_indices",
       {{"req_pool_indices", indices_of({2})}},
       "req_pool_indices[0] is 2, but must be a row of req_to_token"},
      {"kv_indices", {{"seq_lens", indices_of({-1})}}, "seq_lens[0] is -1, but must be a length"},
      {"kv_indices", {{"seq_lens", indices_of({0x1p62})}}, "must be a length"},
      {"kv_indices", {{"seq_lens", indices_of({6})}}, "req_to_token[1,5] is -1, but must be a slot"},
      {"kv_indices",
       {{"starts", indices_of({6})}},
       "request 0 needs columns 6 to 6 of req_to_token, which has 6"},
      {"kv_indices", {{"starts", indices_of({-2})}}, "starts[0] is -2"},
      {"kv_indices", {{"req_to_token", indices_of({0, 0x1p32}, {2, 1})}}, "req_to_token[1,0] is 4294967296"},
      {"draft_kv_indices", {}, "request 0 needs columns 5 to 6", {{"page_size", int64_t{4}}}},
      {"draft_kv_indices", {}, "parameter 'steps' is 1000000000000", {{"steps", 1e12}}},
      {"draft_kv_indices",
       {{"seq_lens", indices_of({0x1p26})}},
       "kv_indptr counts in int32",
       {{"topk", int64_t{64}}}},
      {"pad_sequences",
       {{"cu_seqlens", indices_of({0, 1, 4})}},
       "gives sequence 1 3 tokens, but max_len is 2"},
      {"pad_sequences", {{"cu_seqlens", indices_of({0, 2, 5})}}, "cu_seqlens[2] is 5, but x has 4 rows"},
      {"pad_sequences",
       {{"x", Tensor::zeros(DType::f32, {0, 1 << 24})}},
       "past the limit",
       {{"max_len", 0x1p26}}},
      {"build_tree",
       {{"selected_index", indices_of({0, 2, 4}, {1, 3})}},
       "selected_index[0,2] is candidate 4, whose parent was not selected before it: parent_list[0,2] is 1"},
      {"build_tree",
       {{"parent_list", indices_of({-1, 2, 1}, {1, 3})}},
       "candidate 2, whose parent was not selected"},
      {"build_tree", {{"selected_index", indices_of({0, 2, 2}, {1, 3})}}, "is 2, after 2, but must ascend"},
      {"build_tree", {{"selected_index", indices_of({0, 2, 6}, {1, 3})}}, "must be a candidate, from 0 to 5"},
      {"build_tree", {{"parent_list", indices_of({}, {1, 0})}}, "must be a candidate, from 0 to 1"},
      {"build_tree",
       {{"parent_list", indices_of({-1, 0}, {1, 2})}},
       "parent_list has 2 columns, but with topk 2"},
      {"build_tree", {}, "one of full, tree, bits", {{"mask_format", "packed"}}},
      {"commit",
       {{"accept_index", indices_of({0, 2, -1, 3, -1, -1}, {2, 3})}},
       "[0,1] is 2, but must be a node of its"},
      {"commit", {{"accept_index", indices_of({0, 1, -1, -1, -1, -1}, {2, 3})}}, "accept_index[1,0] is -1"},
      {"commit", {{"accept_index", indices_of({0, -1, 1, 2, -1, -1}, {2, 3})}}, "its path has ended"},
      {"commit", {{"accept_index", indices_of({0, 1, 0, 2, -1, -1}, {2, 3})}}, "both 0: a repeated node"},
      {"commit", {{"predict", indices_of({5, -1, 7, 8})}}, "predict[1] is -1, but must be a token"},
      {"commit",
       {{"cache_loc", indices_of({0, 1, 2, 1})}},
       "cache_loc[1] and cache_loc[3] are both 1: a repeated slot"},
      {"commit",
       {{"predict", indices_of({5, 6, 7})}, {"cache_loc", indices_of({0, 1, 2})}},
       "cannot share equally"},
      {"commit", {{"tokens_left", indices_of({1, 0})}}, "tokens_left[1] is 0"},
      {"commit", {{"stop_tokens", indices_of({-1})}}, "stop_tokens[0] is -1"},
      {"move_kv", {{"kept_slots", indices_of({2, 2, -1})}}, "both 2: a repeated destination"},
      {"move_kv",
       {{"kept_slots", indices_of({0, 4, -1})}},
       "kept_slots[1] is 4, but both must be -1, or among the 4 slots"},
      {"move_kv", {{"kept_slots", indices_of({0, 2, 3})}}, "source_slots[2] is -1 and kept_slots[2] is 3"},
      {"move_kv", {{"kept_slots", indices_of({0, 2})}}, "kept_slots has shape [2]"}};
  for (const Row& row : rows) {
    Case c = valid_case(row.op);
    const auto examine = [&] { return CaseCheck(c, operation_named(row.op).contract("")); };
    EXPECT_NO_THROW(examine()) << row.op;
    for (const auto& [name, tensor] : row.inputs) c.inputs[name] = tensor;
    for (const auto& [name, value] : row.params) c.params[name] = value;
    EXPECT_TRUE(rejects(examine, row.message));
  }
}

TEST(Bookkeeping, CasesStayInsideAContractAndItsSettings) {
  const std::vector<std::pair<std::string, std::string>> contracts{
      {"kv_indices",
       R"("lk": {"min": 3, "max": 90}, "batch": {"min": 2}, "starts": true, "index_dtype": "i64",
                        "finite_unused": ["req_to_token"], "strided": false, "far_offsets": false)"},
      {"draft_kv_indices", R"("steps": [3, 5], "topk": 4, "page_size": 64, "mixed_indices": true)"},
      {"pad_sequences", R"("max_len": [4, 33], "dtype": "u8", "width": {"multiple_of": 24}, "alignment": 8)"},
      {"pad_sequences", R"("lq": 700, "batch": 2, "width": 3, "padding": true, "poison": "stale")"},
      {"build_tree",
       R"("nodes": 60, "topk": {"max": 8}, "steps": 6, "lk": {"min": 1}, "mask_format": "bits")"},
      {"build_tree", R"("topk": 1, "steps": 1, "batch": {"max": 4}, "finite_unused": ["parent_list"])"},
      {"commit",
       R"("nodes": [4, 64], "steps": 3, "page_size": 1, "stop_tokens": true, "tokens_left": false)"},
      {"move_kv", R"("overlap": true, "unordered": false, "flat": false, "width": 576, "alignment": 16)"},
      {"move_kv", R"("overlap": false, "flat": true, "moves": {"max": 40})"},
      {"move_kv", R"("unordered": true, "batch": 3, "moves": 2)"}};
  for (const auto& [op, supports] : contracts) {
    const CaseSource source = source_of(op, {}, fmt::format(R"({{"supports": {{{}}}}})", supports));
    for_cases(source, 52, [&](const Case& c) { EXPECT_EQ(CaseCheck(c, source.contract).unsupported(), ""); });
  }
  EXPECT_TRUE(
      rejects([] { source_of("build_tree", {"topk=1", "steps=2", "nodes=4"}); }, "'nodes' conflicts"));
  EXPECT_TRUE(rejects([] { source_of("kv_indices", {"batch=64", "lk=67108864"}); }, "numbers in a case"));
}

TEST(SlotPool, ARequestFillsItsLastPageBeforeItTakesAnother) {
  SlotPool pool(5, 4);
  EXPECT_EQ(pool.allocate({0, 0}, {-1, -1}, 3), (List{0, 1, 2, 4, 5, 6}));
  EXPECT_EQ(pool.allocate({3, 2}, {2, 5}, 3), (List{3, 8, 9, 6, 7, 12}));
  pool.release({8, 9});
  EXPECT_EQ(pool.allocate({4}, {3}, 5), (List{8, 9, 10, 11, 16}));
  EXPECT_EQ(pool.free_pages(), 0);
}

TEST(SlotPool, MisuseIsNamedAndChangesNothing) {
  SlotPool pool(3, 4);
  pool.allocate({0}, {-1}, 6);
  EXPECT_TRUE(rejects([&] { pool.allocate({6, 0}, {5, -1}, 3); }, "needs 2 pages, but the cache has 1 free"));
  EXPECT_TRUE(rejects([&] { pool.allocate({6}, {4}, 1); }, "must be at offset 1"));
  EXPECT_TRUE(rejects([&] { pool.allocate({6, 2}, {5, 5}, 1); }, "another request continues"));
  EXPECT_TRUE(
      rejects([&] { pool.release({4, 3}); }, "slot 3 is freed, but the first slot of its page is not"));
  EXPECT_TRUE(rejects([&] { pool.release({4, 4}); }, "slot 4 is freed twice"));
  EXPECT_EQ(pool.free_pages(), 1);
  pool.release({4, 5});
  EXPECT_TRUE(rejects([&] { pool.release({4}); }, "slot 4 is freed twice"));
  EXPECT_EQ(pool.free_pages(), 2);
}

TEST(DraftInput, HoldsTheEmittedTokensAndStatesOfRequestsThatGoOn) {
  Case c = valid_case("commit");
  c.inputs["accept_index"] = indices_of({0, -1, -1, 3, 5, -1}, {2, 3});
  c.inputs["predict"] = indices_of({9, -1, -1, 6, -1, 7});
  c.inputs["cache_loc"] = indices_of({0, 1, 2, 4, 5, 6});
  c.inputs["stop_tokens"] = indices_of({9});
  const DraftInput decoded =
      DraftInput::after_commit({40, 41}, c.inputs["accept_index"], operation_named("commit").reference(c),
                               tensor(DType::f32, {6, 1}, {10, 11, 12, 13, 14, 15}));
  const DraftInput all =
      decoded.merged(DraftInput::after_prefill(7, {1, 2, 3}, 4, Tensor::zeros(DType::f32, {3, 1})));
  ASSERT_EQ(all.requests.size(), 2);
  const DraftInput swapped = all.filtered({7, 41});
  EXPECT_EQ(swapped.requests[0].tokens, (List{2, 3, 4}));
  EXPECT_EQ(swapped.requests[0].first_position, 0);
  EXPECT_EQ(swapped.requests[1].tokens, (List{6, 7}));
  EXPECT_EQ(swapped.requests[1].first_position, 2);
  EXPECT_EQ(first_difference(swapped.requests[1].hidden, tensor(DType::f32, {2, 1}, {13, 15})), -1);
  EXPECT_TRUE(rejects([&] { all.filtered({40}); }, "has no request 40"));
  EXPECT_TRUE(rejects([&] { all.merged(decoded); }, "request 41 is in the draft input twice"));
}

TEST(SimulatedAcceptance, LengthsFollowTheirDistributions) {
  constexpr int kDraws = 20000;  // a share is then within 0.02 of its probability, but for 2e-7 (Hoeffding)
  std::mt19937_64 random(seed());
  const auto expect_shares = [&](Simulation method, double mean, const std::vector<double>& wanted) {
    std::vector<double> shares(4);
    for (int i = 0; i < kDraws; ++i)
      shares.at(reference::simulated_length(method, mean, 3, random) - 1) += 1.0 / kDraws;
    for (size_t i = 0; i < shares.size(); ++i)
      EXPECT_NEAR(shares[i], wanted[i], 0.02) << mean << ", length " << i + 1;
  };
  expect_shares(Simulation::normal, 2, {0.3085, 0.3829, 0.2417, 0.0668});
  expect_shares(Simulation::matching_mean, 2.3, {0, 0.7, 0.3, 0});
  expect_shares(Simulation::matching_mean, 4.5, {0, 0, 0, 1});
  expect_shares(Simulation::matching_mean, 0.2, {1, 0, 0, 0});
  EXPECT_TRUE(
      rejects([&] { reference::simulated_length(Simulation::normal, kNaN, 3, random); }, "must be finite"));
}

}  // namespace
}  // namespace attncheck::testing
