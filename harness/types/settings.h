// Settings name the ways in which an operation's cases differ. The same names serve in a contract's
// `supports`, in --set, and in the coverage summary.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"
#include "core/value.h"

namespace attncheck {

// Where real kernels change path as a size grows. Each list has the least size of every class but the first.
struct SizeClasses {
  std::vector<int64_t> starts;
  std::string times;  // another setting, if the product of the two has classes too
  std::vector<int64_t> product_starts;
  int64_t tile = 0;  // if it matters whether the size is a multiple of this
};

struct Setting {
  enum class Kind : uint8_t { flag, choice, integer, real };

  std::string name;
  Kind kind = Kind::flag;
  Names choices;
  int64_t least = 0;
  int64_t most = 0;
  std::optional<Value> off;   // if there is such a value, false stands for it and true for any other
  std::optional<Value> only;  // if set, the one value that a contract allows unless it names the setting
  SizeClasses classes;        // of an integer

  // For legal input that few kernels take, and for every setting that is added to a released operation.
  static Setting opt_in(Setting setting, const Value& usual);
  static Setting flag(const char* name);
  static Setting choice(const char* name, const Names& choices, const std::optional<Value>& off = {});
  static Setting integer(const char* name, int64_t least, int64_t most, std::optional<int64_t> off = {});
  static Setting real(const char* name, int64_t least, int64_t most, std::optional<double> off = {});

  // For a choice that our own code names. Throws std::logic_error if there is none of that name.
  void expect_choice(const std::string& choice) const;
};

using Settings = std::vector<Setting>;

// The values that a case gives to settings. A name repeats if each request has its own.
using SettingValues = std::vector<std::pair<std::string, Value>>;

// The values that each setting may take. A name from a user must be known, or it is bad input. A name in our
// own code must be known too, or std::logic_error is thrown.
class AllowedSettings {
 public:
  AllowedSettings() = default;
  explicit AllowedSettings(Settings settings);

  // `limit_json` is a value, a list of values, or {"min", "max", "multiple_of"}.
  void restrict(const std::string& name, const nlohmann::json& limit_json);

  // Rules out one value, whatever the limits say, because the contract lacks the promise that it tests.
  void withhold(const std::string& name, const Value& value, const std::string& promise);

  // Applies NAME=VALUE, which must lie inside the present limits.
  void pin(const std::string& assignment);

  // What to add to a refusal, if the setting is off only because the contract does not name it.
  std::string_view opt_in_hint(std::string_view name) const;

  const Settings& all() const { return settings_; }
  bool has(std::string_view name) const;
  void expect_setting(std::string_view name) const;
  const Setting& setting(std::string_view name) const;
  bool allows(std::string_view name, const Value& value) const;
  bool allows_on(std::string_view name) const;  // some value other than `off`
  bool is_pinned(std::string_view name) const;

  // The values other than `off` that are listed one by one, if that is how the setting is limited.
  std::vector<Value> listed(std::string_view name) const;

  // The allowed integer nearest to `wanted`, if the setting is limited by a range; else `wanted`.
  int64_t nearest(std::string_view name, int64_t wanted) const;

  // Says which value lies outside, if one does.
  std::optional<std::string> first_outside(const SettingValues& setting_values) const;

  // Features are what coverage counts: "causal", "dtype=bf16".
  Names features() const;
  Names features_of(const SettingValues& setting_values) const;

  nlohmann::json to_json() const;  // every setting
  Names describe_limits() const;   // only the limited ones

 private:
  struct Limit {
    std::vector<Value> values;  // if empty, the range applies
    int64_t least = INT64_MIN;
    int64_t most = INT64_MAX;
    int64_t step = 1;
    bool pinned = false;
  };

  struct Withheld {
    Value value;
    std::string promise;
  };

  const Limit* limit_of(std::string_view name) const;
  bool is_withheld(std::string_view name, const Value& value) const;
  void expect_promised(const std::string& name, const Value& value) const;

  Settings settings_;
  std::map<std::string, Limit, std::less<>> limits_;
  std::map<std::string, Withheld, std::less<>> withheld_;
};

}  // namespace attncheck
