#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

using Names = std::vector<std::string>;

bool contains(const Names& names, std::string_view name);
std::string join(const Names& parts, std::string_view separator = ", ");

// "1 query", "3 queries". An empty `many` appends an s.
std::string count_of(int64_t count, std::string_view one, std::string_view many = {});

// One line of valid UTF-8, safe on a terminal and in XML: anything else becomes \xNN.
std::string printable(std::string_view text);

// Rejects a name that is not in `known`, suggesting the nearest that is.
void expect_known(std::string_view what, std::string_view name, const Names& known);

// The position of `name` in `known`, as the enumerator in that place.
template <class Enum>
Enum enum_named(std::string_view what, std::string_view name, const Names& known) {
  expect_known(what, name, known);
  size_t index = 0;
  while (known[index] != name) ++index;
  return static_cast<Enum>(index);
}

}  // namespace attncheck
