#include "harness/cli/typed_words.h"

#include <algorithm>

#include "core/error.h"
#include "core/spellings.h"
#include "harness/ops/registry.h"

namespace attncheck::cli {
namespace {

bool continues_setting(std::string_view so_far, std::string_view next) {
  return !next.starts_with("--") && next != "-o" &&
         (so_far.ends_with('=') || so_far.ends_with(',') || next.starts_with('=') || next.starts_with(','));
}

// A new setting starts after the last comma before each later `=`.
void append_settings(Names& words, std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    words.insert(words.end(), {"--set", std::string(text)});
    return;
  }
  const std::string_view name = trimmed(text.substr(0, equals));
  const std::string_view rest = text.substr(equals + 1);
  const size_t next = rest.find('=');
  const size_t end = next == std::string_view::npos ? next : rest.rfind(',', next);
  words.insert(words.end(), {"--set", fmt::format("{}={}", name, trimmed(rest.substr(0, end)))});
  if (end != std::string_view::npos) append_settings(words, rest.substr(end + 1));
}

}  // namespace

Names with_whole_settings(const Names& words) {
  Names whole;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool is_attached = words[i].starts_with("--set=");
    if (!is_attached && (words[i] != "--set" || i + 1 == words.size())) {
      whole.push_back(words[i]);
      continue;
    }
    std::string text = is_attached ? words[i].substr(words[i].find('=') + 1) : words[++i];
    while (i + 1 < words.size() && continues_setting(text, words[i + 1])) text += words[++i];
    append_settings(whole, text);
  }
  return whole;
}

void expect_known_options(const Names& unused, const Names& known) {
  for (const std::string& word : unused) {
    if (!word.starts_with("--") || word.size() == 2) continue;
    const std::string option = word.substr(0, word.find('='));
    std::string setting = option.substr(2);
    std::ranges::replace(setting, '-', '_');
    for (const Operation& operation : operations()) {
      if (contains(known, "--set") && AllowedSettings(operation.schema.settings).has(setting))
        reject("unknown option '{}'; did you mean '--set {}=VALUE'?", option, setting);
    }
    expect_known("option", option, known);
  }
}

}  // namespace attncheck::cli
