#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation hadamard_operation();

}  // namespace attncheck
