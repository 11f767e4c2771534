#pragma once

#include "core/attention/attention.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

// What a kernel multiplies an ALiBi slope by. Softmax drops a row's constant, so a position serves as well as
// a distance, but its larger product is rounded more coarsely.
enum class AlibiFactor : uint8_t { position, distance };

// For keys that are not where the arguments' paging puts them.
using KeyFinder = std::function<KeyPlace(int64_t request, int64_t key)>;

// One Head for each request and KV head, for attend() or expect().
Problem attention_problem(const AttentionArgs& args, AlibiFactor factor = AlibiFactor::position,
                          const KeyFinder& find_key = {});

}  // namespace attncheck::reference
