#pragma once

#include "core/attention/attention.h"
#include "reference/arithmetic.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

// For keys that are not where the arguments' paging puts them.
using KeyFinder = std::function<KeyPlace(int64_t request, int64_t key)>;

// One Head for each request and KV head, for attend() or expect(). `v_scale_on_weights` is the contract's.
Problem attention_problem(const AttentionArgs& args, AlibiFactor factor = AlibiFactor::position,
                          const KeyFinder& find_key = {}, bool v_scale_on_weights = false);

}  // namespace attncheck::reference
