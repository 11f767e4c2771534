// The source lines of a whole module, from its .loc directives alone.
#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "emulator/ptx/text/contents.h"

namespace attncheck::emulator::ptx {
namespace {

// Cuts off the first line, and gives it without its indent.
std::string_view take_line(std::string_view& text) {
  std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  return line;
}

// As in a kernel's listing, a line counts only if a statement is at it, or is inlined into it.
class LineScanner {
 public:
  using Point = std::array<int32_t, 3>;  // file, line, column

  void scan(std::string_view body) {
    latest_.clear();
    links_.assign(1, {});
    size_t current = 0;
    while (!body.empty()) {
      const std::string_view line = take_line(body);
      if (line.starts_with(".loc ") || line.starts_with(".loc\t")) {
        current = add_link(line);
      } else if (current != 0 && !line.starts_with('.') && line.find(';') < line.find("//")) {
        count_chain(std::exchange(current, 0));
      }
    }
  }

  const std::set<std::pair<int32_t, int32_t>>& lines() const { return lines_; }  // each with its file

 private:
  struct Link {
    Point point{};
    size_t caller = 0;
  };

  static Point point_in(std::string_view text) {
    Point point{};
    const char* const end = std::to_address(text.end());
    const char* at = std::to_address(text.begin());
    for (int32_t& number : point)
      at = std::from_chars(std::find_if(at, end, [](char c) { return c >= '0' && c <= '9'; }), end, number)
               .ptr;
    return point;
  }

  // Gives 0 for code that has no one line.
  size_t add_link(std::string_view directive) {
    Link link{point_in(directive)};
    if (const size_t at = directive.find("inlined_at"); at != std::string_view::npos) {
      const auto [call, is_new] = latest_.try_emplace(point_in(directive.substr(at)), links_.size());
      if (is_new) links_.push_back({call->first});
      link.caller = call->second;
    }
    latest_[link.point] = links_.size();
    links_.push_back(link);
    return link.point[1] == 0 ? 0 : links_.size() - 1;
  }

  void count_chain(size_t link) {
    for (; link != 0; link = std::exchange(links_[link].caller, 0))  // so that no link is followed twice
      lines_.emplace(links_[link].point[0], links_[link].point[1]);
  }

  std::vector<Link> links_;  // the first stands for none
  std::map<Point, size_t> latest_;
  std::set<std::pair<int32_t, int32_t>> lines_;
};

}  // namespace

ModuleOutline outline_of(const Module::Contents& contents) {
  ModuleOutline outline;
  for (const Kernel& kernel : contents.kernels) outline.kernels.push_back(demangled(kernel.name));
  LineScanner scanner;
  for (const auto& [name, function] : contents.functions) scanner.scan(function.body);
  for (const auto& [index, line] : scanner.lines()) {
    const auto file = contents.files.find(index);
    if (file != contents.files.end() && line > 0) outline.lines[std::string(file->second)].push_back(line);
  }
  return outline;
}

}  // namespace attncheck::emulator::ptx
