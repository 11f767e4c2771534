// The ways in which a kernel gets an index wrong, and words for them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/diagnose/hypothesis_tester.h"

namespace attncheck {

struct IndexMap {
  std::string words;                     // "i % 16"
  std::function<int64_t(int64_t)> from;  // may lead outside the axis
};

class IndexMaps {
 public:
  explicit IndexMaps(const HypothesisTester& tester);

  // Those that change some index of an axis of this size. The simplest come first.
  std::vector<IndexMap> of_axis(int64_t size) const;

 private:
  std::vector<std::pair<std::string, int64_t>> sizes_;  // the case's own, such as `group`
};

// 2, 4, 8 and so on, below `size`.
std::vector<int64_t> tiles_below(int64_t size);

// "q[:,i % 4,:]"
std::string subscripted(const std::string& name, int rank, int axis, const std::string& index);

bool is_descale(const std::string& name);

// The cause if an input or parameter is ignored or misapplied, and if an input is read at another index.
cause::Name cause_of_misreading(const Case& c, const std::string& name);
cause::Name cause_of_wrong_index(const Case& c, const std::string& name, int axis);

}  // namespace attncheck
