#include <fmt/core.h>

#include "bench/counts/subjects.h"

namespace attncheck::bench {
namespace {

// Of 64 requests of 16,384 keys. A key has an fp32 scale, and a head an fp32 weight.
Subject index_logits(bool paged) {
  const IndexShape s{.requests = Requests(64 / kSlices, {1, 16384})};
  const Totals t = totals_of(s.requests, s.page_size);
  return {paged ? "index_logits/paged" : "index_logits/ragged",
          [s, paged] { return paged ? index_logits_case(s) : ragged_index_logits_case(s); },
          kSlices,
          Bound::bytes,
          (t.queries * s.heads + t.keys) * (s.head_dim + 4) + (paged ? t.table_bytes : 0),
          causal_pairs(s.requests) * s.heads * s.head_dim};
}

}  // namespace

std::vector<Subject> indexer_subjects() {
  return {index_logits(/*paged=*/true), index_logits(/*paged=*/false)};
}

}  // namespace attncheck::bench
