// Verdicts on one entry of `compress_kv`, whose numbers are known only within bounds.
#pragma once

#include "harness/types/verdict.h"
#include "reference/cache/compress_bound.h"

namespace attncheck {

// `excess` is how far each of a kernel's numbers must have been from the entry's, before its last rounding.
Verdict judge_distance(const reference::BoundedEntry& entry, std::vector<double> excess);

// By value: the scales and codes must lie between those of the bounds' ends. `cache` is compact. The kernel
// may have rounded the entry to bf16 before it made the codes, or not.
Verdict judge_stored_entry(const reference::BoundedEntry& entry, const EntryCache& cache, int64_t slot,
                           const reference::Rounding& to_bf16);

}  // namespace attncheck
