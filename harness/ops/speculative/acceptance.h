// The operations that turn a target model's logits and a draft into emitted tokens.
#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation target_probs_operation();
Operation verify_greedy_operation();
Operation verify_sampling_operation();
Operation verify_chain_operation();

}  // namespace attncheck
