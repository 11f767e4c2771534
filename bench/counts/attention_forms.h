// Cases like attention_case's, in other forms.
#pragma once

#include "bench/workloads.h"
#include "core/cache/kv_format.h"

namespace attncheck::bench {

// With random codes and scales. The shape's `cache` is the type of the codes.
Case scaled_attention_case(const AttentionShape& shape, KvFormat format, DType scale_type);

struct ChosenShape {
  int64_t count;  // of a query's lists: 1, or one for each KV head
  int64_t entries;
  int64_t block;
};

// Each list has the query's own block, and earlier ones at random, in rising order. There must be enough.
Case chosen_attention_case(const AttentionShape& shape, const ChosenShape& lists);

}  // namespace attncheck::bench
