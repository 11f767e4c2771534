#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation merge_states_operation();

}  // namespace attncheck
