#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation commit_operation();
Operation move_kv_operation();

}  // namespace attncheck
