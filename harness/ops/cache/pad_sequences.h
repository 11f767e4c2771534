#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation pad_sequences_operation();

}  // namespace attncheck
