// A contract may say more of one operation, and of one input type. These functions sort out its JSON.
#pragma once

#include "core/json.h"
#include "harness/types/contract.h"

namespace attncheck {

// Our name for a key of `by_dtype` or `by_kv_dtype`, such as "bfloat16". An unknown one stays as it is.
std::string type_key(const std::string& typed);

// Gives those keys our names throughout, so that two spellings of a type meet when layers are laid together.
void respell_types(Json& contract);

// Removes `operations`, and lays the entry for the schema's operation over the other sections.
void apply_own_operation(Json& contract, const Contract::Schema& schema);

// Removes a table such as `by_dtype` from `arithmetic`, and returns it with `fp8` spelt out as its three
// types. A field must be one of `known`, and is left out unless it is also one of `wanted`.
Contract::FieldsByType take_fields_by_type(Json& contract, const char* table, const Names& known,
                                           const Names& wanted);

}  // namespace attncheck
