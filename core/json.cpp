#include "core/json.h"

#include <set>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

// A first pass over the text, which builds nothing.
class Inspector : public Json::json_sax_t {
 public:
  explicit Inspector(std::string_view what) : what_(what) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }

  bool start_object(size_t /*size*/) override {
    if (std::ssize(keys_) == limits::kJsonDepth)
      reject("{} nests deeper than {} levels", what_, limits::kJsonDepth);
    keys_.emplace_back();
    return true;
  }
  bool end_object() override {
    keys_.pop_back();
    return true;
  }
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) reject("{} has the key '{}' twice", what_, name.substr(0, 80));
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    reject("{} is not valid JSON: {}", what_, message.substr(message.find("] ") + 2, 200));
  }

 private:
  std::string_view what_;
  std::vector<std::set<std::string>> keys_;
};

[[noreturn]] void reject_value(const Json& json, std::string_view what, std::string_view wanted) {
  reject("{} is {}, but must be {}", what, to_text(json).substr(0, 60), wanted);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    reject("{} is UTF-16; save it as UTF-8", what);
  Inspector inspector(what);
  Json::sax_parse(text, &inspector);
  return Json::parse(text);
}

Json parse_json_object(std::string_view text, std::string_view what) {
  Json json = parse_json(text, what);
  expect_object(json, what);
  return json;
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void expect_object(const Json& json, std::string_view what) {
  if (!json.is_object()) reject_value(json, what, "a JSON object");
}

void expect_fields(const Json& json, std::string_view what, const Names& known) {
  expect_object(json, what);
  for (const auto& item : json.items()) expect_known(fmt::format("{} field", what), item.key(), known);
}

const Json& field(const Json& object, const std::string& name, std::string_view what) {
  expect_object(object, what);
  if (!object.contains(name)) reject("{} lacks '{}'", what, name);
  return object[name];
}

bool json_flag(const Json& json, std::string_view what) {
  if (!json.is_boolean()) reject_value(json, what, "true or false");
  return json.get<bool>();
}

int64_t json_integer(const Json& json, std::string_view what, int64_t least, int64_t most) {
  const auto value = json.is_number() ? as_integer(json_value(json, what)) : std::nullopt;
  if (!value || *value < least || *value > most) {
    reject_value(json, what,
                 most == INT64_MAX ? fmt::format("an integer of at least {}", least)
                                   : fmt::format("an integer from {} to {}", least, most));
  }
  return *value;
}

double json_real(const Json& json, std::string_view what, double least, double most) {
  if (!json.is_number() || json.get<double>() < least || json.get<double>() > most) {
    reject_value(json, what, fmt::format("a number from {} to {}", least, most));
  }
  return json.get<double>();
}

std::string json_text(const Json& json, std::string_view what) {
  if (!json.is_string()) reject_value(json, what, "a string");
  return json.get<std::string>();
}

Names json_names(const Json& json, std::string_view what) {
  if (!json.is_array()) reject_value(json, what, "a list of names");
  Names names;
  for (const Json& item : json) names.push_back(json_text(item, fmt::format("an entry of {}", what)));
  return names;
}

Shape json_sizes(const Json& json, std::string_view what) {
  if (!json.is_array() || std::ssize(json) > limits::kRank) {
    reject_value(json, what, fmt::format("a list of at most {} integers", limits::kRank));
  }
  Shape sizes;
  for (const Json& item : json)
    sizes.push_back(json_integer(item, fmt::format("an entry of {}", what), 0, INT64_MAX));
  return sizes;
}

Value json_value(const Json& json, std::string_view what) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_string()) return json.get<std::string>();
  if (!json.is_number()) reject_value(json, what, "a number, a string, true or false");
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)) {
    return json.get<double>();
  }
  return json.get<int64_t>();
}

Json to_json(const Value& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

}  // namespace attncheck
