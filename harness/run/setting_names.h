// For a run that names no operation: which of the user's names no operation knows.
#pragma once

#include "harness/run/selection.h"

namespace attncheck {

// Rejects a name in --set, or under the given contract's `supports`, that none of the backend's operations
// has. The suggestion is the nearest name in any of them.
void expect_names_of_some_operation(const CaseOptions& options, const ContractOf& contract_of);

}  // namespace attncheck
