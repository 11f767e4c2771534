#pragma once

#include <string>
#include <string_view>

namespace attncheck {

// Text as it must stand in XML or HTML, in an element or an attribute.
std::string markup(std::string_view text);

}  // namespace attncheck
