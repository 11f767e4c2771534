#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation kv_indices_operation();
Operation draft_kv_indices_operation();

}  // namespace attncheck
