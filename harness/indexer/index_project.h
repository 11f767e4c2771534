#pragma once

#include "harness/operation.h"

namespace attncheck {

Operation index_project_operation();

}  // namespace attncheck
