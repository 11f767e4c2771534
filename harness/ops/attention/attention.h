#pragma once

#include "core/attention/request.h"
#include "harness/types/operation.h"

namespace attncheck {

Operation attention_operation();

// A context past this counts as long, and past three tiles of keys as many tiles.
inline constexpr int64_t kLongContext = 4096;
inline constexpr int64_t kManyTiles = 192;

// Reads no element other than lengths, tables and the mask.
CaseInfo attention_info(const AttentionArgs& args, const Contract& contract);

// For requests that have more keys than those that `args` pages.
CaseInfo attention_info(const AttentionArgs& args, const std::vector<Request>& requests,
                        const Contract& contract);

// The same case with only these requests, in this order, and no padding rows. Paged caches stay whole.
Case select_requests(const Case& c, const std::vector<int64_t>& indices);
Case select_requests(const Case& c, const AttentionArgs& args, const std::vector<int64_t>& indices);

}  // namespace attncheck
