#include "emulator/ptx/trace/stories.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>

namespace attncheck::emulator::ptx::tracing {
namespace {

std::string words_for(NumberClass number) {
  switch (number) {
    case NumberClass::nan: return "NaN";
    case NumberClass::plus_infinity: return "inf";
    case NumberClass::minus_infinity: return "-inf";
    case NumberClass::zero: return "0";
    default: return "a number";
  }
}

std::string formula_of(const Step& step, const std::string& first) {
  const std::string second = words_for(step.second);
  const Operation operation = step.second == NumberClass::unknown ? Operation::other : step.operation;
  switch (operation) {
    case Operation::add: return first + " plus " + second;
    case Operation::sub: return first + " minus " + second;
    case Operation::mul:
      return step.second == NumberClass::zero ? "0 times " + first : first + " times " + second;
    case Operation::div: return first + " / " + second;
    default:
      if (step.at->opcode == "rcp") return "1 / " + first;
      return (step.at->opcode == "cvt" ? "the conversion" : step.at->opcode) + " of " + first;
  }
}

// How much an operand has to say about a result that is not finite.
int weight_of(const Number& number) {
  if (std::isfinite(number.value)) return 0;
  return (std::isnan(number.value) ? 3 : 1) + (number.tag.story != 0 ? 1 : 0);
}

}  // namespace

NumberClass class_of(double value) {
  if (std::isnan(value)) return NumberClass::nan;
  if (std::isinf(value)) return value > 0 ? NumberClass::plus_infinity : NumberClass::minus_infinity;
  return value == 0 ? NumberClass::zero : NumberClass::finite;
}

bool Story::begins_harmlessly() const {
  return start.result == NumberClass::minus_infinity && start.at->opcode != "cvt";
}

std::string Story::describe_start(uint64_t detail, const std::string& place) const {
  const std::string result = words_for(start.result);
  switch (origin) {
    case Origin::load: return fmt::format("loads {} from {}", result, place);
    case Origin::unwritten_shared: return "reads shared memory that no thread has written";
    case Origin::unwritten_local: return "reads local memory that the thread has not written";
    case Origin::untagged: return "uses a NaN that is a constant, or that integer instructions made";
    default: break;
  }
  const auto operand = std::bit_cast<float>(static_cast<uint32_t>(detail));
  const std::string formula = formula_of(
      start, start.first == NumberClass::finite ? fmt::format("{:.5g}", operand) : words_for(start.first));
  if (start.result == NumberClass::nan || start.first == NumberClass::zero ||
      start.second == NumberClass::zero)
    return fmt::format("computes {}, which is {}", formula, result);
  const std::string_view type = name_of(start.at->to);
  return fmt::format("{} overflows {}", formula, type.substr(0, type.find('x')));
}

std::string Story::describe_mixing() const {
  const std::string formula = formula_of(mixing, words_for(mixing.first));
  if (mixing.result != NumberClass::nan || start.result == NumberClass::nan)
    return fmt::format("mixes the {} with other numbers: {}", words_for(start.result), formula);
  return fmt::format("computes {}, which is NaN", formula);
}

// Once there is no room for another story, a value goes untagged.
NumberTag Stories::tag_of(const Story& story, uint64_t detail, NumberClass holds) {
  if (stories_[latest_] != story) {
    const auto found = numbers_.find(story);
    if (found == numbers_.end() && stories_.size() == NumberTag::kStories) return {};
    latest_ = found == numbers_.end() ? stories_.size() : found->second;
    if (found == numbers_.end()) numbers_.emplace(stories_.emplace_back(story), latest_);
  }
  return {detail, latest_, static_cast<uint64_t>(holds)};
}

NumberTag Stories::read(const Meaning& at, Origin origin, uint64_t address) {
  return tag_of({.origin = origin, .start = {.at = &at}}, address, NumberClass::unknown);
}

NumberTag Stories::confirm(NumberTag tag, double value) {
  Story story = stories_[tag.story];
  story.start.result = class_of(value);
  return tag_of(story, tag.detail, story.start.result);
}

NumberTag Stories::follow(const Meaning& at, Operation operation, const Number& first, const Number* second,
                          double result) {
  const NumberClass holds = class_of(result);
  const Step step{&at, operation, class_of(first.value),
                  second == nullptr ? NumberClass::unknown : class_of(second->value), holds};
  const Number& source = second != nullptr && weight_of(*second) > weight_of(first) ? *second : first;
  const bool makes_nan = std::isnan(result) && !std::isnan(source.value);
  if (std::isfinite(source.value) || source.tag.story == 0) {
    if (std::isnan(source.value)) return tag_of({Origin::untagged, step, {}}, 0, holds);
    if (std::isinf(source.value) && !makes_nan) return {};  // a constant, which masks something
    return tag_of({Origin::arithmetic, step, {}}, std::bit_cast<uint32_t>(static_cast<float>(first.value)),
                  holds);
  }
  Story story = stories_[source.tag.story];
  const bool mixes = second != nullptr && operation >= Operation::add && operation <= Operation::div &&
                     story.origin < Origin::arithmetic && story.mixing.at == nullptr &&
                     !story.begins_harmlessly();
  if (!makes_nan && !mixes) return {source.tag.detail, source.tag.story, static_cast<uint64_t>(holds)};
  story.mixing = step;
  return tag_of(story, source.tag.detail, holds);
}

NumberTag Stories::follow_fma(const Meaning& at, const Number& a, const Number& b, const Number& c,
                              double result) {
  if (std::isnan(c.value) && c.tag.story != 0) return follow(at, Operation::add, c, &a, result);
  Number product{a.value * b.value, {}};
  if (!std::isfinite(product.value)) product.tag = follow(at, Operation::mul, a, &b, product.value);
  return follow(at, Operation::add, product, &c, result);
}

}  // namespace attncheck::emulator::ptx::tracing
