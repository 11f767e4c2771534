// The verdict on `compress_kv`; docs/internals/bounds/compressed.md derives it.
#pragma once

#include "core/cache/compress_kv.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"

namespace attncheck {

inline const Names kCompressFields{"activations", "weights", "truncated", "exp_error"};

Verdict judge_compression(const CompressKvArgs& args, const Contract& contract, const Tensors& actual);

}  // namespace attncheck
