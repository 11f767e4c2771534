// Makes an operation's generator from three functions: draw a spec, list smaller specs, build a case.
#pragma once

#include <memory>
#include <vector>

#include "core/error.h"
#include "harness/generate/draw.h"
#include "harness/types/operation.h"

namespace attncheck {

// Collects the specs that differ from one by a single step toward the simplest. Earlier ones are tried first.
// A step may leave the contract: such a case is skipped, and so is not taken.
template <class Spec>
class Shrinks {
 public:
  explicit Shrinks(const Spec& spec) : spec_(spec) {}

  template <class Step>
  void change(const Step& step) {
    Spec smaller = spec_;
    step(smaller);
    if (smaller != spec_) found_.push_back(std::move(smaller));
  }

  template <class Field>
  void set(Field Spec::* field, const std::type_identity_t<Field>& simplest) {
    change([&](Spec& spec) { spec.*field = simplest; });
  }

  // Tries `least`, then values ever closer to the present one.
  template <class Assign>
  void lower(int64_t present, int64_t least, const Assign& assign) {
    for (int64_t drop = present - least; drop > 0; drop /= 2)
      change([&](Spec& spec) { assign(spec, present - drop); });
  }

  void lower(int64_t Spec::* field, int64_t least) {
    lower(spec_.*field, least, [field](Spec& spec, int64_t value) { spec.*field = value; });
  }

  void lower_to(int64_t Spec::* field, const std::vector<int64_t>& values) {
    for (const int64_t value : values) {
      if (value < spec_.*field) set(field, value);
    }
  }

  std::vector<Spec> take() { return std::move(found_); }

 private:
  const Spec& spec_;
  std::vector<Spec> found_;
};

template <class Spec>
AnySpec any_spec(const Spec& drawn) {
  const auto spec = std::make_shared<const Spec>(drawn);
  const auto shrinks = [spec] {
    std::vector<AnySpec> smaller;
    for (const Spec& candidate : spec->shrinks()) smaller.push_back(any_spec(candidate));
    return smaller;
  };
  return {[spec](const Contract& contract) { return spec->build(contract); }, shrinks,
          spec->setting_values()};
}

// Spec has draw(Draw&, settings), shrinks(), build(contract) and traits().
template <class Spec>
AnySpec generator_of(Draw& draw, const DrawContext& context) {
  const Spec spec = Spec::draw(draw, context);
  return draw.conflict().empty() ? any_spec(spec) : AnySpec{};
}

}  // namespace attncheck
