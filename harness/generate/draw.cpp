#include "harness/generate/draw.h"

#include <algorithm>
#include <cmath>

namespace attncheck {

double Draw::real(double least, double most) {
  return least + (most - least) * static_cast<double>(bits() >> 11U) * 0x1p-53;
}

int64_t Draw::between(int64_t least, int64_t most) {
  return most <= least ? least
                       : least + static_cast<int64_t>(bits() % static_cast<uint64_t>(most - least + 1));
}

int64_t Draw::log_between(int64_t least, int64_t most) {
  const double drawn =
      std::exp(real(std::log(static_cast<double>(least)), std::log(static_cast<double>(most + 1))));
  return std::max(least, std::min(most, static_cast<int64_t>(drawn)));
}

bool Draw::flag(const std::string& name, double probability) {
  const bool wanted = chance(probability);
  return allowed_.allows(name, wanted) ? wanted : !wanted;
}

bool Draw::flag_if(bool possible, const std::string& name, double probability) {
  const bool on = flag(name, possible ? probability : 0);
  if (on && !possible) rule_out(name);
  return on;
}

std::string Draw::choice(const std::string& name, Weighted options) {
  allowed_.expect_setting(name);
  for (const auto& option : options) allowed_.setting(name).expect_choice(option.first);
  std::string fallback = options.front().first;
  std::erase_if(options, [&](const auto& option) { return !allowed_.allows(name, option.first); });
  double total = 0;
  for (const auto& option : options) total += option.second;
  double left = real(0, total);
  for (const auto& [value, weight] : options) {
    left -= weight;
    if (left <= 0) return value;
  }
  require(name, fallback);
  return fallback;
}

Value Draw::number(const std::string& name, const std::function<Value()>& propose) {
  const std::vector<Value> listed = allowed_.listed(name);
  if (!listed.empty()) return listed[between(0, std::ssize(listed) - 1)];
  Value value = propose();
  for (int attempt = 0; attempt < 8 && !allowed_.allows(name, value); ++attempt) value = propose();
  if (const auto* integer = std::get_if<int64_t>(&value)) value = allowed_.nearest(name, *integer);
  require(name, value);
  return value;
}

int64_t Draw::integer(const std::string& name, const std::function<int64_t()>& propose) {
  return std::get<int64_t>(number(name, [&] { return Value(propose()); }));
}

Value Draw::optional(const std::string& name, double probability, const std::function<Value()>& propose) {
  Value off = allowed_.setting(name).off.value_or(false);
  const bool on = allowed_.allows_on(name) && (chance(probability) || !allowed_.allows(name, off));
  return on ? number(name, propose) : off;
}

void Draw::require(const std::string& name, const Value& value) {
  if (!allowed_.allows(name, value)) rule_out(name);
}

void Draw::leave_out(const std::string& name) {
  if (allowed_.is_pinned(name)) rule_out(name);
}

void Draw::rule_out(const std::string& name) {
  if (conflict_.empty()) conflict_ = name;
}

}  // namespace attncheck
