// The order in which cases take the batches of a file of shapes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "harness/generate/given.h"

namespace attncheck {

// Which of `count` things case `index` takes. Each round of `count` cases takes them all. Later rounds start
// at scattered places, or a shard or a scheduled kind of case could meet only one of them.
int64_t in_turn(int64_t index, int64_t count, const char* what);

// Shuffles the batches, so that the first cases are a fair sample. It asks whether a batch fits only when its
// turn comes, since that takes a draw, and a log may have a million.
class BatchOrder {
 public:
  using Batches = std::shared_ptr<const std::vector<GivenBatch>>;
  using Misfit = std::function<std::string(const GivenBatch&)>;  // why no case can have the batch, or empty

  struct LeftOut {
    int64_t batches = 0;
    int64_t first_line = INT64_MAX;
  };

  // `evident` is quick, and is asked of every batch. `by_drawing` is asked of those that it lets through.
  BatchOrder(Batches batches, uint64_t seed, const Misfit& evident, Misfit by_drawing);

  const GivenBatch* for_case(int64_t index);  // null if none fits
  std::map<std::string, LeftOut> left_out();  // so far, by reason

 private:
  void leave_out(const GivenBatch& batch, const std::string& reason);

  Batches batches_;
  Misfit by_drawing_;
  std::vector<const GivenBatch*> untried_;  // the next is at the back
  std::vector<const GivenBatch*> fitting_;
  std::map<std::string, LeftOut> left_out_;
  int64_t misfits_in_a_row_ = 0;
  std::mutex mutex_;
};

}  // namespace attncheck
