// The verdict on `out` and `lse`, for every operation that yields an attention state.
#pragma once

#include "core/arguments.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"
#include "reference/attention/state.h"

namespace attncheck {

// A kernel's outputs for the first `tokens` tokens, with `lse` as [T,H].
Tensors leading_tokens(const Tensors& actual, const Contract& contract, int64_t tokens);

// `actual` comes from leading_tokens.
Verdict judge_state(const reference::Expectation& expectation, const Tensors& actual,
                    const Contract& contract, const reference::Rounding& out_rounding);

}  // namespace attncheck
