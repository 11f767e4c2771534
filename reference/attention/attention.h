#pragma once

#include "core/attention/attention.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

// One Head for each request and KV head, for attend() or expect().
Problem attention_problem(const AttentionArgs& args);

}  // namespace attncheck::reference
