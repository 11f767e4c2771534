// Where the slots of `write_kv_cache` and `write_mla_cache` lie in their caches, in every form.
#pragma once

#include "core/cache/write_cache.h"
#include "harness/judge/code_verdict.h"

namespace attncheck {

// A view of one slot. Its elements are in the order [Hk,columns], whatever the layout.
Tensor slot_view(const KvTensor& cache, int64_t slot);

// One for each output.
std::vector<SlottedCache> slotted_caches(const WriteKvCacheArgs& args);
std::vector<SlottedCache> slotted_caches(const WriteMlaCacheArgs& args);

}  // namespace attncheck
