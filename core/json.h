// Strict reading of JSON that users write. Every complaint names the field.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/tensor.h"
#include "core/text.h"
#include "core/value.h"

namespace attncheck {

using Json = nlohmann::json;

// Repeated keys and deep nesting are rejected.
Json parse_json(std::string_view text, std::string_view what);
Json parse_json_object(std::string_view text, std::string_view what);

// Bytes that are not UTF-8 are replaced. A negative indent gives one line.
std::string to_text(const Json& json, int indent = -1);

void expect_object(const Json& json, std::string_view what);
void expect_fields(const Json& json, std::string_view what, const Names& known);
const Json& field(const Json& object, const std::string& name, std::string_view what);

bool json_flag(const Json& json, std::string_view what);
int64_t json_integer(const Json& json, std::string_view what, int64_t least, int64_t most);
double json_real(const Json& json, std::string_view what, double least, double most);
std::string json_text(const Json& json, std::string_view what);
Names json_names(const Json& json, std::string_view what);
Shape json_sizes(const Json& json, std::string_view what);
Value json_value(const Json& json, std::string_view what);
Json to_json(const Value& value);

}  // namespace attncheck
