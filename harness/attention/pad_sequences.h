#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation pad_sequences_operation();

}  // namespace attncheck
