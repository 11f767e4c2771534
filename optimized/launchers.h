// The operations that our backends have.
#pragma once

#include <vector>

#include "optimized/call.h"

namespace attncheck::optimized {

Launcher attention_launcher();
Launcher merge_states_launcher();
Launcher topk_launcher();
Launcher cascade_attention_launcher();
Launcher dcp_attention_launcher();
Launcher split_plan_launcher();
Launcher verify_greedy_launcher();
Launcher primitives_launcher();

inline std::vector<Launcher> launchers() {
  // clang-format off
  return {
      attention_launcher(),
      merge_states_launcher(),
      topk_launcher(),
      cascade_attention_launcher(),
      dcp_attention_launcher(),
      split_plan_launcher(),
      verify_greedy_launcher(),
      primitives_launcher(),
  };
  // clang-format on
}

}  // namespace attncheck::optimized
