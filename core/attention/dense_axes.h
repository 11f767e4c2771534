// How reports index the rows of `out`: as [token, head], or as the dense tensor that the case was made from.
#pragma once

#include <string>
#include <vector>

#include "core/tensor.h"

namespace attncheck {

class DenseAxes {
 public:
  DenseAxes() = default;

  // From the parameter `axes`, such as "b,h,i" or "1,b+4,i,h". Each request has this many queries.
  DenseAxes(const std::string& text, int64_t queries);

  bool is_dense() const { return !entries_.empty(); }
  int64_t first_head() const;

  Shape out_index(int64_t token, int64_t head) const;
  Shape lse_index(int64_t token, int64_t head) const;  // a dense LSE has its heads before its queries

  std::string row_name(int64_t token, int64_t head) const {
    return "out" + to_string(out_index(token, head));
  }

  // The least slice that holds these rows, each given as token * heads + head: "out[0,2:4,5:8]".
  std::string slice_name(const std::vector<int64_t>& rows, int64_t heads) const;

 private:
  struct Entry {
    char letter = 0;  // b, h or i; 0 for an index that is the same throughout
    int64_t first = 0;
  };

  Shape index_in(const std::vector<Entry>& entries, int64_t token, int64_t head) const;

  std::vector<Entry> entries_;
  int64_t queries_ = 1;
};

}  // namespace attncheck
