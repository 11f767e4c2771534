// The planner of a persistent split-KV kernel, for any launcher to run ahead of its own kernel.
#pragma once

#include "core/attention/paging.h"
#include "optimized/common/tensors.h"
#include "optimized/common/workspace.h"

namespace attncheck::optimized {

struct PlanRules {
  int workers;
  int q_tile;
  int kv_granularity;
  int max_splits;
  bool causal;

  // If not 0, a tile is cut into equal parts of about this many keys, or max_splits longer ones. Its parts
  // then follow from its own lengths, whatever the rest of the batch.
  int invariant_keys = 0;

  int least_share = 1;  // of a worker, in queries times granules; a small batch leaves the last workers idle

  int window_left = -1;  // unless it is negative, a tile's parts start at the granule where its window does
};

// A row of `work`. The ranges are half-open and local to the request.
struct Work {
  int request;
  int q_begin;
  int q_end;
  int kv_begin;
  int kv_end;
};

// Worker w does the rows from work_indptr(w) up to work_indptr(w + 1). Every tile has a row, even one that
// sees no key, and its rows are consecutive, in the order of their keys.
struct SplitPlan {
  Table<int32_t> work_indptr;  // [workers+1]
  Table<int32_t> work;         // [rows,5]
  Table<int32_t> tile_rows;    // [T,2]: at a tile's first token, its first row and how many it has; optional

  GPU_DEVICE Work row(int i) const { return {work(i, 0), work(i, 1), work(i, 2), work(i, 3), work(i, 4)}; }
};

// Room for a plan, from shapes alone.
struct PlanSpace {
  Tensor work_indptr;
  Tensor work;  // as many rows as the planner may write
  Tensor tile_rows;

  PlanSpace(Workspace& workspace, const PlanRules& rules, int64_t tokens, int64_t requests);

  int64_t rows() const { return work.shape[0]; }
  SplitPlan plan() const {
    return {Table<int32_t>(work_indptr), Table<int32_t>(work), Table<int32_t>(tile_rows)};
  }
};

// Only the lengths in `paging` are read, and only on the device.
void launch_planner(const Tensor& cu_seqlens_q, const Paging& paging, const PlanRules& rules,
                    const SplitPlan& plan, void* stream);

}  // namespace attncheck::optimized
