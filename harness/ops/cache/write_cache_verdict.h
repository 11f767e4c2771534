// Verdicts on what `write_kv_cache` and `write_mla_cache` stored. `after` has the kernel's caches, compact.
#pragma once

#include "core/cache/write_cache.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"

namespace attncheck {

Verdict judge_stores(const WriteKvCacheArgs& after, const Contract& contract);
Verdict judge_stores(const WriteMlaCacheArgs& after, const Contract& contract);

}  // namespace attncheck
