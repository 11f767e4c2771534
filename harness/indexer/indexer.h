#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation indexer_operation();

}  // namespace attncheck
