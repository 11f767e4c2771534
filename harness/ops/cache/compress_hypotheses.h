// What a wrong kernel of `compress_kv` may have computed.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"

namespace attncheck {

void compress_kv_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
