#include <fmt/core.h>

#include <algorithm>

#include "bench/counts/attention_forms.h"
#include "bench/counts/subjects.h"

namespace attncheck::bench {
namespace {

Subject attention(const std::string& name, const AttentionShape& s, int slices, Bound bound) {
  const Totals t = totals_of(s.requests, s.page_size);
  return {name,
          [s] { return attention_case(s); },
          slices,
          bound,
          (t.queries * s.heads * 2 + t.keys * s.kv_heads * 2 * size_of(s.cache)) * s.head_dim + t.table_bytes,
          causal_pairs(s.requests) * s.heads * 2 * s.head_dim};
}

// Of 64 requests of 4,096 keys.
Subject decode(int64_t head_dim, DType cache) {
  return attention(fmt::format("decode/{}/{}", head_dim, name_of(cache)),
                   {.requests = Requests(64 / kSlices, {1, 4096}), .head_dim = head_dim, .cache = cache},
                   kSlices, Bound::bytes);
}

// One KV head of a model with 32 query heads.
Subject prefill(int64_t head_dim, int group) {
  return attention(fmt::format("prefill/{}/{}", head_dim, group == 1 ? "mha" : "gqa"),
                   {.requests = {{1024, 1024}}, .heads = group, .kv_heads = 1, .head_dim = head_dim},
                   32 / group, Bound::mmas);
}

// A few scales, or one entry of a page table, cost a whole sector.
constexpr double kMostGatheredBytes = 1.15;

Subject scaled_decode(KvFormat format, DType code_type, DType scale_type) {
  const AttentionShape s{.requests = Requests(64 / kSlices, {1, 4096}), .cache = code_type};
  Subject subject =
      attention("decode/" + kKvFormatNames[static_cast<size_t>(format)], s, kSlices, Bound::bytes);
  subject.build = [=] { return scaled_attention_case(s, format, scale_type); };
  const int64_t rows = 2 * totals_of(s.requests, s.page_size).keys * s.kv_heads;
  subject.bytes += rows * s.head_dim / KvForm{.format = format}.block(s.head_dim) * size_of(scale_type);
  if (format == KvFormat::nvfp4) subject.bytes -= rows * s.head_dim / 2;
  subject.most_bytes = kMostGatheredBytes;
  return subject;
}

// Of a page table, it counts an entry for each block or each page of the request, whichever are fewer.
Subject chosen(const std::string& name, const AttentionShape& s, const ChosenShape& lists, Bound bound) {
  Subject subject{
      name, [=] { return chosen_attention_case(s, lists); }, kSlices, bound, 0, 0, kMostGatheredBytes};
  for (const auto [queries, keys] : s.requests) {
    int64_t most_seen = 0;
    for (int64_t position = keys - queries; position < keys; ++position) {
      const int64_t seen = (lists.entries - 1) * lists.block + position % lists.block + 1;
      most_seen = std::max(most_seen, seen);
      subject.bytes += 2 * s.heads * s.head_dim + 4 * lists.count * lists.entries;
      subject.multiply_adds += seen * s.heads * 2 * s.head_dim;
    }
    subject.bytes += most_seen * s.kv_heads * 2 * s.head_dim * size_of(s.cache) +
                     4 * std::min(lists.entries, ceil_div(keys, s.page_size));
  }
  return subject;
}

// MiniMax M3 has 16 query heads to a KV head, which chooses 16 blocks of 128 keys.
Subject chosen_blocks(const std::string& name, const Requests& requests, int64_t kv_heads, Bound bound) {
  return chosen(name, {.requests = requests, .heads = 16 * kv_heads, .kv_heads = kv_heads, .page_size = 128},
                {kv_heads, 16, 128}, bound);
}

// Qwen4's heads share one list of single keys.
Subject chosen_keys() {
  return chosen("decode/chosen_keys",
                {.requests = Requests(64 / kSlices, {1, 4096}), .heads = 24, .kv_heads = 2, .head_dim = 256},
                {1, 2048, 1}, Bound::bytes);
}

Subject chunked_prefill() {
  constexpr int64_t kChunk = 512;
  const AttentionShape s{.requests = {{2 * kChunk, 2 * kChunk}}, .heads = 4, .kv_heads = 1};
  Subject subject = attention("prefill/chunks", s, 8, Bound::mmas);
  subject.build = [=] {
    Case c = attention_case(s);
    c.params["chunk"] = kChunk;
    return c;
  };
  subject.multiply_adds = causal_pairs(Requests(2, {kChunk, kChunk})) * s.heads * 2 * s.head_dim;
  return subject;
}

}  // namespace

std::vector<Subject> attention_subjects() {
  return {decode(128, DType::bf16),
          decode(128, DType::e4m3fn),
          decode(64, DType::bf16),
          decode(64, DType::e4m3fn),
          prefill(128, 4),
          prefill(128, 1),
          prefill(64, 4),
          prefill(64, 1),
          scaled_decode(KvFormat::token, DType::i8, DType::f32),
          scaled_decode(KvFormat::q8_0, DType::i8, DType::f16),
          scaled_decode(KvFormat::nvfp4, DType::u8, DType::e4m3fn),
          chosen_blocks("decode/chosen_blocks", Requests(64 / kSlices, {1, 4096}), 4, Bound::bytes),
          chosen_keys(),
          chosen_blocks("prefill/chosen_blocks", {{32, 4096}}, 1, Bound::mmas),
          chunked_prefill()};
}

}  // namespace attncheck::bench
