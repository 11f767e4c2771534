// Cascade and context parallelism: their validation, the choice of cascade, and what it and MLA save.
#include <sstream>

#include "core/attention/cascade_attention.h"
#include "core/error.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

// Requests of (2, 11) and (1, 9) that share two pages of 4.
Case cascade_case() {
  return {.op = "cascade_attention",
          .params = {{"common_prefix_len", int64_t{8}}},
          .inputs = {{"q", Tensor::zeros(DType::f16, {3, 4, 8})},
                     {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2, 3})},
                     {"k_cache", Tensor::zeros(DType::f16, {5, 4, 2, 8})},
                     {"v_cache", Tensor::zeros(DType::f16, {5, 4, 2, 8})},
                     {"block_table", tensor(DType::i32, {2, 3}, {4, 0, 1, 4, 0, 2})},
                     {"seq_lens", Tensor::of(DType::i32, {11, 9})}}};
}

// Contexts of 15 and 3 tokens on three ranks, in runs of 2 on pages of 4.
Case dcp_case() {
  return {.op = "dcp_attention",
          .params = {{"interleave", int64_t{2}}},
          .inputs = {{"q", Tensor::zeros(DType::f16, {3, 4, 8})},
                     {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2, 3})},
                     {"k", Tensor::zeros(DType::f16, {3, 2, 8})},
                     {"v", Tensor::zeros(DType::f16, {3, 2, 8})},
                     {"k_cache", Tensor::zeros(DType::f16, {3, 3, 4, 2, 8})},
                     {"v_cache", Tensor::zeros(DType::f16, {3, 3, 4, 2, 8})},
                     {"block_table", tensor(DType::i32, {2, 2}, {2, 0, 1, -1})},
                     {"context_lens", Tensor::of(DType::i32, {15, 3})}}};
}

void validate_path(const Case& c) { operation_named(c.op).validate(c, operation_named(c.op).contract("")); }

::testing::AssertionResult refuses(Case c, const Params& params, const Tensors& inputs,
                                   const std::string& text) {
  for (const auto& [name, value] : params) c.params[name] = value;
  for (const auto& [name, value] : inputs) c.inputs[name] = value;
  return rejects([&] { validate_path(c); }, text);
}

TEST(Cascade, BadInputIsNamed) {
  const Case c = cascade_case();
  validate_path(c);
  const auto prefix = [](int64_t length) { return Params{{"common_prefix_len", length}}; };
  EXPECT_TRUE(refuses(c, prefix(0), {}, "'common_prefix_len' is 0, but must be from 1"));
  EXPECT_TRUE(refuses(c, prefix(6), {}, "must be a multiple of the page size, 4"));
  EXPECT_TRUE(refuses(c, prefix(12), {}, "at most Lk - Lq, and request 0 has 11 keys and 2 queries"));
  EXPECT_TRUE(
      refuses(c, {}, {{"seq_lens", Tensor::of(DType::i32, {11, 8})}}, "request 1 has 8 keys and 1 query"));
  EXPECT_TRUE(refuses(c, {}, {{"block_table", tensor(DType::i32, {2, 3}, {4, 0, 1, 4, 3, 2})}},
                      "block_table[1][1] is 3, but block_table[0][1] is 0: the prefix is not shared"));
  EXPECT_TRUE(refuses(c, {}, {{"k_descale", Tensor::zeros(DType::f32, {2, 2})}}, "must be [1] or [Hk=2]"));
  EXPECT_TRUE(
      refuses(c, {}, {{"alibi_slopes", Tensor::zeros(DType::f32, {4})}}, "unknown input 'alibi_slopes'"));
  EXPECT_TRUE(refuses(c, {{"window_left", int64_t{3}}}, {}, "unknown parameter 'window_left'"));
  EXPECT_TRUE(refuses({.op = c.op, .inputs = c.inputs}, {}, {}, "'common_prefix_len' is missing"));
}

TEST(Dcp, BadInputIsNamed) {
  const Case c = dcp_case();
  const auto contexts = [](int64_t first) {
    return Tensors{{"context_lens", Tensor::of(DType::i64, {first, 3})}};
  };
  EXPECT_TRUE(
      refuses(c, {{"interleave", int64_t{3}}}, {}, "interleave is 3, but must divide the page size, 4"));
  EXPECT_TRUE(refuses(c, {{"interleave", int64_t{0}}}, {}, "must be at least 1"));
  EXPECT_TRUE(refuses(c, {}, contexts(-1), "context_lens[0] is -1"));
  EXPECT_TRUE(refuses(c, {}, contexts(25), "context_lens[0] is 25, but block_table holds 2 pages of 12"));
  EXPECT_TRUE(refuses(c, {}, contexts(int64_t{1} << 62), "block_table holds 2 pages"));
  EXPECT_TRUE(refuses(c, {}, {{"block_table", tensor(DType::i32, {2, 2}, {2, 3, 1, -1})}},
                      "block_table[0][1] is 3, but k_cache has 3 pages"));
  EXPECT_TRUE(refuses(c, {}, {{"k", Tensor::zeros(DType::f16, {4, 2, 8})}}, "must be [T=3,Hk,D]"));
  EXPECT_TRUE(refuses(c, {}, {{"v_cache", Tensor::zeros(DType::f16, {2, 3, 4, 2, 8})}}, "must be [N=3,"));
}

// Token 14 is the third of rank 1's second page, and token 15 would be the fourth.
TEST(Dcp, TokensLieWhereTheManualSays) {
  const Case c = dcp_case();
  EXPECT_TRUE(close({{"local_lens", tensor(DType::i32, {3, 2}, {6, 2, 5, 1, 4, 0})}},
                    {{"local_lens", operation_named(c.op).reference(c).at("local_lens")}}));
  const Tensor& values = c.inputs.at("v_cache");
  values.write(values.at(1, 0, 1, 0, 0), kNaN);
  validate_path(c);
  values.write(values.at(1, 0, 0, 1, 5), kNaN);
  EXPECT_TRUE(refuses(c, {}, {}, "v_cache[1,0,0,1,5] is NaN"));
  Case windowed = c;
  windowed.params["window_left"] = int64_t{0};
  validate_path(windowed);
}

TEST(UseCascade, EachConditionDecides) {
  const CascadeQuestion good{256, std::vector<int64_t>(8, 1), 32, 32, 132};
  EXPECT_TRUE(use_cascade(good));
  const auto with = [&](auto field, const auto& value) {
    CascadeQuestion changed = good;
    changed.*field = value;
    return use_cascade(changed);
  };
  using Q = CascadeQuestion;
  EXPECT_FALSE(with(&Q::common_prefix_len, 255));
  EXPECT_FALSE(with(&Q::query_lens, std::vector<int64_t>(7, 1)));
  for (const auto flag : {&Q::alibi, &Q::sliding_window, &Q::local_attention, &Q::context_parallel})
    EXPECT_FALSE(with(flag, true));
  EXPECT_TRUE(rejects([&] { with(&Q::kv_heads, 5); }, "no multiple of 5 KV heads"));
  EXPECT_TRUE(rejects([&] { with(&Q::multiprocessors, 0); }, "multiprocessors is 0"));
}

// A prefix of 8 tiles takes cascade 8 steps, and flash decoding B * 8 * 8 / 132 of them, rounded up.
TEST(UseCascade, GroupedDecodeMustBeatFlashDecoding) {
  CascadeQuestion batch{1024, std::vector<int64_t>(16, 1), 32, 8, 132};
  EXPECT_FALSE(use_cascade(batch));
  batch.query_lens[3] = 2;
  EXPECT_TRUE(use_cascade(batch));
  batch.query_lens.assign(17, 1);
  EXPECT_TRUE(use_cascade(batch));
}

// Bytes that the kernels copy to shared memory, which are queries, keys and values.
int64_t staged_bytes(const Case& c, const std::string& backend) {
  const ScratchFolder folder;
  save_case(c, folder / "case.safetensors");
  const Ran ran = attncheck({"replay", folder / "case.safetensors", "--backend", backend + ":counters"});
  EXPECT_EQ(ran.status, 0) << ran.output;
  std::istringstream lines(ran.output);
  int64_t total = 0;
  for (std::string line; std::getline(lines, line);) {
    std::string kernel, site;
    int64_t bytes = 0;
    if (std::istringstream(line) >> kernel >> site >> bytes && site.starts_with("stage_rows")) total += bytes;
  }
  return total;
}

TEST(Cascade, TheWholeBatchReadsThePrefixOnce) {
  constexpr int64_t kRowBytes = 32;  // 16 numbers of 16 bits
  Case c = source_of("cascade_attention", {"batch=16", "lq=1", "lk=515", "common_prefix_len=512",
                                           "kv_heads=1", "group=4", "head_dim=16", "unequal_head_dims=false",
                                           "dtype=bf16", "kv_dtype=bf16", "num_splits=1", "padding=false"})
               .generate(0);
  c.placement.clear();
  Case plain = c;
  plain.op = "attention";
  plain.params.erase("common_prefix_len");
  for (const char* backend : {"emu-cuda", "emu-hip"}) {
    EXPECT_EQ(staged_bytes(c, backend), kRowBytes * (2 * (512 + 16 * 3) + 2 * 64));
    EXPECT_EQ(staged_bytes(plain, backend), kRowBytes * (2 * 16 * 515 + 64));
  }
}

TEST(MlaDecode, AnEntryIsReadOnceForBothKeyAndValue) {
  Case c = source_of("mla_decode",
                     {"batch=1", "lq=2", "lk=100", "heads=16", "latent_dim=512", "rope_dim=64", "dtype=bf16",
                      "kv_dtype=bf16", "num_splits=1", "padding=false", "custom_mask=false"})
               .generate(0);
  c.placement.clear();
  for (const char* backend : {"emu-cuda", "emu-hip"})
    EXPECT_EQ(staged_bytes(c, backend), 2 * 576 * (100 + 2 * 16));
}

}  // namespace
}  // namespace attncheck::testing
