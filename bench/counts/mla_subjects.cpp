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

}  // namespace

std::vector<Subject> mla_subjects() {
  return {
      mla_decode(16, DType::bf16, Bound::bytes), mla_decode(16, DType::e4m3fn, Bound::bytes),
      mla_decode(128, DType::bf16, Bound::nothing),  // several blocks share each key, through the L2 cache
  };
}

}  // namespace attncheck::bench
