// One request of a batch, on the host: its lengths, and which query sees which key.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/attention/attention.h"
#include "core/attention/chosen.h"

namespace attncheck {

struct KeyRange {
  int64_t begin;
  int64_t end;

  bool holds(int64_t j) const { return begin <= j && j < end; }
};

struct Request {
  const AttentionArgs* args;
  int64_t index;
  int64_t first_token;
  int64_t queries;
  int64_t keys;
  int64_t mask_offset;
  std::shared_ptr<const ChosenBlocks> chosen;  // if the case has that input

  int64_t query_position(int64_t i) const {
    if (args->positions) return args->positions->integer(first_token + i);
    return args->top_left ? i : i + keys - queries;
  }

  int64_t key_position(int64_t j) const {
    return !args->positions || j < keys - queries ? j : query_position(j - (keys - queries));
  }

  // In a row of the mask or the bias: the entries of one query, those of all, and that of query i and key j.
  int64_t mask_stride() const { return args->mask_stride > 0 ? args->mask_stride : keys; }
  int64_t mask_entries() const { return queries * mask_stride(); }
  int64_t pair(int64_t i, int64_t j) const { return mask_offset + i * mask_stride() + j; }

  // By every rule but the bias: `chosen`, the windows, chunks and spans, and the mask or else `causal`.
  bool passes_masks(int64_t i, int64_t j, int64_t head) const {
    if (chosen && !chosen->has(i, head / args->group(), j / args->chosen_block)) return false;
    if (args->chunk > 0 || args->spans) return range(i).holds(j);
    const int64_t ahead = key_position(j) - query_position(i);
    if (args->window_left >= 0 && ahead < -args->window_left) return false;
    if (args->window_right >= 0 && ahead > args->window_right) return false;
    if (args->custom_mask) return args->mask_at(head, pair(i, j));
    return ahead <= 0 || !args->causal;
  }

  // The query head matters only if the mask, the bias or `chosen` differs between heads.
  bool visible(int64_t i, int64_t j, int64_t head = 0) const {
    return passes_masks(i, j, head) && (!args->bias || args->bias_at(head, pair(i, j)) != -kInfinity);
  }
  bool visible_in_some_head(int64_t i, int64_t j) const;

  // Without a mask, a bias, positions or `chosen`, a query sees all of its range.
  bool is_dense() const { return !args->custom_mask && !args->bias && !args->positions && !args->chosen; }

  // Query i sees no key outside this range. Neither of its ends falls as i grows.
  KeyRange range(int64_t i) const;

  // The keys of some sorted blocks of `chosen` that lie `within` a range, with neighbours joined.
  std::vector<KeyRange> keys_of(std::span<const int32_t> blocks, KeyRange within) const;

  // The range of query i, or what `chosen` leaves of it.
  std::vector<KeyRange> runs(int64_t i, int64_t kv_head) const {
    return chosen ? keys_of(chosen->of_query(i, kv_head), range(i)) : std::vector{range(i)};
  }

  bool is_empty_row(int64_t i) const;                // in some head
  bool is_listed(int64_t j, int64_t kv_head) const;  // `chosen`, if any, has its block for some query
  bool is_seen(int64_t j) const;                     // by any query
  bool is_seen(int64_t j, int64_t kv_head) const;    // by any query, in a head that reads this one
};

std::vector<Request> requests_of(const AttentionArgs& args);

}  // namespace attncheck
