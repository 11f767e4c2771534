#pragma once

#include <span>
#include <vector>

#include "core/indexer/topk.h"

namespace attncheck::reference {

// Counted from 1.
double nth_largest(std::vector<double> values, int64_t n);

// The places of the k largest scores, ascending. Among equals the lowest is preferred.
std::vector<int64_t> top_places(std::span<const double> scores, int64_t k);

// What is written for each token of one row. Without `expand`, a token is a place.
class TokenNames {
 public:
  TokenNames(const TopkArgs& args, int64_t row)
      : args_(args), request_(args.request_of(row)), offset_(args.offsets ? args.offsets->integer(row) : 0) {}

  int64_t operator()(int64_t token) const {
    return args_.page_table ? args_.page_table->integer(request_, token) : token + offset_;
  }

 private:
  const TopkArgs& args_;
  int64_t request_;
  int64_t offset_;
};

// What is written first for each place of a row's window.
std::vector<int64_t> index_names(const TopkArgs& args, int64_t row);

// What a row lists, before its padding, if it chooses these places.
std::vector<int64_t> listed_tokens(const TopkArgs& args, int64_t row, std::span<const int64_t> places);

// `indices` [T,width]. The logits may be of any real type.
Tensor topk(const TopkArgs& args);

}  // namespace attncheck::reference
