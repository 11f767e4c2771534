#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation topk_operation();

}  // namespace attncheck
