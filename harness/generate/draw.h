// Random choices that stay inside the allowed settings.
#pragma once

#include <rapidcheck/Random.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "harness/generate/given.h"
#include "harness/types/settings.h"

namespace attncheck {

class Draw {
 public:
  using Weighted = std::vector<std::pair<std::string, double>>;

  Draw(const rc::Random& random, const AllowedSettings& allowed, const Given& given = {})
      : random_(random), allowed_(allowed), given_(given) {}

  uint64_t bits() { return random_.next(); }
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

  // A setting's value that follows from earlier choices, and a setting that they leave without meaning.
  void require(const std::string& name, const Value& value);
  void leave_out(const std::string& name);

  // Gives up on this draw, so that another is made.
  void rule_out(const std::string& name);

  const AllowedSettings& allowed() const { return allowed_; }
  const Given& given() const { return given_; }

  // The setting that this draw could not satisfy, or empty.
  const std::string& conflict() const { return conflict_; }

 private:
  Value number(const std::string& name, const std::function<Value()>& propose);

  rc::Random random_;
  const AllowedSettings& allowed_;
  Given given_;
  std::string conflict_;
};

}  // namespace attncheck
