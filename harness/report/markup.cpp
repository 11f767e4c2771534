#include "harness/report/markup.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace attncheck {

std::string markup(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t end = std::min(text.find('\n'), text.size());
    for (const char letter : printable(text.substr(0, end))) {
      const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
      escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
    }
    if (end < text.size()) escaped += '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return escaped;
}

}  // namespace attncheck
