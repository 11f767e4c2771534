// Laws of the top-k, the logits and the whole indexer. They hold for the reference and for every backend.
#include <algorithm>

#include "core/indexer/indexer.h"
#include "core/indexer/topk.h"
#include "core/keyed_random.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

Tensor normal(DType dtype, const Shape& shape, KeyedRandom random) {
  std::vector<double> values(checked_bytes(DType::u8, shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = random[i].normal();
  return tensor(dtype, shape, values);
}

TEST(LawsOfTopk, ALargerKKeepsTheScoresOfASmallerOne) {
  KernelUnderTest topk("topk");
  for_cases(topk.source({"transform=none", "long_rows=false", "expand=1"}), 12, [&](Case c) {
    const TopkArgs args = TopkArgs::read(c.inputs, c.params);
    const Tensor fewer = topk.outputs(c).at("indices");
    c.params["k"] = args.k + 7;
    const Tensor more = topk.outputs(c).at("indices");
    for (int64_t row = 0; row < args.tokens(); ++row) {
      const std::vector<double> window = args.window(row);
      const auto best = [&](const Tensor& indices) {
        std::vector<double> scores;
        for (int64_t i = 0; i < std::min(indices.shape[1], std::ssize(window)); ++i)
          scores.push_back(window.at(indices.integer(row, i)));
        std::ranges::sort(scores, std::greater<>());
        scores.resize(std::min(args.k, std::ssize(window)));
        return scores;
      };
      ASSERT_EQ(best(fewer), best(more)) << "row " << row;
    }
  });
}

// An evenly spaced sample sees only high scores in the first row, and none in the second.
TEST(LawsOfTopk, HighScoresAtAFixedPeriodAreAllFound) {
  constexpr int64_t kLength = 65536;
  const Tensor logits = normal(DType::f32, {2, kLength}, KeyedRandom(seed()));
  for (int64_t j = 0; j < kLength; ++j) {
    if (const int64_t row = j / 64 % 2; j % 64 < 8) logits.write(logits.at(row, j), logits.real(row, j) + 20);
  }
  const Case c{"topk",
               {{"k", int64_t{2048}}},
               {{"logits", logits}, {"lengths", Tensor::full(DType::i32, {2}, kLength)}}};
  KernelUnderTest topk("topk");
  EXPECT_TRUE(topk.same(topk.outputs(c), operation_named("topk").reference(c)));
}

// Row i has 6,143 + i equal scores above the rest: around the size of our shortlist, and around k.
TEST(LawsOfTopk, TiesThatJustFillABufferAreAllRanked) {
  constexpr int64_t kLength = 20001;  // so that the rows differ in alignment
  const Tensor logits = Tensor::full(DType::f32, {3, kLength}, -1);
  for (int64_t row = 0; row < 3; ++row) {
    for (int64_t i = 0; i < 6143 + row; ++i) logits.write(logits.at(row, kLength - 1 - 3 * i), 1);
  }
  KernelUnderTest topk("topk");
  for (const int64_t k : {2048, 6144}) {
    const Case c{
        "topk", {{"k", k}}, {{"logits", logits}, {"lengths", Tensor::full(DType::i32, {3}, kLength)}}};
    EXPECT_TRUE(topk.same(topk.outputs(c), operation_named("topk").reference(c))) << k;
  }
}

TEST(LawsOfIndexLogits, PagedAndRaggedKeysGiveTheSameLogits) {
  KernelUnderTest subject("index_logits");
  for_cases(subject.source({"form=paged", "batch=1", "padding=false", "long_context=false", "mxfp4=false",
                            "plain_cache=false", "layout=plain", "out_dtype=f32"}),
            10, [&](const Case& c) {
              const IndexLogitsArgs args = IndexLogitsArgs::read(c.inputs, c.params);
              const int64_t keys = args.paged->keys(0);
              const Tensor k = Tensor::zeros(args.q.dtype, {args.columns(), args.head_dim()});
              const Tensor k_scale = Tensor::zeros(DType::f32, {args.columns()});
              for (int64_t j = 0; j < keys; ++j) {
                const Slot slot = args.locate(0, j);
                k.select(0, j).copy_from(args.keys.codes.select(0, slot.page).select(0, slot.offset));
                k_scale.write(k_scale.at(j), args.keys.scale(slot));
              }
              std::vector<int64_t> ke;
              for (const KeyWindow& window : args.windows()) ke.push_back(window.end);
              const Case ragged{c.op,
                                {},
                                {{"q", args.q},
                                 {"weights", args.weights.clone()},
                                 {"k", k},
                                 {"k_scale", k_scale},
                                 {"ks", Tensor::zeros(DType::i32, {args.tokens()})},
                                 {"ke", Tensor::of(DType::i32, ke)}}};
              EXPECT_TRUE(subject.same(subject.outputs(c), subject.outputs(ragged)));
            });
}

// Our logits do not depend on the form, and our ties go to the lowest key, so even near-ties agree.
TEST(LawsOfIndexer, AllFormsChooseTheSameKeys) {
  KernelUnderTest subject("indexer");
  for_cases(
      subject.source({"form=paged", "chunk_rows=0", "long_context=false", "hidden_dim=64", "latent_dim=32"}),
      10, [&](Case c, int64_t index) {
        const Tensors paged = subject.outputs(c);
        int64_t turn = 4 * index;  // one for each form of each case
        for (const char* form : {"paged", "ragged", "zigzag", "round_robin"}) {
          c.params["form"] = form;
          c.params["ranks"] = 1 + ++turn % 5;
          c.params["chunk_rows"] = form == std::string("paged") ? 3 : turn % 3 * 2;
          EXPECT_TRUE(subject.same(paged, subject.outputs(c))) << form;
        }
      });
}

TEST(LawsOfIndexer, ThenSparseMlaEqualsDenseMlaWhenKCoversTheContext) {
  constexpr int64_t kLatent = 64;
  constexpr int64_t kEntry = kLatent + 32;
  KernelUnderTest indexer("indexer");
  KernelUnderTest sparse("sparse_mla");
  KernelUnderTest dense("mla_decode");
  for_cases(
      indexer.source({"keys_only=true", "k=96", "padding=false", "hidden_dim=64", "latent_dim=32"}), 8,
      [&](const Case& c) {
        const IndexerArgs args = IndexerArgs::read(c.inputs, c.params);
        const Paging& paging = args.requests.paging;
        const Tensor slots = indexer.outputs(c).at("indices").clone();
        const std::vector<KeyWindow> windows = args.windows();
        for (int64_t t = 0; t < args.tokens(); ++t) {
          for (int64_t i = 0; i < args.k && slots.integer(t, i) >= 0; ++i) {
            const Slot slot = paging.locate(windows[t].request, slots.integer(t, i));
            slots.write(slots.at(t, i), static_cast<double>(slot.page * paging.page_size + slot.offset));
          }
        }
        Case listed{
            "sparse_mla",
            {{"scale", 0.2}, {"latent_dim", kLatent}},
            {{"q", normal(DType::bf16, {args.tokens(), 2, kEntry}, KeyedRandom(1))},
             {"kv_cache", normal(DType::bf16, {paging.pages, paging.page_size, kEntry}, KeyedRandom(2))}}};
        Case whole = listed;
        whole.op = "mla_decode";
        for (const char* name : {"cu_seqlens_q", "block_table", "seq_lens"})
          whole.inputs[name] = c.inputs.at(name);
        listed.inputs["indices"] = slots;
        const Tensors result = sparse.outputs(listed);
        if (dense.is_reference()) {
          EXPECT_TRUE(close(dense.outputs(whole), result));
        } else {  // a kernel's result is held to the dense operation's bound
          const Verdict verdict = CaseCheck(whole, dense.source().contract).judge(result);
          EXPECT_FALSE(verdict.failed()) << verdict.detail;
        }
      });
}

}  // namespace
}  // namespace attncheck::testing
