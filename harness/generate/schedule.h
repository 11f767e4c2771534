// Rare kinds of case go by the case's index and not by chance, so that every run has its share of each.
#pragma once

#include "harness/types/operation.h"

namespace attncheck {

// One case in every `period`, starting with case `first`.
inline bool is_due(const DrawContext& context, int64_t period, int64_t first) {
  return context.index % period == first;
}

// A call with nothing to compute, as an idle engine makes.
inline bool is_empty_case(const DrawContext& context) { return is_due(context, 100, 50); }

// Where a batch can be empty in two ways, they take turns: no requests, or a request with no queries.
inline bool has_no_requests(const DrawContext& context) { return is_due(context, 200, 50); }
inline bool has_no_queries(const DrawContext& context) { return is_due(context, 200, 150); }

}  // namespace attncheck
