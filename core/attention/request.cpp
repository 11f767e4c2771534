#include "core/attention/request.h"

#include <algorithm>

namespace attncheck {

KeyRange Request::range(int64_t i) const {
  if (args->positions) return {0, keys};
  const int64_t position = query_position(i);
  int64_t end = keys;
  if (args->window_right >= 0) end = std::min(end, position + args->window_right + 1);
  if (args->causal && !args->custom_mask) end = std::min(end, position + 1);
  const int64_t begin =
      args->window_left < 0 ? 0 : std::clamp<int64_t>(position - args->window_left, 0, keys);
  return {begin, std::max(begin, end)};
}

bool Request::visible_in_some_head(int64_t i, int64_t j) const {
  for (int64_t head = 0; head < (args->heads_see_alike() ? 1 : args->heads()); ++head) {
    if (visible(i, j, head)) return true;
  }
  return false;
}

bool Request::is_empty_row(int64_t i) const {
  const auto [begin, end] = range(i);
  for (int64_t head = 0; head < (args->heads_see_alike() ? 1 : args->heads()); ++head) {
    int64_t j = begin;
    while (j < end && !visible(i, j, head)) ++j;
    if (j == end) return true;
  }
  return false;
}

bool Request::is_seen(int64_t j) const {
  if (queries == 0) return false;
  if (is_dense()) return j >= range(0).begin && j < range(queries - 1).end;
  for (int64_t i = queries - 1; i >= 0; --i) {
    if (visible_in_some_head(i, j)) return true;
  }
  return false;
}

bool Request::is_seen(int64_t j, int64_t kv_head) const {
  if (args->heads_see_alike()) return is_seen(j);
  for (int64_t n = queries * args->group() - 1; n >= 0; --n) {
    if (visible(n / args->group(), j, kv_head * args->group() + n % args->group())) return true;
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
    mask_offset += requests.back().mask_entries();
  }
  return requests;
}

}  // namespace attncheck
