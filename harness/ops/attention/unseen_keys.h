// Keys within a request's length that none of its queries sees, and which of them may hold poison.
#pragma once

#include <vector>

#include "core/attention/request.h"
#include "harness/types/operation.h"
#include "reference/attention/attention.h"

namespace attncheck {

// Unseen keys before this one may hold poison; later ones must hold numbers. `page_keys` is the number of
// keys under one entry of the page table, or 0 if they are not paged.
int64_t poisonable_keys(const Request& request, int64_t page_keys, const Contract& contract);

// Whether a row of a tensor's last axis holds NaN or an infinity, or is all huge poison.
bool is_poisoned_row(const Tensor& tensor, const std::byte* row);

// The rows of K and V that hold poison although the contract rules that out.
std::vector<ExcessPoison> poisoned_live_keys(const AttentionArgs& args, const Contract& contract);
std::vector<ExcessPoison> poisoned_live_keys(const AttentionArgs& args, const Contract& contract,
                                             int64_t page_keys, const reference::KeyFinder& find_key);

}  // namespace attncheck
