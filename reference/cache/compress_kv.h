// `compress_kv`, in the steps of docs/operations/compressed.md.
#pragma once

#include <functional>

#include "core/cache/compress_kv.h"

namespace attncheck::reference {

// Step 1, for the tokens in the rows before `end`: the arguments with a new state_cache that holds them.
CompressKvArgs with_new_states(const CompressKvArgs& args, int64_t end = INT64_MAX);

// Rounds an entry to fp32 and then to bf16, and stores it in a compact cache.
void store_compressed_entry(const EntryCache& cache, int64_t slot, std::span<const double> entry);

// For the diagnosis: an entry as `(x * softmax(scores).to(dtype)).sum()` gives it. `product` rounds the
// products and their sum. `stored` is the result of with_new_states.
std::vector<double> entry_with_rounded_weights(const CompressKvArgs& stored,
                                               const CompressKvArgs::Token& closing,
                                               const std::function<double(double)>& weight,
                                               const std::function<double(double)>& product);

Tensors compress_kv(const CompressKvArgs& args);

}  // namespace attncheck::reference
