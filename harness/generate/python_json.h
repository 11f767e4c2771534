// JSON as Python writes it.
#pragma once

#include <string>
#include <string_view>

namespace attncheck {

// Puts quotes around NaN, Infinity and -Infinity, which JSON lacks. A field that nobody reads is then
// harmless.
inline std::string with_non_finite_quoted(std::string_view text) {
  std::string json;
  bool in_string = false;
  while (!text.empty()) {
    size_t word = 0;
    for (const std::string_view name : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text[0] == name[0] && text.starts_with(name)) word = name.size();
    }
    const std::string_view piece = text.substr(0, word > 0 ? word : in_string && text[0] == '\\' ? 2 : 1);
    const char* quote = word > 0 ? "\"" : "";
    json.append(quote).append(piece).append(quote);
    if (text[0] == '"') in_string = !in_string;
    text.remove_prefix(piece.size());
  }
  return json;
}

}  // namespace attncheck
