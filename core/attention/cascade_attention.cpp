#include "core/attention/cascade_attention.h"

#include <algorithm>

#include "core/attention/request.h"
#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

CascadeArgs CascadeArgs::read(const Tensors& inputs, const Params& params) {
  const Names names{"common_prefix_len", "scale", "softcap", "layout", "out_dtype", "num_splits"};
  Arguments in(inputs, params, kCascadeInputs, names);
  in.tensor("block_table", kIndexTypes, {{"B"}, {"W"}});  // or attention would offer its other forms of keys
  in.require("common_prefix_len");
  CascadeArgs a;
  a.common_prefix_len = in.integer("common_prefix_len", 0);
  expect_size("parameter 'common_prefix_len'", a.common_prefix_len, 1, limits::kTokens);
  a.whole = AttentionArgs::read_causal(inputs, params, in.filled(), names);
  if (a.common_prefix_len % a.whole.paging.page_size != 0) {
    reject("common_prefix_len is {}, but must be a multiple of the page size, {}", a.common_prefix_len,
           a.whole.paging.page_size);
  }
  for (const auto& [name, tensor] : inputs) {
    if (name.ends_with("_descale") && tensor.rank() > 1) {
      reject("{} has shape {}, but must be [1] or [Hk={}]: all requests share one pass over the prefix", name,
             to_string(tensor.shape), a.whole.kv_heads());
    }
  }
  return a;
}

void CascadeArgs::check_values() const {
  const Paging& paging = whole.paging;
  expect_offsets(whole.cu_seqlens_q, whole.tokens(), "q");
  paging.check_values(whole.k.name);
  for (const Request& request : requests_of(whole)) {
    if (common_prefix_len > request.keys - request.queries) {
      reject("common_prefix_len is {}, but must be at most Lk - Lq, and request {} has {} and {}",
             common_prefix_len, request.index, count_of(request.keys, "key"),
             count_of(request.queries, "query", "queries"));
    }
    for (int64_t i = 0; i < prefix_pages(); ++i) {
      if (paging.page(request.index, i) == paging.page(0, i)) continue;
      reject(
          "block_table[{0}][{1}] is {2}, but block_table[0][{1}] is {3}: the prefix is not shared, though "
          "common_prefix_len is {4}",
          request.index, i, paging.page(request.index, i), paging.page(0, i), common_prefix_len);
    }
  }
  whole.check_values();
}

bool use_cascade(const CascadeQuestion& batch) {
  constexpr int64_t kLeastPrefix = 256;
  constexpr int64_t kLeastRequests = 8;
  constexpr int64_t kTile = 128;  // of queries and of keys, in the model of a flash kernel below

  const int64_t requests = std::ssize(batch.query_lens);
  expect_size("common_prefix_len", batch.common_prefix_len, 0, limits::kTokens);
  expect_size("the number of requests", requests, 0, limits::kRequests);
  expect_size("the number of query heads", batch.heads, 1, limits::kHeads);
  expect_size("the number of KV heads", batch.kv_heads, 1, limits::kHeads);
  expect_size("the number of multiprocessors", batch.multiprocessors, 1, INT32_MAX);
  if (batch.heads % batch.kv_heads != 0)
    reject("{} query heads are no multiple of {} KV heads", batch.heads, batch.kv_heads);

  if (batch.common_prefix_len < kLeastPrefix || batch.alibi || batch.sliding_window ||
      batch.local_attention || requests < kLeastRequests || batch.context_parallel)
    return false;
  const int64_t group = batch.heads / batch.kv_heads;
  const bool decodes = std::ranges::all_of(batch.query_lens, [](int64_t queries) { return queries == 1; });
  if (group == 1 || !decodes) return true;

  // Both in the time of one tile. Only the rival, flash decoding, splits the prefix among multiprocessors.
  const int64_t prefix_tiles = ceil_div(batch.common_prefix_len, kTile);
  const int64_t cascade =
      ceil_div(batch.heads * ceil_div(requests, kTile), batch.multiprocessors) * prefix_tiles;
  const int64_t flash_decoding =
      ceil_div(requests * batch.kv_heads * ceil_div(group, kTile) * prefix_tiles, batch.multiprocessors);
  return cascade < flash_decoding;
}

}  // namespace attncheck
