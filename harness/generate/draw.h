// Random choices that stay inside the allowed settings.
//
// Each choice of a setting has a random stream of its own, which also serves the nameless choices that follow
// it. So a draw that is repeated with one setting changed keeps whatever does not depend on that setting.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/keyed_random.h"
#include "harness/generate/given.h"
#include "harness/types/settings.h"

namespace attncheck {

// Asks for another outcome of one choice. With neither `accepts` nor `value`, that choice and the nameless
// ones after it are simply made again.
struct Wish {
  std::string setting;
  int64_t turn = 0;  // which of the setting's choices, where each request has its own
  uint64_t salt = 0;

  // The spec proposes again until this holds. So it gets nothing that it would never propose.
  std::function<bool(const Value&)> accepts;
  std::optional<Value> value;  // taken as it is, if it is allowed
};

// All that decides a draw, besides its context.
struct Steering {
  uint64_t seed = 0;
  uint64_t values_seed = 0;  // changes only bits()
  std::vector<Wish> wishes;

  void add(Wish wish);  // in place of one for the same choice
};

// What became of one setting in a draw.
struct Chosen {
  std::vector<Value> drawn;   // in each turn
  std::vector<Value> values;  // that the case will have
  bool is_open = false;       // a wish could have changed it
};

using Choices = std::map<std::string, Chosen, std::less<>>;

class Draw {
 public:
  using Weighted = std::vector<std::pair<std::string, double>>;

  Draw(Steering steering, const AllowedSettings& allowed, const Given& given = {});

  // For a spec inside another, which has limits of its own. The two share their streams and their choices.
  Draw(const Draw& outer, const AllowedSettings& allowed);

  uint64_t bits();  // a seed for the values of tensors
  double real(double least, double most);
  bool chance(double probability) { return real(0, 1) < probability; }
  int64_t between(int64_t least, int64_t most);      // both included
  int64_t log_between(int64_t least, int64_t most);  // small values as likely as large ones, by octave
  int64_t one_of(const std::vector<int64_t>& values) { return values[between(0, std::ssize(values) - 1)]; }

  // Values for settings. What is allowed overrides the probabilities and proposals.
  bool flag(const std::string& name, double probability);
  bool flag_if(bool possible, const std::string& name, double probability);  // else it must be off
  std::string choice(const std::string& name, Weighted options);
  int64_t integer(const std::string& name, const std::function<int64_t()>& propose);
  Value optional(const std::string& name, double probability, const std::function<Value()>& propose);

  // A setting's value that follows from earlier choices, and a setting that they leave without meaning. A
  // spec that changes a value after drawing it says so here, since a run plans its combinations by these.
  void require(const std::string& name, const Value& value);
  void require_each(const std::string& name, const std::vector<Value>& values);
  void leave_out(const std::string& name);

  // Gives up on this draw, so that another is made.
  void rule_out(const std::string& name);

  const AllowedSettings& allowed() const { return allowed_; }
  const Given& given() const { return given_; }

  // The setting that this draw could not satisfy, or empty.
  const std::string& conflict() const { return conflict_; }

  Choices take_choices() { return std::move(state_->choices); }

 private:
  struct State {
    Steering steering;
    KeyedRandom stream;
    int64_t used = 0;  // of the stream
    Choices choices;
  };

  uint64_t next() { return state_->stream[state_->used++].bits(); }
  void switch_to(KeyedRandom stream);
  Value choose(const std::string& name, bool is_open, const std::function<Value()>& sample);
  std::optional<Value> grant(const Wish& wish, KeyedRandom stream, const std::function<Value()>& sample);
  Value number(const std::string& name, const std::vector<Value>& listed,
               const std::function<Value()>& propose);

  std::shared_ptr<State> state_;
  const AllowedSettings& allowed_;
  Given given_;
  std::string conflict_;
};

}  // namespace attncheck
