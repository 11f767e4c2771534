#include "harness/import/python_text.h"

#include <algorithm>

#include "core/error.h"
#include "core/spellings.h"

namespace attncheck::importing {
namespace {

// A value that is not JSON, or that nests too deeply, gives nothing.
std::optional<Json> json_of(std::string_view text) {
  try {
    return parse_json_object(fmt::format("{{\"value\": {}}}", text), "it").at("value");
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<std::vector<Parameter>> split_parameters(std::string_view text) {
  constexpr size_t kNone = std::string_view::npos;
  if (text.find('(') == kNone) return std::nullopt;
  text.remove_prefix(text.find('(') + 1);
  std::vector<Parameter> parameters;
  size_t start = 0;
  size_t equals = kNone;
  int64_t depth = 0;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (quote != 0) {
      if (letter == '\\') ++i;
      if (letter == quote) quote = 0;
    } else if (letter == '\'' || letter == '"') {
      quote = letter;
    } else if (depth == 0 && (letter == ',' || letter == ')')) {
      const std::string_view whole = text.substr(start, i - start);
      const std::string name(trimmed(whole.substr(0, whole.find_first_of(":="))));
      const std::string value(equals == kNone ? "" : trimmed(text.substr(equals + 1, i - equals - 1)));
      if (!name.empty()) parameters.push_back({name, value});
      if (letter == ')') return parameters;
      start = i + 1;
      equals = kNone;
    } else if (letter == '(' || letter == '[' || letter == '{') {
      ++depth;
    } else if (letter == ')' || letter == ']' || letter == '}') {
      --depth;
    } else if (letter == '=' && depth == 0 && equals == kNone) {
      equals = i;
    }
  }
  return std::nullopt;
}

std::optional<Json> python_literal(std::string_view text) {
  if (text == "None") return Json();
  if (text == "True" || text == "False") return Json(text == "True");
  if (text.starts_with('\'') && text.size() > 1 && text.find_first_of("\\'", 1) == text.size() - 1)
    return Json(std::string(text.substr(1, text.size() - 2)));
  std::optional<Json> number = json_of(text);
  return number && number->is_number() ? number : std::nullopt;
}

std::optional<Tensor> printed_integers(std::string_view text) {
  constexpr std::string_view kStart = "tensor(";
  const size_t end = text.find_first_not_of("[]0123456789-, \n", kStart.size());
  if (!text.starts_with(kStart) || end == std::string_view::npos) return std::nullopt;
  const std::string_view digits = text.substr(kStart.size(), end - kStart.size());
  const std::optional<Json> list = json_of(digits.substr(0, digits.rfind(']') + 1));
  if (!list || !list->is_array()) return std::nullopt;

  const bool has_rows = !list->empty() && list->front().is_array();
  const Json rows = has_rows ? *list : Json::array({*list});
  std::vector<int64_t> values;
  for (const Json& row : rows) {
    if (!row.is_array() || row.size() != rows[0].size()) return std::nullopt;
    for (const Json& entry : row) values.push_back(json_integer(entry, "an index", INT32_MIN, INT32_MAX));
  }
  const Tensor flat = Tensor::of(DType::i32, values);
  return has_rows ? flat.reshaped({std::ssize(rows), std::ssize(rows[0])}) : flat;
}

}  // namespace attncheck::importing
