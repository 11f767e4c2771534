#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation index_project_operation();

}  // namespace attncheck
