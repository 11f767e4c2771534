// A number that a user typed.
#pragma once

#include <charconv>
#include <string_view>

#include "core/error.h"

namespace attncheck {

// Decimal only, and no wrapping of negative numbers.
template <class Number>
Number number_from(std::string_view text, std::string_view option, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    reject("{} is '{}', but must be a number from {} to {}", option, text, least, most);
  }
  return value;
}

}  // namespace attncheck
