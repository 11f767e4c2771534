#include "harness/generate/draw.h"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

// Enough for a value that is proposed once in 40 times.
constexpr int kProposalsForAWish = 128;

}  // namespace

void Steering::add(Wish wish) {
  std::erase_if(wishes,
                [&](const Wish& old) { return old.setting == wish.setting && old.turn == wish.turn; });
  wishes.push_back(std::move(wish));
}

Draw::Draw(Steering steering, const AllowedSettings& allowed, const Given& given)
    : allowed_(allowed), given_(given) {
  const KeyedRandom stream(steering.seed);
  state_ = std::make_shared<State>(State{std::move(steering), stream});
}

Draw::Draw(const Draw& outer, const AllowedSettings& allowed)
    : state_(outer.state_), allowed_(allowed), given_(outer.given_) {}

uint64_t Draw::bits() { return KeyedRandom(next() ^ state_->steering.values_seed).bits(); }

double Draw::real(double least, double most) {
  return least + (most - least) * static_cast<double>(next() >> 11U) * 0x1p-53;
}

int64_t Draw::between(int64_t least, int64_t most) {
  const uint64_t drawn = next();
  return most <= least ? least
                       : least + static_cast<int64_t>(drawn % static_cast<uint64_t>(most - least + 1));
}

int64_t Draw::log_between(int64_t least, int64_t most) {
  const double drawn =
      std::exp(real(std::log(static_cast<double>(least)), std::log(static_cast<double>(most + 1))));
  return std::max(least, std::min(most, static_cast<int64_t>(drawn)));
}

void Draw::switch_to(KeyedRandom stream) {
  state_->stream = stream;
  state_->used = 0;
}

std::optional<Value> Draw::grant(const Wish& wish, KeyedRandom stream, const std::function<Value()>& sample) {
  if (wish.value) return allowed_.allows(wish.setting, *wish.value) ? wish.value : std::nullopt;
  switch_to(stream[static_cast<int64_t>(wish.salt)]);
  for (int proposal = 0; proposal < kProposalsForAWish; ++proposal) {
    Value value = sample();
    if (!wish.accepts || wish.accepts(value)) return value;
  }
  return std::nullopt;
}

Value Draw::choose(const std::string& name, bool is_open, const std::function<Value()>& sample) {
  Chosen& chosen = state_->choices[name];
  const int64_t turn = std::ssize(chosen.drawn);
  const KeyedRandom stream = KeyedRandom(state_->steering.seed)(name)[turn];
  KeyedRandom after = stream[-1];
  std::optional<Value> value;
  for (const Wish& wish : state_->steering.wishes) {
    if (wish.turn != turn || wish.setting != name) continue;
    if (is_open) value = grant(wish, stream[-2], sample);
    if (!wish.accepts && !wish.value) after = after[static_cast<int64_t>(wish.salt)];
  }
  if (!value) {
    switch_to(stream);
    value = sample();
  }
  switch_to(after);
  if (!allowed_.allows(name, *value)) rule_out(name);
  chosen.drawn.push_back(*value);
  chosen.values.push_back(*value);
  chosen.is_open = chosen.is_open || is_open;
  return *value;
}

bool Draw::flag(const std::string& name, double probability) {
  const bool may_be_on = allowed_.allows(name, true);
  const bool is_free = may_be_on && allowed_.allows(name, false);
  return std::get<bool>(choose(name, is_free && probability > 0 && probability < 1,
                               [&] { return is_free ? chance(probability) : may_be_on; }));
}

bool Draw::flag_if(bool possible, const std::string& name, double probability) {
  const bool on = flag(name, possible ? probability : 0);
  if (on && !possible) rule_out(name);
  return on;
}

std::string Draw::choice(const std::string& name, Weighted options) {
  allowed_.expect_setting(name);
  for (const auto& option : options) allowed_.setting(name).expect_choice(option.first);
  const std::string fallback = options.front().first;
  std::erase_if(options, [&](const auto& option) { return !allowed_.allows(name, option.first); });
  double total = 0;
  for (const auto& option : options) total += option.second;
  return std::get<std::string>(choose(name, options.size() > 1, [&] {
    double left = real(0, total);
    for (const auto& [value, weight] : options) {
      left -= weight;
      if (left <= 0) return value;
    }
    return std::string(fallback);
  }));
}

Value Draw::number(const std::string& name, const std::vector<Value>& listed,
                   const std::function<Value()>& propose) {
  if (!listed.empty()) return listed[between(0, std::ssize(listed) - 1)];
  Value value = propose();
  for (int attempt = 0; attempt < 8 && !allowed_.allows(name, value); ++attempt) value = propose();
  if (const auto* integer = std::get_if<int64_t>(&value)) value = allowed_.nearest(name, *integer);
  return value;
}

int64_t Draw::integer(const std::string& name, const std::function<int64_t()>& propose) {
  const std::vector<Value> listed = allowed_.listed(name);
  return std::get<int64_t>(choose(name, listed.size() != 1,
                                  [&] { return number(name, listed, [&] { return Value(propose()); }); }));
}

Value Draw::optional(const std::string& name, double probability, const std::function<Value()>& propose) {
  const Value off = allowed_.setting(name).off.value_or(false);
  const bool may_be_on = allowed_.allows_on(name);
  const bool may_be_off = allowed_.allows(name, off);
  return choose(name, may_be_on && (probability > 0 || !may_be_off), [&] {
    return may_be_on && (chance(probability) || !may_be_off) ? number(name, allowed_.listed(name), propose)
                                                             : off;
  });
}

void Draw::require(const std::string& name, const Value& value) { require_each(name, {value}); }

void Draw::require_each(const std::string& name, const std::vector<Value>& values) {
  for (const Value& value : values) {
    if (!allowed_.allows(name, value)) rule_out(name);
  }
  state_->choices[name].values = values;
}

void Draw::leave_out(const std::string& name) {
  if (allowed_.is_pinned(name)) rule_out(name);
  state_->choices[name].values.clear();
}

void Draw::rule_out(const std::string& name) {
  if (conflict_.empty()) conflict_ = name;
}

}  // namespace attncheck
