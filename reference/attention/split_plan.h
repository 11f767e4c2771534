#pragma once

#include "core/attention/split_plan.h"

namespace attncheck::reference {

// A tile of queries, which sees the keys from 0 up to `keys`.
struct QueryTile {
  int64_t request;
  int64_t q_begin;
  int64_t q_end;
  int64_t keys;
};

QueryTile query_tile(const SplitPlanArgs& args, int64_t request, int64_t q_begin);

// One of the many right plans. Rows of `work` that do not count hold -1.
Tensors split_plan(const SplitPlanArgs& args);

}  // namespace attncheck::reference
