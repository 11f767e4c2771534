// A contract may say more of one operation, and of one input type. These functions sort out its JSON.
#pragma once

#include "core/json.h"
#include "harness/types/contract.h"

namespace attncheck {

// Removes `operations`, and lays the entry for the schema's operation over the other sections.
void apply_own_operation(Json& contract, const Contract::Schema& schema);

// Removes a table such as `by_dtype` from `arithmetic`, and returns it with `fp8` spelt out as its three
// types. A field must be one of `known`, and is left out unless it is also one of `wanted`.
Contract::FieldsByType take_fields_by_type(Json& contract, const char* table, const Names& known,
                                           const Names& wanted);

}  // namespace attncheck
