#include "harness/types/typed_json.h"

#include <algorithm>

#include "core/spellings.h"

namespace attncheck {
namespace {

// `pairs` has each opening mark, and then its closing one.
std::string_view without_enclosing(std::string_view text, std::string_view pairs) {
  text = trimmed(text);
  for (size_t i = 0; i < pairs.size() && text.size() >= 2; i += 2) {
    if (text.front() == pairs[i] && text.back() == pairs[i + 1])
      return trimmed(text.substr(1, text.size() - 2));
  }
  return text;
}

}  // namespace

Json as_typed_flag(const Json& json) {
  if (!json.is_string() && !json.is_number_integer()) return json;
  const std::optional<bool> flag = spelled_flag(json.is_string() ? json.get<std::string>() : to_text(json));
  return flag ? Json(*flag) : json;
}

Json as_typed_number(const Json& json) {
  if (!json.is_string()) return json;
  const std::string text(trimmed(json.get_ref<const std::string&>()));
  if (text.find_first_not_of("0123456789+-.eE") != std::string::npos) return json;
  const Json parsed = Json::parse(text, nullptr, false);
  return parsed.is_number() ? parsed : json;
}

Json as_typed_list(const Json& json) {
  if (json.is_array()) return json;
  if (!json.is_string()) return Json::array({json});
  Json items = Json::array();
  std::string_view rest = without_enclosing(json.get_ref<const std::string&>(), "[](){}");
  while (!rest.empty()) {
    const size_t end = std::min(rest.find(','), rest.size());
    items.push_back(std::string(without_enclosing(rest.substr(0, end), "''\"\"")));
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
  return items;
}

bool is_word(const Json& json, const std::string& word) {
  return json.is_string() && our_spelling(word, json.get_ref<const std::string&>(), {word}) == word;
}

}  // namespace attncheck
