// One request of a batch, on the host: its lengths, and which query sees which key.
#pragma once

#include <vector>

#include "core/attention/attention.h"

namespace attncheck {

struct KeyRange {
  int64_t begin;
  int64_t end;
};

struct Request {
  const AttentionArgs* args;
  int64_t index;
  int64_t first_token;
  int64_t queries;
  int64_t keys;
  int64_t mask_offset;

  int64_t query_position(int64_t i) const {
    return args->positions ? args->positions->integer(first_token + i) : i + keys - queries;
  }

  int64_t key_position(int64_t j) const {
    return j < keys - queries ? j : query_position(j - (keys - queries));
  }

  bool visible(int64_t i, int64_t j) const {
    const int64_t ahead = key_position(j) - query_position(i);
    if (args->window_left >= 0 && ahead < -args->window_left) return false;
    if (args->window_right >= 0 && ahead > args->window_right) return false;
    if (args->custom_mask) return args->custom_mask->integer(mask_offset + i * keys + j) != 0;
    return ahead <= 0 || !args->causal;
  }

  // Without a mask or positions, a query sees all of its range.
  bool is_dense() const { return !args->custom_mask && !args->positions; }

  // Query i sees no key outside this range.
  KeyRange range(int64_t i) const;
  bool is_empty_row(int64_t i) const;
  bool is_seen(int64_t j) const;  // by any query
};

std::vector<Request> requests_of(const AttentionArgs& args);

}  // namespace attncheck
