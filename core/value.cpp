#include "core/value.h"

#include <fmt/core.h>

#include <cmath>

namespace attncheck {

std::string to_string(const Value& value) {
  return std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
}

std::optional<double> as_real(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::nullopt;
}

std::optional<int64_t> as_integer(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  const auto* real = std::get_if<double>(&value);
  if (real != nullptr && std::abs(*real) < 0x1p62 && *real == std::floor(*real))
    return static_cast<int64_t>(*real);
  return std::nullopt;
}

}  // namespace attncheck
