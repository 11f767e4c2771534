// The steps by which a failing spec gets simpler.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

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

  template <class Field, class Owner>
  void set(Field Owner::* field, const std::type_identity_t<Field>& simplest) {
    change([&](Spec& spec) { spec.*field = simplest; });
  }

  template <class Field, class Owner>
  void set_each(Field Owner::* field, const std::vector<Field>& simpler) {
    for (const Field& value : simpler) set(field, value);
  }

  // The steps of a member that has shrinks() of its own.
  template <class Part, class Owner>
  void part(Part Owner::* field) {
    set_each(field, (spec_.*field).shrinks());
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

  const Spec& spec() const { return spec_; }
  std::vector<Spec> take() { return std::move(found_); }

 private:
  const Spec& spec_;
  std::vector<Spec> found_;
};

}  // namespace attncheck
