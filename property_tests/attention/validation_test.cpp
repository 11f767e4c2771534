#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

// Two requests of (2, 5) and (1, 3), on pages of 4. Page 3 is unused.
Case paged_case() {
  return {.op = "attention",
          .params = {{"causal", true}},
          .inputs = {{"q", Tensor::zeros(DType::f16, {4, 4, 8})},
                     {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2, 3})},
                     {"k_cache", Tensor::zeros(DType::f16, {4, 4, 2, 8})},
                     {"v_cache", Tensor::zeros(DType::f16, {4, 4, 2, 8})},
                     {"block_table", tensor(DType::i32, {2, 2}, {2, 0, 1, -1})},
                     {"seq_lens", Tensor::of(DType::i32, {5, 3})}}};
}

using Change = std::function<void(Case&)>;

void validate(const Change& change) {
  Case c = paged_case();
  change(c);
  const CaseCheck check(c, operation_named(c.op).contract(c.contract));
}

Change input(const std::string& name, const Tensor& value) {
  return [=](Case& c) { c.inputs[name] = value; };
}

Change param(const std::string& name, const Value& value) {
  return [=](Case& c) { c.params[name] = value; };
}

template <class... Index>
Change element(const std::string& name, double value, Index... index) {
  return [=](Case& c) { c.inputs[name].write(c.inputs[name].at(index...), value); };
}

Change csr(const std::vector<int64_t>& indptr, const std::vector<int64_t>& indices,
           const std::vector<int64_t>& last) {
  return [=](Case& c) {
    c.inputs.erase("block_table");
    c.inputs.erase("seq_lens");
    c.inputs.insert({{"kv_indptr", Tensor::of(DType::i32, indptr)},
                     {"kv_indices", Tensor::of(DType::i32, indices)},
                     {"kv_last_page_len", Tensor::of(DType::i32, last)}});
  };
}

Change placement(const std::string& json) {
  return [=](Case& c) { c.placement = json; };
}

TEST(Validation, BadInputIsNamed) {
  const std::vector<std::pair<Change, std::string>> table{
      {element("block_table", 91, 0, 1), "block_table[0][1] is 91, but k_cache has 4 pages"},
      {element("block_table", -1, 1, 0), "block_table[1][0] is -1"},
      {element("seq_lens", 9, 0), "seq_lens[0] is 9, but block_table holds 2 pages of 4"},
      {element("seq_lens", -2, 1), "seq_lens[1] is -2"},
      {input("seq_lens", Tensor::of(DType::i64, {int64_t{1} << 62, 3})), "seq_lens[0] is"},
      {element("cu_seqlens_q", 1, 2), "cu_seqlens_q decreases from 2 to 1 at index 2"},
      {element("cu_seqlens_q", 1, 0), "cu_seqlens_q[0] is 1"},
      {element("cu_seqlens_q", 5, 2), "cu_seqlens_q[2] is 5, but q has 4 rows"},
      {element("q", kNaN, 2, 1, 7), "q[2,1,7] is NaN"},
      {element("k_cache", kInfinity, 0, 0, 1, 3), "k_cache[0,0,1,3] is infinite"},
      {element("v_cache", kNaN, 1, 2, 0, 0), "v_cache[1,2,0,0] is NaN"},
      {element("v_cache", kNaN, 2, 3, 1, 7), "v_cache[2,3,1,7] is NaN"},  // at the end of a full page
      {input("v_cache", Tensor::zeros(DType::bf16, {4, 4, 2, 8})), "v_cache is bf16, but must be f16"},
      {input("k_cache", Tensor::zeros(DType::f16, {4, 4, 2, 16})),
       "k_cache has shape [4,4,2,16], but must be [pages,P,Hk,D=8]"},
      {input("q", Tensor::zeros(DType::f16, {4, 3, 8})), "q has 3 heads"},
      {input("q", Tensor::zeros(DType::f64, {4, 4, 8})), "q is f64"},
      {input("q", Tensor::zeros(DType::f16, {4, 4, 0})), "the head size of q is 0"},
      {input("k_descale", Tensor::zeros(DType::f32, {3})),
       "k_descale has shape [3], but must be [1], [Hk=2] or [B=2,Hk=2]"},
      {input("v_descale", tensor(DType::f32, {2}, {1, kNaN})), "v_descale[1] is NaN"},
      {input("sinks", tensor(DType::f32, {4}, {0, kInfinity, 0, 0})), "sinks[1] is infinite"},
      {input("custom_mask", Tensor::zeros(DType::u8, {12})),
       "custom_mask has 12 entries, but the requests' Lq*Lk add up to 13"},
      {input("positions", Tensor::of(DType::i32, {3, -4, 2, 0})), "positions[1] is -4"},
      {input("blocktable", Tensor::zeros(DType::i32, {1})),
       "unknown input 'blocktable'; did you mean 'block_table'?"},
      {input("out", Tensor::zeros(DType::f16, {1})), "'actual.out'"},
      {input("cu_seqlens_k", Tensor::of(DType::i32, {0, 1, 2})), "different forms"},
      {[](Case& c) { c.inputs.erase("seq_lens"); }, "input 'seq_lens' is missing"},
      {[](Case& c) { c.op = "atention"; }, "did you mean 'attention'?"},
      {csr({0, 2, 3}, {2, 0, 4}, {1, 3}), "kv_indices[2] is 4, but k_cache has 4 pages"},
      {csr({0, 2, 3}, {2, 0, 1}, {0, 3}), "kv_last_page_len[0] is 0"},
      {csr({0, 2, 4}, {2, 0, 1}, {1, 3}), "kv_indptr[2] is 4"},
      {param("is_causal", true), "unknown parameter 'is_causal'; did you mean 'causal'?"},
      {param("causal", "yes"), "parameter 'causal' is \"yes\""},
      {param("window_left", 1.5), "must be an integer"},
      {param("softcap", -1.0), "must be at least 0"},
      {param("scale", 1e300), "fits in fp32"},
      {param("layout", "NDH"), "one of NHD, HND"},
      {placement(R"({"tensors": {"q": {"strides": [8, 8, 1]}}})"), "overlap"},
      {placement(R"({"tensors": {"q": {"strides": [32, 1]}}})"), "do not fit"},
      {placement(R"({"tensors": {"q": {"strides": [9000000000000000000, 8, 1]}}})"), "past the limit"},
      {placement(R"({"tensors": {"q": {"strides": [2000000000, 400000000, 1]}}})"), "only one axis"},
      {placement(R"({"far_pages": {"caches": ["k"], "tables": [], "first": 0, "shift": 1}})"),
       "must name this case's paged caches, [k_cache, v_cache]"},
  };
  for (const auto& entry : table) EXPECT_TRUE(rejects([&] { validate(entry.first); }, entry.second));
}

TEST(Validation, UnusedMemoryMayHoldAnything) {
  for (const Change& change :
       {element("q", kNaN, 3, 0, 0), element("k_cache", kNaN, 3, 0, 0, 0),
        element("v_cache", kNaN, 0, 1, 0, 0), element("block_table", 1e9, 1, 1),
        input("sinks", tensor(DType::f32, {4}, {0, -kInfinity, 0, 0})),
        input("positions", Tensor::of(DType::i32, {3, 4, 2, -1})), csr({0, 2, 3}, {2, 0, 1, -1}, {1, 3})}) {
    EXPECT_NO_THROW(validate(change));
  }
  EXPECT_NO_THROW(validate([](Case& c) {
    param("window_left", int64_t{1})(c);
    element("v_cache", kNaN, 2, 1, 0, 0)(c);  // key 1, before the first query's window
  }));
}

TEST(Validation, AKernelIsPassedAScalarWithOneAxis) {
  Case c = paged_case();
  c.inputs["v_descale"] = tensor(DType::f32, {}, {0.5});
  c.inputs.at("v_cache").fill(1);
  Backend backend("emu-cuda");
  CaseCheck check(c, operation_named(c.op).contract(backend.contract(c.op).value_or("")));
  EXPECT_EQ(check.first_call().value().inputs.at("v_descale").shape, Shape{1});
  EXPECT_EQ(check.run(backend.kernel_fn()).outcome, Outcome::pass) << check.verdict().detail;
}

TEST(Validation, OnlyEmptyStatesMayHoldNaN) {
  const auto merge = [](double lse) {
    validate([lse](Case& c) {
      c = {.op = "merge_states",
           .inputs = {{"outs", tensor(DType::f32, {1, 1, 1, 2}, {0, kNaN})},
                      {"lses", tensor(DType::f32, {1, 1, 1}, {lse})}}};
    });
  };
  EXPECT_NO_THROW(merge(kInfinity));
  EXPECT_NO_THROW(merge(-kInfinity));
  EXPECT_TRUE(rejects([&] { merge(0); }, "outs[0,0,0,1] is NaN"));
  EXPECT_TRUE(rejects([&] { merge(kNaN); }, "lses[0,0,0] is NaN"));
}

}  // namespace
}  // namespace attncheck::testing
