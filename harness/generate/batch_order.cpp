#include "harness/generate/batch_order.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/keyed_random.h"
#include "harness/generate/shuffle.h"

namespace attncheck {
namespace {

// Each misfit costs many draws. After so many, hardly any of the rest would fit.
constexpr int64_t kMostMisfitsInARow = 500;

}  // namespace

int64_t in_turn(int64_t index, int64_t count, const char* what) {
  const int64_t round = index / count;
  return (index + (round == 0 ? 0 : KeyedRandom(0)(what)[round].below(count))) % count;
}

BatchOrder::BatchOrder(Batches batches, uint64_t seed, const Misfit& evident, Misfit by_drawing)
    : batches_(std::move(batches)), by_drawing_(std::move(by_drawing)) {
  for (const int64_t place : random_order(std::ssize(*batches_), KeyedRandom(seed)("batches"))) {
    const GivenBatch& batch = (*batches_)[place];
    if (const std::string reason = evident(batch); reason.empty()) {
      untried_.push_back(&batch);
    } else {
      leave_out(batch, reason);
    }
  }
}

const GivenBatch* BatchOrder::for_case(int64_t index) {
  const std::lock_guard lock(mutex_);
  for (; std::ssize(fitting_) <= index && !untried_.empty(); untried_.pop_back()) {
    const GivenBatch& batch = *untried_.back();
    const std::string reason = misfits_in_a_row_ < kMostMisfitsInARow
                                   ? by_drawing_(batch)
                                   : fmt::format("not tried, after {} misfits in a row", kMostMisfitsInARow);
    if (reason.empty()) {
      fitting_.push_back(&batch);
      misfits_in_a_row_ = 0;
    } else {
      leave_out(batch, reason);
      ++misfits_in_a_row_;
    }
  }
  return fitting_.empty() ? nullptr : fitting_[in_turn(index, std::ssize(fitting_), "batch")];
}

std::map<std::string, BatchOrder::LeftOut> BatchOrder::left_out() {
  const std::lock_guard lock(mutex_);
  return left_out_;
}

void BatchOrder::leave_out(const GivenBatch& batch, const std::string& reason) {
  LeftOut& same = left_out_[reason];
  ++same.batches;
  same.first_line = std::min(same.first_line, batch.line);
}

}  // namespace attncheck
