// How NaNs and infinities came about. Each distinct story is kept once, and a tag holds its number.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "emulator/ptx/trace/tags.h"

namespace attncheck::emulator::ptx::tracing {

struct Number {
  double value = 0;
  NumberTag tag;
};

NumberClass class_of(double value);

// What one instruction did.
struct Step {
  const Meaning* at = nullptr;
  Operation operation = Operation::other;
  NumberClass first = NumberClass::unknown, second = NumberClass::unknown;  // its operands
  NumberClass result = NumberClass::unknown;
  auto operator<=>(const Step&) const = default;
};

enum class Origin : uint8_t { load, unwritten_shared, unwritten_local, arithmetic, untagged };

struct Story {
  // Kernels mean something by -inf, so only a conversion's overflow is taken to make a wrong one.
  bool begins_harmlessly() const;

  // `detail` is the tag's. `place` says where that address is, as in "v_cache, at byte 64".
  std::string describe_start(uint64_t detail, const std::string& place) const;
  std::string describe_mixing() const;

  Origin origin = Origin::load;
  Step start;
  Step mixing;  // where an infinity became NaN, or else where a value from memory first met other numbers
  auto operator<=>(const Story&) const = default;
};

class Stories {
 public:
  const Story& operator[](uint64_t number) const { return stories_[number]; }

  // For bytes that are read from memory, and may or may not be a number.
  NumberTag read(const Meaning& at, Origin origin, uint64_t address);

  // Such bytes have now been used as a number, which is not finite.
  NumberTag confirm(NumberTag tag, double value);

  // The tag of a `result` that is not finite. `second` is null if there is one operand.
  NumberTag follow(const Meaning& at, Operation operation, const Number& first, const Number* second,
                   double result);
  NumberTag follow_fma(const Meaning& at, const Number& a, const Number& b, const Number& c, double result);

 private:
  NumberTag tag_of(const Story& story, uint64_t detail, NumberClass holds);

  std::vector<Story> stories_ = std::vector<Story>(NumberTag::kUnwritten + 1);
  std::map<Story, uint32_t> numbers_;
  uint32_t latest_ = 0;
};

}  // namespace attncheck::emulator::ptx::tracing
