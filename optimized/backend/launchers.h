// The operations that our backends have.
#pragma once

#include <vector>

#include "optimized/common/call.h"

namespace attncheck::optimized {

// X(NAME) stands for the function NAME_launcher, which the kernel's source defines.
#define ATTNCHECK_LAUNCHERS(X) \
  X(attention)                 \
  X(merge_states)              \
  X(write_kv_cache)            \
  X(write_mla_cache)           \
  X(compress_kv)               \
  X(hadamard)                  \
  X(quantize)                  \
  X(index_project)             \
  X(write_index_cache)         \
  X(topk)                      \
  X(cascade_attention)         \
  X(dcp_attention)             \
  X(split_plan)                \
  X(kv_indices)                \
  X(draft_kv_indices)          \
  X(pad_sequences)             \
  X(build_tree)                \
  X(commit)                    \
  X(move_kv)                   \
  X(verify_greedy)             \
  X(target_probs)              \
  X(verify_sampling)           \
  X(verify_chain)              \
  X(mla_decode)                \
  X(mla_prefill)               \
  X(sparse_mla)                \
  X(index_logits)              \
  X(indexer)                   \
  X(block_scores)              \
  X(primitives)

#define ATTNCHECK_DECLARE_LAUNCHER(name) Launcher name##_launcher();
#define ATTNCHECK_CALL_LAUNCHER(name) name##_launcher(),

ATTNCHECK_LAUNCHERS(ATTNCHECK_DECLARE_LAUNCHER)

inline std::vector<Launcher> launchers() { return {ATTNCHECK_LAUNCHERS(ATTNCHECK_CALL_LAUNCHER)}; }

}  // namespace attncheck::optimized
