#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation hadamard_operation();

}  // namespace attncheck
