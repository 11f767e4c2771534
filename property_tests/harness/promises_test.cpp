// The promises `chunk_invariant` and `indices_in_range`: which calls they bring, and what breaks them.
#include "core/error.h"
#include "faults/search.h"
#include "harness/check/case_check.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

constexpr const char* kChunked = R"({"promises": {"chunk_invariant": true}})";
const Names kChoosing{"topk", "indexer", "verify_greedy", "verify_sampling", "verify_chain"};

SearchResult search_model(const std::string& name, int64_t count, Seconds shrink_time) {
  const faults::Model& model = faults::model_named(name);
  return find_failure(faults::source_of(model, seed()), Backend(faults::backend_name(model)).kernel_fn(),
                      count, shrink_time);
}

TEST(Promises, BringNoNewCasesUnlessTheyAreMade) {
  EXPECT_TRUE(rejects([] { source_of("attention", {"calls=chunked"}); }, R"({"chunk_invariant": true})"));
  EXPECT_TRUE(rejects([] { source_of("topk", {"non_finite=true"}); }, R"({"indices_in_range": true})"));
  EXPECT_TRUE(
      rejects([] { source_of("topk", {}, R"({"supports": {"non_finite": true}})"); }, "indices_in_range"));
  const Names features = source_of("topk").allowed.features();
  EXPECT_FALSE(contains(features, "calls=chunked") || contains(features, "non_finite"));
  EXPECT_FALSE(operation_named("dcp_attention").contract(kChunked).chunk_invariant);
  Case uncut = source_of("merge_states").generate(0);
  uncut.placement = R"({"calls": "chunked"})";
  const CaseCheck check(uncut, operation_named(uncut.op).contract(kChunked));
  EXPECT_EQ(check.summary().find("chunked"), std::string::npos);
}

// Otherwise a right kernel would be blamed for a piece that asks another question.
TEST(Promises, EveryPieceHasTheAnswerOfItsRowsInTheWhole) {
  const std::string dense_forms = R"({"promises": {"chunk_invariant": true}, "supports": {"lk": {"max": 70},
      "top_left": "any", "bias": "any", "head_bias": "any", "head_mask": "any", "dense": "any",
      "mask_stride": "any"}})";
  const CaseSource source =
      source_of("attention", {"head_dim=8", "unequal_head_dims=false", "group=2"}, dense_forms);
  const Operation& operation = *source.operation;
  int64_t shortened = 0;
  int64_t single = 0;
  for_cases(source, 150, [&](const Case& c, int64_t index) {
    const Chunks chunks = operation.chunks(c, index);
    const Tensors whole = operation.reference(c);
    for (const auto& [piece, first_row] : chunks.pieces) {
      operation.validate(piece, source.contract);
      const int64_t first = first_row + (chunks.whole ? chunks.whole->first_row : 0);
      const int64_t rows = piece.inputs.at("q").shape[0];
      Tensors part;
      for (const auto& [name, output] : whole) part[name] = output.slice(0, first, first + rows).clone();
      EXPECT_TRUE(close(part, operation.reference(piece))) << "from token " << first;
      const Case& request = chunks.whole ? chunks.whole->alone : c;
      const auto keys = [](const Case& some) { return some.inputs.at("seq_lens").integer(0); };
      shortened += c.inputs.contains("seq_lens") && keys(piece) < keys(request) ? 1 : 0;
      single += rows == 1 ? 1 : 0;
    }
  });
  EXPECT_GT(shortened, 10);
  EXPECT_GT(single, 50);
}

TEST(Promises, AnExpThatDiffersByTileIsShrunkNamedAndReplayed) {
  const SearchResult search = search_model("exp-differs-by-tile", faults::kRunCases, Seconds(60));
  ASSERT_TRUE(search.failure);
  EXPECT_EQ(search.failure->smallest_verdict.kind, FailureKind::chunk_dependent);
  EXPECT_EQ(search.failure->diagnosis.cause, "chunk-dependent");
  const ScratchFolder folder;
  save_case(search.failure->smallest, folder / "case.safetensors");
  const auto replay = [&](const std::string& model) {
    return attncheck({"replay", folder / "case.safetensors", "--backend", library("models") + ":" + model});
  };
  EXPECT_TRUE(replay("exp-differs-by-tile").said("promises chunk invariance"));
  EXPECT_EQ(replay("chunk-invariant").status, 0);
  EXPECT_EQ(replay("batch-invariant").status, 0);  // which would break the promise, but does not make it
}

// The tile depends on the batch's most rows, and so is the same for a short request and its pieces.
TEST(Promises, ChunkInvarianceDoesNotImplyBatchInvariance) {
  Backend kernel(library("models") + ":tile-by-batch");
  const Names settings{"calls=chunked",           "group=1",           "kv_heads=1",        "head_dim=8",
                       "unequal_head_dims=false", "batch=2",           "lq=4,70",           "lk=400,500",
                       "far_offsets=false",       "window_left=false", "window_right=false"};
  const CaseSource source = source_of("attention", settings, kChunked);
  const Contract both =
      source.operation->contract(R"({"promises": {"chunk_invariant": true, "batch_invariant": true}})");
  int64_t batch_dependent = 0;
  for_cases(source, 50, [&](const Case& c) {
    if (CaseCheck(c, both).run(kernel.kernel_fn()).kind != FailureKind::batch_dependent) return;
    ++batch_dependent;
    EXPECT_FALSE(CaseCheck(c, source.contract).run(kernel.kernel_fn()).failed());
  });
  EXPECT_GT(batch_dependent, 0);
}

TEST(Promises, AnArgmaxOverNanIsNamedAndItsCaseIsSkippedWithoutThePromise) {
  const SearchResult search = search_model("argmax-over-nan", faults::kRunCases, Seconds(60));
  ASSERT_TRUE(search.failure);
  EXPECT_EQ(search.failure->smallest_verdict.kind, FailureKind::out_of_range);
  EXPECT_EQ(search.failure->diagnosis.cause, "non-finite-values");
  Case c = search.failure->smallest;
  const Contract plain = operation_named(c.op).contract("{}");
  EXPECT_EQ(CaseCheck(c, plain).verdict().outcome, Outcome::skip);
  EXPECT_EQ(CaseCheck(c, plain).judge(c.actual).outcome, Outcome::skip);
  c.contract.clear();
  EXPECT_THROW(CaseCheck(c, plain), BadInput);
}

TEST(Promises, RoundedNormParametersFailOnlyAContractThatDeclaresFp32) {
  const SearchResult search = search_model("norm-weights-rounded", faults::kRunCases, Seconds(0));
  ASSERT_TRUE(search.failure);
  const Case& c = search.failure->smallest;
  EXPECT_FALSE(CaseCheck(c, operation_named(c.op).contract("{}")).judge(c.actual).failed());
}

// Each row in turn gets another index that is in range, and then one that is not.
TEST(Promises, ASpoiledRowIsJudgedOnItsRangeAndTheOthersInFull) {
  const Operation& topk = operation_named("topk");
  const Case c{.op = "topk",
               .params = {{"k", int64_t{1}}},
               .inputs = {{"logits", tensor(DType::f32, {2, 3}, {1, kNaN, 2, 1, 3, 2})},
                          {"lengths", Tensor::of(DType::i32, {3, 3})}}};
  const CaseCheck check(c, topk.contract(faults::kInRange));
  const auto kind = [&](double spoiled, double finite) {
    return check.judge({{"indices", tensor(DType::i32, {2, 1}, {spoiled, finite})}}).kind;
  };
  for (const double index : {-1, 0, 1, 2}) EXPECT_EQ(kind(index, 1), FailureKind::none);
  for (const double index : {-2, 3}) EXPECT_EQ(kind(index, 1), FailureKind::out_of_range);
  EXPECT_EQ(kind(0, 2), FailureKind::wrong);
}

TEST(Promises, EveryOperationThatChoosesFailsAnIndexOutOfRange) {
  for (const std::string& op : kChoosing) {
    const CaseSource source = source_of(op, {"non_finite=true"}, faults::kInRange);
    int64_t out_of_range = 0;
    for_cases(source, 3, [&](const Case& c) {
      const CaseCheck check(c, source.contract);
      Tensors outputs = source.operation->reference(c);
      std::erase_if(outputs, [](const auto& output) {
        return is_real(output.second.dtype) && output.first != "cache";
      });
      EXPECT_FALSE(check.judge(outputs).failed()) << op << ": " << check.judge(outputs).detail;
      for (const char* name : {"indices", "predict", "tokens"}) {
        if (outputs.contains(name)) outputs.at(name).fill(-2);
      }
      out_of_range += check.judge(outputs).kind == FailureKind::out_of_range ? 1 : 0;
    });
    EXPECT_GT(out_of_range, 0) << op;
  }
}

}  // namespace
}  // namespace attncheck::testing
