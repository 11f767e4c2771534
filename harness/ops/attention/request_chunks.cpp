// Cuts one request into calls, as chunked prefill and decode do.
#include <algorithm>

#include "core/attention/request.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/chunks.h"

namespace attncheck {
namespace {

// Whether these queries, as a request with only the first `keys` keys, see the same keys at the same
// distances.
bool keeps_meaning(const Request& whole, RowRange rows, int64_t keys) {
  const AttentionArgs& args = *whole.args;
  const Request piece{&args, whole.index, whole.first_token + rows.begin, rows.end - rows.begin, keys, 0};
  if (args.positions && piece.queries > keys) return false;
  const bool uses_distances = (args.causal && !args.custom_mask) || args.window_left >= 0 ||
                              args.window_right >= 0 || args.alibi_slopes || args.chunk > 0 || args.spans;
  if (uses_distances && piece.query_position(0) != whole.query_position(rows.begin)) return false;
  for (int64_t j = 0; uses_distances && args.positions && j < keys; ++j) {
    if (piece.key_position(j) != whole.key_position(j)) return false;
  }
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    // A list may name only blocks that the request has.
    for (int64_t list = 0; whole.chosen && list < args.chosen->shape[1]; ++list) {
      const std::span<const int32_t> blocks = whole.chosen->of_query(i, list);
      if (!blocks.empty() && blocks.back() * args.chosen_block >= keys) return false;
    }
    const KeyRange range = whole.range(i);
    for (int64_t j = std::max(keys, range.begin); j < range.end; ++j) {
      if (whole.visible_in_some_head(i, j)) return false;
    }
  }
  return true;
}

// Of a mask or a bias, whose last axis holds Lq rows of Lk entries. Rows that have a stride keep it.
Tensor cut_pairs(const Tensor& pairs, const Request& whole, RowRange rows, int64_t keys) {
  const int axis = pairs.rank() - 1;
  if (const int64_t stride = whole.args->mask_stride; stride > 0)
    return pairs.slice(axis, rows.begin * stride, rows.end * stride).clone();
  Shape shape = pairs.shape;
  shape.back() = (rows.end - rows.begin) * keys;
  Tensor cut = Tensor::zeros(pairs.dtype, shape);
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    cut.slice(axis, (i - rows.begin) * keys, (i - rows.begin + 1) * keys)
        .copy_from(pairs.slice(axis, i * whole.keys, i * whole.keys + keys));
  }
  return cut;
}

// `alone` is a case of just that request. A paged cache stays whole.
Case piece_of(const Case& alone, const Request& whole, RowRange rows, int64_t keys) {
  const Paging& paging = whole.args->paging;
  const int64_t pages = ceil_div(keys, paging.page_size);
  Case piece{alone.op, alone.params, alone.inputs};
  for (auto& [name, tensor] : piece.inputs) {
    if (contains({"q", "q_nope", "q_rope", "positions", "chosen"}, name))
      tensor = tensor.slice(0, rows.begin, rows.end).clone();
    if (contains({"k", "v", "kv_indices"}, name)) tensor = tensor.slice(0, 0, pages).clone();
    if (name == "custom_mask" || name == "bias") tensor = cut_pairs(tensor, whole, rows, keys);
    if (name == "cu_seqlens_q") tensor = Tensor::of(tensor.dtype, {0, rows.end - rows.begin});
    if (name == "cu_seqlens_k" || name == "kv_indptr") tensor = Tensor::of(tensor.dtype, {0, pages});
    if (name == "seq_lens") tensor = Tensor::of(tensor.dtype, {keys});
    if (name == "kv_last_page_len")
      tensor = Tensor::of(tensor.dtype, {keys - (pages - 1) * paging.page_size});
  }
  return piece;
}

}  // namespace

// The request with the most keys has the most tiles and splits. A piece has the keys up to its last query's
// own. If its queries see later ones it has all keys, and if that would move them it is left out.
Chunks request_chunks(const Case& c, const AttentionArgs& args, int64_t seed) {
  std::vector<Request> requests = requests_of(args);
  std::erase_if(requests, [](const Request& request) { return request.queries < 2; });
  if (requests.empty()) return {};
  const Request whole = std::ranges::max(requests, {}, &Request::keys);
  const Case alone = select_requests(c, args, {whole.index});
  Chunks chunks;
  if (args.batch() > 1) chunks.whole = {alone, whole.first_token};
  const int64_t cached = args.top_left ? 0 : whole.keys - whole.queries;
  for (const RowRange rows : cut_rows(whole.queries, cached, seed)) {
    for (const int64_t keys : {std::min(cached + rows.end, whole.keys), whole.keys}) {
      if (keys <= 0) break;
      if (!keeps_meaning(whole, rows, keys)) continue;
      chunks.pieces.push_back({piece_of(alone, whole, rows, keys), rows.begin});
      break;
    }
  }
  return chunks;
}

}  // namespace attncheck
