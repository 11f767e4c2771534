#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation indexer_operation();

}  // namespace attncheck
