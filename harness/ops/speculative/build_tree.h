#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation build_tree_operation();

}  // namespace attncheck
