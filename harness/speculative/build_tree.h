#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation build_tree_operation();

}  // namespace attncheck
