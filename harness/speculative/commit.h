#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation commit_operation();
Operation move_kv_operation();

}  // namespace attncheck
