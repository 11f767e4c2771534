#include <fmt/core.h>

#include "bench/counts/subjects.h"
#include "core/indexer/index_cache.h"
#include "core/microscaling.h"

namespace attncheck::bench {
namespace {

// Of 64 requests of 16,384 keys.
IndexShape decode_shape() { return {.requests = Requests(64 / kSlices, {1, 16384})}; }

// A key has an fp32 scale, and a head an fp32 weight.
Subject index_logits(bool paged) {
  const IndexShape s = decode_shape();
  const Totals t = totals_of(s.requests, s.page_size);
  return {paged ? "index_logits/paged" : "index_logits/ragged",
          [s, paged] { return paged ? index_logits_case(s) : ragged_index_logits_case(s); },
          kSlices,
          Bound::bytes,
          (t.queries * s.heads + t.keys) * (s.head_dim + 4) + (paged ? t.table_bytes : 0),
          causal_pairs(s.requests) * s.heads * s.head_dim};
}

// The same requests with four times the tokens, as in DeepSeek V4. Any byte is two valid codes.
Case mxfp4_logits_case(const IndexShape& s) {
  constexpr int64_t kRatio = 4;
  Case c = index_logits_case(s);
  const auto set_scales = [](const Tensor& scales) {
    for (int64_t b = 0; b < scales.shape[2]; ++b)
      scales.select(2, b).fill(static_cast<double>(e8m0::kBias - b));
  };
  const auto bytes_of = [](Tensor codes, int axis, int64_t count) {
    codes.dtype = DType::u8;
    return codes.slice(axis, 0, count).clone();
  };
  IndexCache cache{{}, s.head_dim, s.page_size, IndexForm::mxfp4};
  cache.bytes = c.inputs["cache"] = bytes_of(c.inputs.at("cache"), 1, s.page_size * cache.key_bytes());
  set_scales(cache.scale_bytes());
  set_scales(c.inputs["q_scale"] = bytes_of(c.inputs.at("q"), 2, cache.blocks()));
  c.inputs["q"] = bytes_of(c.inputs.at("q"), 2, cache.code_width());
  const Tensor& lengths = c.inputs.at("seq_lens");
  for (int64_t b = 0; b < lengths.shape[0]; ++b) lengths.write(lengths.at(b), lengths.real(b) * kRatio);
  c.params["ratio"] = kRatio;
  return c;
}

Case shuffled_logits_case(const IndexShape& s) {
  Case c = index_logits_case(s);
  c.inputs["cache"] =
      IndexCache{c.inputs.at("cache"), s.head_dim, s.page_size}.copy_as(IndexForm::shuffled).bytes;
  c.params["layout"] = std::string("shuffled");
  return c;
}

Subject shuffled_logits() {
  Subject subject = index_logits(/*paged=*/true);
  subject.name = "index_logits/shuffled";
  subject.build = [] { return shuffled_logits_case(decode_shape()); };
  return subject;
}

// A key or a head has half a byte for each number, and a byte for each block.
Subject mxfp4_logits() {
  const IndexShape s = decode_shape();
  const Totals t = totals_of(s.requests, s.page_size);
  const int64_t row_bytes = s.head_dim / 2 + s.head_dim / kMxfp4Block;
  return {"index_logits/mxfp4",
          [s] { return mxfp4_logits_case(s); },
          kSlices,
          Bound::bytes,
          t.queries * s.heads * (row_bytes + 4) + t.keys * row_bytes + t.table_bytes,
          causal_pairs(s.requests) * s.heads * s.head_dim};
}

}  // namespace

std::vector<Subject> indexer_subjects() {
  return {index_logits(/*paged=*/true), index_logits(/*paged=*/false), shuffled_logits(), mxfp4_logits()};
}

}  // namespace attncheck::bench
