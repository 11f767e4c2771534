#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation merge_states_operation();

}  // namespace attncheck
