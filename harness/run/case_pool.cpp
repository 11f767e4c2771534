#include "harness/run/case_pool.h"

#include <algorithm>
#include <utility>

namespace attncheck {
namespace {

constexpr size_t kMostKept = 256;

// Triton compiles a new instance for nearly every case, so that news is worth less than news of the source.
constexpr int64_t kCostIfOnlyCompiled = 4;

}  // namespace

void CasePool::offer(Parent parent, Novelty novelty) {
  if (novelty == Novelty::none) return;
  if (kept_.size() == kMostKept) kept_.erase(std::ranges::max_element(kept_, {}, &Kept::spent));
  const int64_t cost = novelty == Novelty::source ? 1 : kCostIfOnlyCompiled;
  kept_.insert(kept_.begin(), {std::move(parent), cost, cost});
}

CasePool::Parent CasePool::take_turn() {
  Kept& least = *std::ranges::min_element(kept_, {}, &Kept::spent);
  least.spent += least.turn_cost;
  return least.parent;
}

}  // namespace attncheck
