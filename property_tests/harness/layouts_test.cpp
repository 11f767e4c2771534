// Caches that are far by their page stride, a reserved slot, a merge in place, and a mask with a row stride.
#include <cmath>
#include <set>

#include "faults/search.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

// The span in bytes of the case's first cache, if that is mostly the gaps between its pages; or 0.
int64_t spread_bytes(const Case& c, const Contract& contract) {
  const CaseCheck check(c, contract);
  const Names& caches = check.info().caches.empty() ? check.info().sharded_caches : check.info().caches;
  if (caches.empty() || check.placement().far_pages) return 0;
  const Tensor& cache = c.inputs.at(caches[0]);
  const int64_t bytes = check.placement().reach(caches[0], cache) * size_of(cache.dtype);
  return bytes > INT32_MAX ? bytes : 0;
}

TEST(FarStride, ADefaultRunOfEachPagedOperationHasSeveral) {
  for (const char* op : {"attention", "cascade_attention", "dcp_attention", "mla_decode", "mla_prefill",
                         "sparse_mla", "write_kv_cache", "write_mla_cache", "write_index_cache",
                         "index_logits", "indexer", "move_kv", "block_scores", "compress_kv"}) {
    const CaseSource source = source_of(op);
    int found = 0;
    for (int64_t index = 9; index < 200 && found < 3; index += 16)
      found += spread_bytes(source.generate(index), source.contract) > 0 ? 1 : 0;
    EXPECT_EQ(found, 3) << op;
  }
}

TEST(FarStride, SpansLieBetweenEachPairOfLimits) {
  const CaseSource source = source_of("write_mla_cache", {"kv_dtype=f32", "tokens=9", "page_size=2"});
  std::set<int> octaves;
  for (int64_t index = 9; index < 200; index += 16)
    octaves.insert(std::ilogb(static_cast<double>(spread_bytes(source.generate(index), source.contract))));
  EXPECT_EQ(octaves, (std::set<int>{31, 32, 33, 34}));
}

TEST(FarStride, NeedsBothSettings) {
  for (const char* contract :
       {R"({"supports": {"strided": false}})", R"({"supports": {"far_offsets": false}})"}) {
    const CaseSource source = source_of("write_mla_cache", {}, contract);
    for (int64_t index = 9; index < 200; index += 16)
      EXPECT_EQ(spread_bytes(source.generate(index), source.contract), 0) << contract;
  }
}

TEST(OptInForms, StayOutOfAContractThatDoesNotNameThem) {
  for (const auto& [op, form] : {std::pair{"attention", "mask_stride"},
                                 {"merge_states", "out_state"},
                                 {"write_kv_cache", "reserved_slot"},
                                 {"write_mla_cache", "reserved_slot"},
                                 {"write_index_cache", "reserved_slot"},
                                 {"indexer", "reserved_slot"}}) {
    const std::string name = form;
    const CaseSource usual = source_of(op);
    for_cases(usual, 3, [&](const Case& c) {
      EXPECT_FALSE(CaseCheck(c, usual.contract).info().params.contains(name));
    });
    const CaseSource source = source_of(op, {}, R"({"supports": {")" + name + R"(": true}})");
    for_cases(source, 3, [&](const Case& c) {
      EXPECT_TRUE(c.params.contains(name));
      EXPECT_EQ(CaseCheck(c, source.contract).unsupported(), "");
      EXPECT_NE(CaseCheck(c, usual.contract).unsupported().find(name), std::string::npos);
    });
  }
}

auto validation_of(const Case& c) {
  return [c] { const CaseCheck check(c, operation_named(c.op).contract("{}")); };
}

Case padded_write() {
  return {.op = "write_mla_cache",
          .params = {{"reserved_slot", int64_t{2}}},
          .inputs = {{"latent", tensor(DType::f32, {3, 1}, {kNaN, 7, kNaN})},
                     {"k_rope", Tensor::zeros(DType::f32, {3, 0})},
                     {"slot_mapping", Tensor::of(DType::i32, {2, 0, 2})},
                     {"kv_cache", tensor(DType::f32, {2, 2, 1}, {1, 2, 3, 4})}}};
}

TEST(ReservedSlot, KeepsItsContentsWhateverThePaddingHolds) {
  const Case c = padded_write();
  const Operation& write = operation_named(c.op);
  EXPECT_TRUE(close(write.reference(c), {{"kv_cache", tensor(DType::f32, {2, 2, 1}, {7, 2, 3, 4})}}));
  const Verdict verdict = CaseCheck(c, write.contract("{}"))
                              .judge({{"kv_cache", tensor(DType::f32, {2, 2, 1}, {7, 2, kNaN, 4})}});
  EXPECT_EQ(verdict.detail, "kv_cache changed in slot 2 (page 1, offset 0), which is reserved");
}

TEST(ReservedSlot, MustLieInAPageThatStaysInPlace) {
  Case c = padded_write();
  c.placement = R"({"far_pages": {"caches": ["kv_cache"], "tables": [], "slots": ["slot_mapping"],
                                  "page_size": 2, "first": 1, "shift": 9}})";
  EXPECT_TRUE(rejects(validation_of(c), "the reserved slot's page, 1, must not move"));
  c.params["reserved_slot"] = int64_t{4};
  EXPECT_TRUE(rejects(validation_of(c), "'reserved_slot' is 4, but kv_cache has 4 slots"));
  c.params["reserved_slot"] = int64_t{-1};
  EXPECT_TRUE(rejects(validation_of(c), "repeats slot 2"));
}

TEST(MergeInPlace, NeedsItsState) {
  const Case c{.op = "merge_states",
               .params = {{"out_state", int64_t{2}}},
               .inputs = {{"outs", Tensor::zeros(DType::f32, {2, 1, 1, 4})},
                          {"lses", Tensor::zeros(DType::f32, {2, 1, 1})}}};
  EXPECT_TRUE(rejects(validation_of(c), "'out_state' is 2, but outs has 2 states"));
}

// Two queries and two keys with equal logits. The first query sees key 0, and the second key 1.
Case strided_mask() {
  return {.op = "attention",
          .params = {{"mask_stride", int64_t{3}}},
          .inputs = {{"q", Tensor::zeros(DType::f32, {2, 1, 1})},
                     {"k", Tensor::zeros(DType::f32, {2, 1, 1})},
                     {"v", tensor(DType::f32, {2, 1, 1}, {5, 9})},
                     {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2})},
                     {"cu_seqlens_k", Tensor::of(DType::i32, {0, 2})},
                     {"custom_mask", Tensor::of(DType::u8, {1, 0, 1, 0, 1, 1})}}};
}

TEST(MaskStride, SkipsTheEntriesBetweenTheRows) {
  Case c = strided_mask();
  const auto expect_own_values = [&] {
    validation_of(c)();
    const Tensor out = operation_named(c.op).reference(c).at("out");
    EXPECT_EQ(std::pair(out.real(0), out.real(1)), std::pair(5.0, 9.0));
  };
  expect_own_values();
  c.inputs.erase("custom_mask");
  c.inputs["bias"] = tensor(DType::f32, {1, 6}, {0, -kInfinity, kNaN, -kInfinity, 0, kNaN});
  expect_own_values();
}

TEST(MaskStride, MustFitTheKeysAndTheMask) {
  Case c = strided_mask();
  c.params["mask_stride"] = int64_t{1};
  EXPECT_TRUE(rejects(validation_of(c), "'mask_stride' is 1, but request 0 has 2 keys"));
  c.params["mask_stride"] = int64_t{4};
  EXPECT_TRUE(rejects(validation_of(c), "has 6 entries, but the requests' Lq*mask_stride add up to 8"));
  c.inputs.erase("custom_mask");
  EXPECT_TRUE(rejects(validation_of(c), "mask_stride needs a custom_mask or a bias"));
}

TEST(MaskStride, ARequestAloneKeepsItsRows) {
  const CaseSource source = source_of(
      "attention", {"calls=alone", "batch=3", "many_tiles=false", "head_dim=8", "head_dim_v=8", "group=2"},
      R"({"supports": {"mask_stride": true, "bias": "any", "head_bias": "any", "head_mask": "any"}})");
  for_cases(source, 10, [&](const Case& c) {
    const std::optional<SingleRequest> single = source.operation->single_request(c, 1);
    if (!single) return;
    validation_of(single->alone)();
    const Tensor part = source.operation->reference(single->alone).at("out");
    const Tensor whole = source.operation->reference(c).at("out");
    EXPECT_TRUE(
        close({{"out", whole.slice(0, single->first_row, single->first_row + part.shape[0]).compact()}},
              {{"out", part}}));
  });
}

TEST(Layouts, EachPlantedFaultIsCaughtAndNamed) {
  for (const char* name : {"offsets-by-element-count", "reserved-slot-written", "lse-overwritten-early",
                           "mask-rows-by-key-count"}) {
    const faults::Model& model = faults::model_named(name);
    const CaseSource source = faults::source_of(model, seed());
    Backend backend(faults::backend_name(model));
    const SearchResult search = find_failure(source, backend.kernel_fn(), faults::kRunCases, Seconds(20));
    ASSERT_TRUE(search.failure) << name;
    EXPECT_TRUE(contains(model.causes, search.failure->diagnosis.cause))
        << name << ": " << search.failure->diagnosis.likely;
  }
}

}  // namespace
}  // namespace attncheck::testing
