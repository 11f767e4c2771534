// Chunks, spans and chosen blocks: the rules that follow a request's windows and mask.
#pragma once

#include <algorithm>

#include "core/attention/request.h"
#include "faults/models/kernels.h"

namespace attncheck::faults {

class KeyRules {
 public:
  // The rules for one query and head, on the keys' numbers.
  struct Row {
    KeyRange chunks{0, INT64_MAX};
    KeyRange spans{0, 0};  // those that hold the query overlap in it, so together they are one range
    int64_t block = 0;     // or 0 if no list is given
    std::vector<bool> chosen;

    bool admits(int64_t j, bool passes_masks) const {
      if (block > 0 && !chosen[j / block]) return false;
      return (passes_masks && j >= chunks.begin && j < chunks.end) || (j >= spans.begin && j < spans.end);
    }
  };

  KeyRules(const Call& call, const Request& request)
      : call_(call),
        request_(request),
        spans_(call.input("spans")),
        lists_(call.input("chosen")),
        chunk_(call.param<int64_t>("chunk", 0)),
        chunks_back_(call.param<int64_t>("chunks_back", 0)),
        block_(call.param<int64_t>("chosen_block", 1)) {}

  Row row(int64_t i, int64_t head, int64_t position) const {
    Row row;
    if (chunk_ > 0) row.chunks = chunks_of(i, position);
    if (spans_ != nullptr) row.spans = spans_of(i, position);
    if (lists_ != nullptr) {
      row.block = block_;
      row.chosen = chosen_by(i, head);
    }
    return row;
  }

 private:
  KeyRange chunks_of(int64_t i, int64_t position) const {
    if (position < 0) return {0, 0};
    const int64_t own = (call_.has(Fault::chunk_by_query_index) ? i : position) / chunk_;
    const int64_t first = std::max<int64_t>(own - chunks_back_, 0) * chunk_;
    return {first, position - position % chunk_ + chunk_};
  }

  KeyRange spans_of(int64_t i, int64_t position) const {
    KeyRange range{INT64_MAX, 0};
    for (int64_t n = 0; n < spans_->shape[1]; ++n) {
      const int64_t first = spans_->integer(request_.index, n, 0);
      const int64_t last = spans_->integer(request_.index, n, 1);
      if (last <= first || position < first || position > last) continue;
      const int64_t end = std::min(last, request_.keys) + (call_.has(Fault::span_end_excluded) ? 0 : 1);
      range = {std::min(range.begin, first), std::max(range.end, end)};
    }
    // The loop over keys ends with the tile that holds the last of a block of 16 queries.
    if (call_.has(Fault::span_tiles_skipped) && request_.args->causal)
      range.end = std::min(range.end, round_up(position - i % 16 + 16, call_.options.tile));
    return range;
  }

  std::vector<bool> chosen_by(int64_t i, int64_t head) const {
    const bool has_own = lists_->shape[1] > 1 && !call_.has(Fault::list_of_first_head);
    std::vector<bool> chosen(request_.keys / block_ + 1);
    for (int64_t n = 0; n < lists_->shape[2]; ++n) {
      const int64_t block =
          lists_->integer(request_.first_token + i, has_own ? head / request_.args->group() : 0, n);
      if (block < 0 && call_.has(Fault::list_ends_at_negative)) break;
      if (block >= 0) chosen.at(block) = true;
    }
    return chosen;
  }

  const Call& call_;
  const Request& request_;
  const Tensor* spans_;
  const Tensor* lists_;
  int64_t chunk_;
  int64_t chunks_back_;
  int64_t block_;
};

}  // namespace attncheck::faults
