// Makes a RapidCheck generator from three functions: draw a spec, list smaller specs, build a case.
#pragma once

#include <rapidcheck.h>

#include <functional>
#include <vector>

#include "core/error.h"
#include "harness/draw.h"
#include "harness/operation.h"

namespace attncheck {

// Collects the specs that differ from one by a single step toward the simplest. Earlier ones are tried first.
// A step may leave the contract: such a case is skipped, and so is not taken.
template <class Spec>
class Shrinks {
 public:
  explicit Shrinks(const Spec& spec) : spec_(spec) {}

  void change(const std::function<void(Spec&)>& step) {
    Spec smaller = spec_;
    step(smaller);
    if (smaller != spec_) found_.push_back(std::move(smaller));
  }

  template <class Field>
  void set(Field Spec::* field, const std::type_identity_t<Field>& simplest) {
    change([&](Spec& spec) { spec.*field = simplest; });
  }

  // Tries `least`, then values ever closer to the present one.
  void lower(int64_t present, int64_t least, const std::function<void(Spec&, int64_t)>& assign) {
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

// Spec has draw(Draw&, settings), shrinks(), build(contract) and traits().
template <class Spec>
rc::Gen<Recipe> generator_of(const GeneratorSettings& given) {
  return [settings = std::make_shared<const GeneratorSettings>(given)](const rc::Random& seeded,
                                                                       int /*size*/) {
    constexpr int kAttempts = 2000;
    rc::Random random = seeded;
    for (int attempt = 1;; ++attempt) {
      Draw draw(random.split(), settings->contract.supports);
      Spec drawn = Spec::draw(draw, *settings);
      if (draw.conflict().empty()) {
        const auto shrinks = [](const Spec& spec) { return rc::seq::fromContainer(spec.shrinks()); };
        return rc::shrinkable::map(
            rc::shrinkable::shrinkRecur(std::move(drawn), shrinks), [settings](const Spec& spec) {
              return Recipe{[settings, spec] { return spec.build(settings->contract); }, spec.traits()};
            });
      }
      if (attempt == kAttempts) {
        reject("no case fits the contract and --set together: '{}' conflicts with the rest", draw.conflict());
      }
    }
  };
}

}  // namespace attncheck
