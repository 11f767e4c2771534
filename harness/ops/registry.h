// The operations, by name. Only the edges of the program look one up; the stages are passed an Operation.
#pragma once

#include "harness/types/operation.h"

namespace attncheck {

// In define.h.
template <class Op>
Operation define_operation();

const std::vector<Operation>& operations();
const Operation& operation_named(std::string_view name);

}  // namespace attncheck
