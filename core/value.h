#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>

namespace attncheck {

// A parameter of an operation, or a setting of a generator.
using Value = std::variant<bool, int64_t, double, std::string>;
using Params = std::map<std::string, Value, std::less<>>;

std::string to_string(const Value& value);
std::optional<double> as_real(const Value& value);
std::optional<int64_t> as_integer(const Value& value);  // 4.0 counts

}  // namespace attncheck
