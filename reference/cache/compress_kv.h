// `compress_kv`, in the steps of docs/operations/compressed.md.
#pragma once

#include "core/cache/compress_kv.h"

namespace attncheck::reference {

// Step 1, for the tokens in the rows before `end`: the arguments with a new state_cache that holds them.
CompressKvArgs with_new_states(const CompressKvArgs& args, int64_t end = INT64_MAX);

// Rounds an entry to fp32 and then to bf16, and stores it in a compact cache.
void store_compressed_entry(const EntryCache& cache, int64_t slot, std::span<const double> entry);

Tensors compress_kv(const CompressKvArgs& args);

}  // namespace attncheck::reference
