#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation topk_operation();

}  // namespace attncheck
