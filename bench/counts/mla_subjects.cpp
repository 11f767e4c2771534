#include <fmt/core.h>

#include "bench/counts/subjects.h"

namespace attncheck::bench {
namespace {

// Of 128 requests of 4,096 keys.
Subject mla_decode(int64_t heads, DType cache, Bound bound) {
  const MlaShape s{.requests = Requests(128 / kSlices, {1, 4096}), .heads = heads, .cache = cache};
  const Totals t = totals_of(s.requests, s.page_size);
  const int64_t width = s.latent_dim + s.rope_dim;
  return {fmt::format("mla_decode/{}/{}", heads, name_of(cache)),
          [s] { return mla_decode_case(s); },
          kSlices,
          bound,
          (t.queries * heads * 2 + t.keys * size_of(s.cache)) * width + t.table_bytes,
          causal_pairs(s.requests) * heads * (width + s.latent_dim)};
}

// Of 128 requests of 9,000 keys. The window starts inside a page and a tile.
Subject windowed_mla_decode() {
  constexpr int64_t kSeen = 4096;
  const MlaShape s{.requests = Requests(128 / kSlices, {1, 9000}), .window_left = kSeen - 1};
  const Totals t = totals_of(Requests(s.requests.size(), {1, kSeen}), s.page_size);
  const int64_t width = s.latent_dim + s.rope_dim;
  return {"mla_decode/window",
          [s] { return mla_decode_case(s); },
          kSlices,
          Bound::bytes,
          (t.queries * s.heads + t.keys) * 2 * width + t.table_bytes,
          t.keys * s.heads * (width + s.latent_dim)};
}

// Of 256 tokens with 32 heads, which fill a block. A scattered entry fills its first and last sectors only in
// part.
Subject sparse_mla(const std::vector<SparseShape::List>& lists, Bound bound) {
  const SparseShape s{256 / kSlices, lists, 32};
  Names formats;
  int64_t bytes = s.heads * s.head_dim() * 2;
  for (const SparseShape::List& list : lists) {
    formats.push_back(name_of(list.format));
    bytes += list.topk * (list.entry().bytes() + 4);
  }
  return {.name = "sparse_mla/" + join(formats, "+"),
          .build = [s] { return sparse_mla_case(s); },
          .slices = kSlices,
          .bound = bound,
          .bytes = s.tokens * bytes,
          .multiply_adds = s.tokens * s.keys() * s.heads * (s.head_dim() + lists[0].entry().latent_dim),
          .most_bytes = 1.15};
}

}  // namespace

std::vector<Subject> mla_subjects() {
  using enum CacheFormat;
  return {
      mla_decode(16, DType::bf16, Bound::bytes),
      mla_decode(16, DType::e4m3fn, Bound::bytes),
      mla_decode(128, DType::bf16, Bound::nothing),  // several blocks share each key, through the L2 cache
      windowed_mla_decode(),
      sparse_mla({{v4, 1024}}, Bound::bytes),
      sparse_mla({{v41, 1024}}, Bound::bytes),
      sparse_mla({{v4, 128}, {v4, 1024}}, Bound::bytes),
      // On AMD, each of the output's stores fills only half a sector, and that weighs more beside these
      // lists.
      sparse_mla({{v32, 2048}}, Bound::reads),
      sparse_mla({{v41_fp4, 1024}}, Bound::reads),
      sparse_mla({{v41, 128}, {v41_fp4, 1024}}, Bound::reads),
  };
}

}  // namespace attncheck::bench
