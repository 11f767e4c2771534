// `quantize` and `write_index_cache`.
#pragma once

#include "core/indexer/quantize.h"
#include "harness/operation.h"

namespace attncheck {

Operation quantize_operation();
Operation write_index_cache_operation();

// `codes` [T,n] has contiguous rows, and `scales` is [T,n/block].
Verdict judge_quantized(const QuantizeArgs& args, const Tensor& codes, const Tensor& scales,
                        const Contract& contract);

// `after` is the whole cache, as a kernel left it.
Verdict judge_index_cache(const WriteIndexCacheArgs& args, const Tensor& after, const Contract& contract);

}  // namespace attncheck
