// What the index builders' outputs are for. These hold for the reference and for every backend.
#include <numeric>

#include "core/cache/kv_indices.h"
#include "core/cache/pad_sequences.h"
#include "harness/generate/batch_spec.h"
#include "harness/generate/shuffle.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

constexpr int64_t kHeadDim = 8;

Tensor random_rows(int64_t count, KeyedRandom random) {
  const Tensor rows = Tensor::zeros(DType::f16, {count, kHeadDim});
  for (int64_t i = 0; i < count; ++i) CopiedRowsSpec{DType::f16, kHeadDim}.fill(rows, i, random[i]);
  return rows.reshaped({count, 1, kHeadDim});
}

// Sequences of tokens, each token with its own key and value, and a cache of pages of one slot that holds
// them.
class Sequences {
 public:
  Sequences(const Tensor& req_to_token, KeyedRandom random)
      : table_(
            Tensor::of(DType::i32, random_order(req_to_token.numel(), random)).reshaped(req_to_token.shape)),
        k_(random_rows(table_.numel(), random("k"))),
        v_(random_rows(table_.numel(), random("v"))) {}

  const Tensor& req_to_token() const { return table_; }

  // The current sequence goes on with the tokens that a row holds in these columns.
  void append(int64_t row, int64_t first, int64_t count) {
    for (int64_t column = first; column < first + count; ++column)
      slots_.push_back(table_.integer(row, column));
  }
  void end_sequence() { ends_.push_back(std::ssize(slots_)); }

  // Decoding through these lists, with NaN in every other slot, against decoding each sequence from a copy.
  void expect_attended_by(KernelUnderTest& attention, const Tensor& kv_indptr, const Tensor& kv_indices) {
    const int64_t batch = std::ssize(ends_) - 1;
    std::vector<int64_t> one_each(batch + 1);
    std::iota(one_each.begin(), one_each.end(), 0);
    Case ragged{.op = "attention",
                .inputs = {{"q", random_rows(batch, KeyedRandom(batch))},
                           {"cu_seqlens_q", Tensor::of(DType::i32, one_each)}}};
    Case listed = ragged;
    for (const auto& [name, rows] : {std::pair{std::string("k"), k_}, {"v", v_}}) {
      const Tensor copy = Tensor::zeros(DType::f16, {std::ssize(slots_), 1, kHeadDim});
      const Tensor cache = Tensor::full(DType::f16, rows.shape, kNaN);
      for (int64_t j = 0; j < std::ssize(slots_); ++j) {
        copy.select(0, j).copy_from(rows.select(0, slots_[j]));
        cache.select(0, slots_[j]).copy_from(rows.select(0, slots_[j]));
      }
      ragged.inputs[name] = copy;
      listed.inputs[name + "_cache"] = cache.reshaped({rows.shape[0], 1, 1, kHeadDim});
    }
    ragged.inputs["cu_seqlens_k"] = Tensor::of(DType::i32, ends_);
    listed.inputs.insert({{"kv_indptr", kv_indptr.clone()},
                          {"kv_indices", kv_indices.clone()},
                          {"kv_last_page_len", Tensor::full(DType::i32, {batch}, 1)}});
    EXPECT_TRUE(attention.same(attention.outputs(listed), attention.outputs(ragged)));
    slots_.clear();
    ends_ = {0};
  }

 private:
  Tensor table_;
  Tensor k_;
  Tensor v_;
  std::vector<int64_t> slots_;
  std::vector<int64_t> ends_{0};
};

TEST(LawsOfIndexBuilders, EachRequestFromKvIndicesAttendsAsItsOwnSequence) {
  KernelUnderTest builder("kv_indices");
  KernelUnderTest attention("attention", "batch-invariant");
  const char* small = R"({"supports": {"batch": {"max": 5}, "lk": {"max": 140}}})";
  for_cases(source_of("kv_indices", {}, small), 12, [&](Case c) {
    const auto a = KvIndicesArgs::read(c.inputs, c.params);
    Sequences sequences(a.req_to_token, KeyedRandom(seed()));
    c.inputs["req_to_token"] = sequences.req_to_token();
    const Tensors lists = builder.outputs(c);
    for (int64_t b = 0; b < a.batch(); ++b) {
      sequences.append(a.req_pool_indices.integer(b), a.starts ? a.starts->integer(b) : 0,
                       a.seq_lens.integer(b));
      sequences.end_sequence();
    }
    sequences.expect_attended_by(attention, lists.at("kv_indptr"), lists.at("kv_indices"));
  });
}

TEST(LawsOfIndexBuilders, EachDraftBranchAttendsAsItsOwnSequence) {
  KernelUnderTest builder("draft_kv_indices");
  KernelUnderTest attention("attention", "batch-invariant");
  const char* small = R"({"supports": {"batch": {"max": 3}, "lk": {"max": 70}, "steps": {"max": 5},
                                       "topk": {"min": 2, "max": 4}, "page_size": [1, 4, 16]}})";
  for_cases(source_of("draft_kv_indices", {}, small), 12, [&](Case c) {
    const auto a = DraftKvIndicesArgs::read(c.inputs, c.params);
    Sequences sequences(a.req_to_token, KeyedRandom(seed()));
    c.inputs["req_to_token"] = sequences.req_to_token();
    const Tensors lists = builder.outputs(c);
    for (int64_t s = 0; s < a.steps; ++s) {
      for (int64_t b = 0; b < a.batch(); ++b) {
        const int64_t length = a.seq_lens.integer(b);
        // A branch starts at the first free column that has the prefix's place in a page, in a page of its
        // own.
        for (int64_t k = 0, first = length; k < a.topk; ++k) {
          sequences.append(a.req_pool_indices.integer(b), 0, length);
          sequences.append(a.req_pool_indices.integer(b), first, s + 1);
          sequences.end_sequence();
          first = round_up(first + a.steps, a.page_size) + length % a.page_size;
        }
      }
      sequences.expect_attended_by(attention, lists.at("kv_indptr").select(0, s),
                                   lists.at("kv_indices").select(0, s));
    }
  });
}

TEST(LawsOfIndexBuilders, PaddingRoundTrips) {
  KernelUnderTest pad("pad_sequences");
  for_cases(pad.source(), 30, [&](const Case& c) {
    const auto a = PadSequencesArgs::read(c.inputs, c.params);
    const Tensors out = pad.outputs(c);
    const Tensor zeros = Tensor::zeros(a.x.dtype, {a.width()});
    int64_t token = 0;
    for (int64_t b = 0; b < a.batch(); ++b) {
      for (int64_t i = 0; i < a.max_len; ++i) {
        const Tensor wanted = out.at("mask").integer(b, i) != 0 ? a.x.select(0, token++) : zeros;
        ASSERT_EQ(first_difference(out.at("padded").select(0, b).select(0, i), wanted), -1) << b << ", " << i;
      }
      ASSERT_EQ(token, a.cu_seqlens.integer(b + 1));
    }
  });
}

}  // namespace
}  // namespace attncheck::testing
