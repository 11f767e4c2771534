#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation kv_indices_operation();
Operation draft_kv_indices_operation();

}  // namespace attncheck
