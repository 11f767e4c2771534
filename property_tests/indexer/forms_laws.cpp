// Laws that tie MXFP4, shuffled and plain caches, compressed keys, bf16 scores and `expand` to the plain
// forms.
#include <cstring>

#include "core/error.h"
#include "core/indexer/index_logits.h"
#include "core/indexer/topk.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

// Small cases that every backend takes.
CaseSource small_index_cases(const std::string& op, const std::string& supports) {
  return source_of(op, {}, fmt::format(R"({{"supports": {{{}}}}})", supports));
}

const std::string kSmallLogits =
    R"("form": "paged", "heads": {"max": 20}, "head_dim": [32, 128], "lk": {"max": 300}, "lq": {"max": 6}, )";

// Code c of key i goes from [i/16, c/16, i%16, c%16] to [i, c].
Tensor unshuffled_codes(const Tensor& cache, int64_t head_dim) {
  Tensor plain = cache.clone();
  for (int64_t page = 0; page < cache.shape[0]; ++page) {
    for (int64_t i = 0; i < cache.shape[1] / (head_dim + 4); ++i) {
      for (int64_t c = 0; c < head_dim; ++c)
        *plain.at(page, i * head_dim + c) =
            *cache.at(page, ((i / 16 * (head_dim / 16) + c / 16) * 16 + i % 16) * 16 + c % 16);
    }
  }
  return plain;
}

TEST(LawsOfIndexLogits, AShuffledCacheGivesThePlainOnesLogits) {
  KernelUnderTest subject("index_logits");
  for_cases(small_index_cases("index_logits", kSmallLogits + R"("layout": "shuffled")"), 6,
            [&](const Case& c) {
              Case plain = c;
              plain.params.erase("layout");
              plain.inputs["cache"] = unshuffled_codes(c.inputs.at("cache"), c.inputs.at("q").shape[2]);
              EXPECT_TRUE(subject.same(subject.outputs(c), subject.outputs(plain)));
            });
}

TEST(LawsOfIndexLogits, AbsentWeightsAreOnes) {
  KernelUnderTest subject("index_logits");
  const std::string forms =
      R"("weights_dtype": "none", "mxfp4": "any", "plain_cache": "any", "ratio": "any")";
  for_cases(small_index_cases("index_logits", kSmallLogits + forms), 6, [&](const Case& c) {
    Case weighted = c;
    const Shape& q = c.inputs.at("q").shape;
    weighted.inputs["weights"] = Tensor::full(DType::bf16, {q[0], q[1]}, 1);
    EXPECT_TRUE(subject.same(subject.outputs(c), subject.outputs(weighted)));
  });
}

// Each row becomes a request of its own, which has just the keys that the row sees.
TEST(LawsOfIndexLogits, ARowOfCompressedKeysSeesItsWholeGroups) {
  KernelUnderTest subject("index_logits");
  const std::string forms = R"("ratio": [2, 3, 4], "padding": false, "mxfp4": "any", "plain_cache": "any")";
  for_cases(small_index_cases("index_logits", kSmallLogits + forms), 8, [&](const Case& c) {
    const int64_t ratio = std::get<int64_t>(c.params.at("ratio"));
    const Tensor& offsets = c.inputs.at("cu_seqlens_q");
    const Tensor& table = c.inputs.at("block_table");
    const Tensor tables = Tensor::zeros(table.dtype, {c.inputs.at("q").shape[0], table.shape[1]});
    std::vector<int64_t> starts{0}, lengths;
    for (int64_t b = 0; b < table.shape[0]; ++b) {
      for (int64_t t = offsets.integer(b); t < offsets.integer(b + 1); ++t) {
        const int64_t tokens = c.inputs.at("seq_lens").integer(b) - (offsets.integer(b + 1) - 1 - t);
        tables.select(0, t).copy_from(table.select(0, b));
        lengths.push_back(std::max<int64_t>(tokens, 0) / ratio);
        starts.push_back(t + 1);
      }
    }
    Case rows{c.op, {}, c.inputs};
    rows.inputs["block_table"] = tables;
    rows.inputs["seq_lens"] = Tensor::of(table.dtype, lengths);
    rows.inputs["cu_seqlens_q"] = Tensor::of(table.dtype, starts);
    EXPECT_TRUE(subject.same(subject.outputs(c), subject.outputs(rows)));
  });
}

TEST(LawsOfTopk, ScoresInBf16AreChosenAsInFp32) {
  KernelUnderTest topk("topk");
  for_cases(small_index_cases("topk", R"("dtype": "bf16", "tokens": {"max": 3}, "length": {"max": 24000})"),
            10, [&](const Case& c) {
              const Tensor& narrow = c.inputs.at("logits");
              Case wide = c;
              const Tensor logits = wide.inputs["logits"] = Tensor::zeros(DType::f32, narrow.shape);
              std::vector<double> row(narrow.shape[1]);
              for (int64_t t = 0; t < narrow.shape[0]; ++t) {
                narrow.read_row(narrow.at(t), row.data());
                logits.write_row(logits.at(t), row.data());
              }
              EXPECT_TRUE(topk.same(topk.outputs(c), topk.outputs(wide)));
            });
}

TEST(LawsOfTopk, ExpandListsTheTokensOfThePlainChoice) {
  KernelUnderTest topk("topk");
  const std::string supports =
      R"("expand": [2, 3, 16], "short_windows": "any", "transform": "none", "k": {"max": 70}, "length": {"max": 300})";
  for_cases(small_index_cases("topk", supports), 10, [&](const Case& c) {
    const TopkArgs a = TopkArgs::read(c.inputs, c.params);
    Case plain{c.op, {{"k", a.k}}, c.inputs};
    plain.inputs.erase("positions");
    const Tensor places = topk.outputs(plain).at("indices");
    const Tensor indices = topk.outputs(c).at("indices");
    for (int64_t row = 0; row < a.tokens(); ++row) {
      std::vector<int64_t> tokens;
      for (int64_t i = 0; i < a.k * a.expand && places.integer(row, i / a.expand) >= 0; ++i)
        tokens.push_back(places.integer(row, i / a.expand) * a.expand + i % a.expand);
      const int64_t position = a.positions->integer(row);
      for (int64_t token = (position + 1) / a.expand * a.expand; token <= position; ++token)
        tokens.push_back(token);
      tokens.resize(a.k * a.expand + a.expand - 1, -1);
      ASSERT_EQ(first_difference(indices.select(0, row), Tensor::of(DType::i32, tokens)), -1)
          << "row " << row;
    }
  });
}

// As many blocks as `block_scores` may force, and more than k of them.
TEST(LawsOfTopk, InfiniteScoresComeFirst) {
  constexpr int64_t kLength = 9000;
  KernelUnderTest topk("topk");
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor logits = Tensor::full(dtype, {1, kLength}, 3e38);
    logits.slice(1, 0, 2).fill(kInfinity);
    logits.slice(1, kLength - 3, kLength).fill(kInfinity);
    const auto chosen = [&](int64_t k) {
      const Case c{"topk", {{"k", k}}, {{"logits", logits}, {"lengths", Tensor::of(DType::i32, {kLength})}}};
      return topk.outputs(c).at("indices").select(0, 0);
    };
    EXPECT_EQ(first_difference(chosen(3), Tensor::of(DType::i32, {0, 1, kLength - 3})), -1);
    EXPECT_EQ(
        first_difference(chosen(6), Tensor::of(DType::i32, {0, 1, 2, kLength - 3, kLength - 2, kLength - 1})),
        -1);
  }
}

TEST(LawsOfIndexCache, AShuffledWriteStoresThePlainOnesBytes) {
  KernelUnderTest writer("write_index_cache");
  for_cases(small_index_cases("write_index_cache", R"("layout": "shuffled", "tokens": {"max": 40})"), 6,
            [&](const Case& c) {
              const int64_t head_dim = c.inputs.at("k").shape[1];
              Case plain = c;
              plain.params.erase("layout");
              plain.inputs["cache"] = unshuffled_codes(c.inputs.at("cache"), head_dim);
              EXPECT_EQ(first_difference(unshuffled_codes(writer.outputs(c).at("cache"), head_dim),
                                         writer.outputs(plain).at("cache")),
                        -1);
            });
}

TEST(LawsOfIndexCache, AnMxfp4CacheHoldsWhatQuantizeGives) {
  KernelUnderTest writer("write_index_cache");
  KernelUnderTest quantizer("quantize");
  const std::string supports =
      R"("mxfp4": true, "padding": false, "extra_rows": false, "tokens": {"max": 40})";
  for_cases(small_index_cases("write_index_cache", supports), 10, [&](const Case& c) {
    const Tensor& k = c.inputs.at("k");
    const Tensor cache = writer.outputs(c).at("cache");
    const Tensors quantized = quantizer.outputs({"quantize", c.params, {{"x", k}}});
    const int64_t codes = k.shape[1] / 2;
    const int64_t scales = k.shape[1] / 32;
    const int64_t page_size = cache.shape[1] / (codes + scales);
    for (int64_t t = 0; t < k.shape[0]; ++t) {
      const int64_t page = c.inputs.at("slot_mapping").integer(t) / page_size;
      const int64_t i = c.inputs.at("slot_mapping").integer(t) % page_size;
      EXPECT_EQ(std::memcmp(cache.at(page, i * codes), quantized.at("codes").at(t), codes), 0);
      EXPECT_EQ(
          std::memcmp(cache.at(page, page_size * codes + i * scales), quantized.at("scales").at(t), scales),
          0);
    }
  });
}

}  // namespace
}  // namespace attncheck::testing
