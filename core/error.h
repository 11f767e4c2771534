#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace attncheck {

// The user's input or usage is at fault. The command line prints the message and exits with 2.
class BadInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw BadInput(fmt::format(message, std::forward<Args>(args)...));
}

// Runs `action`, putting `context` (a file name, say) in front of any complaint about the input.
template <class Action>
auto in_context(const std::string& context, Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const BadInput& error) {
    reject("{}: {}", context, error.what());
  }
}

}  // namespace attncheck
