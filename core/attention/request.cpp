#include "core/attention/request.h"

#include <algorithm>

namespace attncheck {

KeyRange Request::range(int64_t i) const {
  if (args->positions) return {0, keys};
  const int64_t position = query_position(i);
  int64_t end = keys;
  if (args->window_right >= 0) end = std::min(end, position + args->window_right + 1);
  if (args->causal && !args->custom_mask) end = std::min(end, position + 1);
  int64_t begin = args->window_left < 0 ? 0 : position - args->window_left;
  if (args->chunk > 0) {
    if (position < 0) return {0, 0};
    const int64_t own = position / args->chunk;
    begin = std::max(begin, (own - args->chunks_back) * args->chunk);
    end = std::min(end, (own + 1) * args->chunk);
  }
  // Each of these intervals holds the query's own position, so their union is an interval.
  for (int64_t n = 0; args->spans && n < args->spans->shape[1]; ++n) {
    const int64_t first = args->spans->integer(index, n, 0);
    const int64_t last = args->spans->integer(index, n, 1);
    if (last <= first || position < first || position > last) continue;
    begin = std::min(begin, first);
    end = std::max(end, std::min(last, keys - 1) + 1);
  }
  begin = std::clamp<int64_t>(begin, 0, keys);
  return {begin, std::max(begin, end)};
}

std::vector<KeyRange> Request::keys_of(std::span<const int32_t> blocks, KeyRange within) const {
  std::vector<KeyRange> joined;
  for (const int64_t block : blocks) {
    const int64_t begin = std::max(within.begin, block * args->chosen_block);
    const int64_t end = std::min(within.end, (block + 1) * args->chosen_block);
    if (begin >= end) continue;
    if (joined.empty() || joined.back().end < begin) joined.push_back({begin, end});
    joined.back().end = end;
  }
  return joined;
}

bool Request::visible_in_some_head(int64_t i, int64_t j) const {
  for (int64_t head = 0; head < (args->heads_see_alike() ? 1 : args->heads()); ++head) {
    if (visible(i, j, head)) return true;
  }
  return false;
}

bool Request::is_empty_row(int64_t i) const {
  for (int64_t head = 0; head < (args->heads_see_alike() ? 1 : args->heads()); ++head) {
    const auto has_visible_key = [&](KeyRange run) {
      while (run.begin < run.end && !visible(i, run.begin, head)) ++run.begin;
      return run.begin < run.end;
    };
    if (std::ranges::none_of(runs(i, head / args->group()), has_visible_key)) return true;
  }
  return false;
}

bool Request::is_listed(int64_t j, int64_t kv_head) const {
  return !chosen || std::ranges::binary_search(chosen->of_any_query(kv_head), j / args->chosen_block);
}

bool Request::is_seen(int64_t j) const {
  if (queries == 0) return false;
  if (args->has_head_lists()) {
    int64_t kv_head = 0;
    while (kv_head < args->kv_heads() && !is_seen(j, kv_head)) ++kv_head;
    return kv_head < args->kv_heads();
  }
  if (!is_listed(j, 0)) return false;
  if (is_dense()) return j >= range(0).begin && j < range(queries - 1).end;
  for (int64_t i = queries - 1; i >= 0; --i) {
    if (visible_in_some_head(i, j)) return true;
  }
  return false;
}

bool Request::is_seen(int64_t j, int64_t kv_head) const {
  if (args->heads_see_alike()) return is_seen(j);
  if (!is_listed(j, kv_head)) return false;
  const int64_t heads = args->has_head_mask() || args->has_head_bias() ? args->group() : 1;
  for (int64_t n = queries * heads - 1; n >= 0; --n) {
    if (visible(n / heads, j, kv_head * args->group() + n % heads)) return true;
  }
  return false;
}

std::vector<Request> requests_of(const AttentionArgs& args) {
  std::vector<Request> requests;
  int64_t mask_offset = 0;
  for (int64_t b = 0; b < args.batch(); ++b) {
    const int64_t first = args.cu_seqlens_q.integer(b);
    requests.push_back(
        {&args, b, first, args.cu_seqlens_q.integer(b + 1) - first, args.paging.keys(b), mask_offset});
    Request& request = requests.back();
    if (args.chosen)
      request.chosen = std::make_shared<ChosenBlocks>(args.chosen->slice(0, first, first + request.queries));
    mask_offset += request.mask_entries();
  }
  return requests;
}

}  // namespace attncheck
