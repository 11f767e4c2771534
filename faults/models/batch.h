// The loop over requests, heads and queries that attention, its cascade and dense MLA share.
#pragma once

#include <functional>
#include <optional>

#include "core/attention/request.h"
#include "faults/models/flash.h"

namespace attncheck::faults {

struct Batch {
  AttentionArgs args;
  std::optional<Tensor> q_rope;  // follows q in each query

  // If these are not given, keys are loaded from the cache and cut as the style says.
  std::function<Keys(const Request&, int64_t kv_head)> load;
  std::function<std::vector<int64_t>(const Request&)> cuts;
};

void attend_batch(const Call& call, const Batch& batch);

// From the cache, with the descales beside them.
Keys load_keys(const Call& call, const Request& request, int64_t kv_head);

// How a call's work is divided.
class Schedule {
 public:
  Schedule(const Call& call, const std::vector<Request>& requests);

  int64_t tile() const { return tile_; }
  int64_t splits() const { return splits_; }  // at most
  int64_t longest() const { return longest_; }
  std::vector<int64_t> cuts(const Request& request, int64_t keys) const;

 private:
  const Call& call_;
  int64_t tile_;
  int64_t splits_ = 1;
  int64_t longest_ = 0;
  int64_t blocks_each_ = 1;       // multiprocessor, over the whole batch
  std::vector<int64_t> planned_;  // the lengths that it was made for
};

}  // namespace attncheck::faults
