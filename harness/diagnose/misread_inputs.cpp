#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnose/index_maps.h"
#include "harness/diagnose/patterns.h"

namespace attncheck {
namespace {

class InputSearch {
 public:
  InputSearch(HypothesisTester& tester, const std::string& name)
      : tester_(tester), name_(name), input_(tester.c().inputs.at(name)) {}

  void other_indices(const IndexMaps& maps) const {
    for (int axis = 0; axis < input_.rank(); ++axis) {
      for (const IndexMap& map : maps.of_axis(input_.shape[axis])) {
        attempt(cause_of_wrong_index(tester_.c(), name_, axis),
                fmt::format("{} is read in place of {}", subscripted(name_, input_.rank(), axis, map.words),
                            subscripted(name_, input_.rank(), axis, "i")),
                [&] { return gathered(input_, axis, map.from); });
      }
    }
  }

  void swapped_axes() const {
    for (int axis = 0; axis + 1 < input_.rank(); ++axis) {
      if (input_.shape[axis] < 2 || input_.shape[axis + 1] < 2) continue;
      attempt(cause_of_wrong_index(tester_.c(), name_, input_.rank() - 1),
              fmt::format("{} is read as if its axes {} and {} were swapped", name_, axis, axis + 1), [&] {
                Shape shape = input_.shape;
                std::swap(shape[axis], shape[axis + 1]);
                return input_.reshaped(shape).transposed(axis, axis + 1).clone();
              });
    }
  }

  // What is not read counts as 0, or as -inf if it is a score.
  void early_stops() const {
    for (int axis = 0; is_real(input_.dtype) && axis < input_.rank(); ++axis) {
      const int64_t size = input_.shape[axis];
      const auto stop = [&](int64_t end, const std::string& words) {
        if (end >= size) return;
        attempt(cause::kStopsEarly, fmt::format("axis {} of {} is read only {}", axis, name_, words), [&] {
          Tensor copy = input_.clone();
          copy.slice(axis, end, size).fill(name_ == "logits" ? -kInfinity : 0);
          return copy;
        });
      };
      const std::vector<int64_t> tiles = tiles_below(size + 1);
      for (const int64_t tile : tiles) stop(tile, fmt::format("in its first {} entries", tile));
      for (const int64_t tile : tiles_below(512))
        stop(size / tile * tile, fmt::format("up to a multiple of {}", tile));
      if (!tiles.empty()) stop(tiles.back(), "up to a power of two");
      if (const auto out = tester_.c().actual.find("out"); out != tester_.c().actual.end() && axis > 1)
        stop(out->second.shape.back(), "as far as a value is wide");
      if (size > 1) stop(size - 1, "up to the entry before its last");
    }
  }

  void other_values() const {
    const auto taken = [&](cause::Name cause, const char* words,
                           const std::function<double(double, int64_t)>& change) {
      attempt(cause, name_ + words, [&] { return mapped(input_, change); });
    };
    const cause::Name own = name_ == "sinks" ? cause::kWrongSink : cause_of_misreading(tester_.c(), name_);
    const bool is_index = input_.dtype == DType::i32 || input_.dtype == DType::i64;
    if (!is_index && !is_real(input_.dtype)) return;
    taken(own, " is taken as 0", [](double /*x*/, int64_t /*i*/) { return 0.0; });
    if (is_index) {
      taken(own, "[i] is taken as i", [](double /*x*/, int64_t i) { return static_cast<double>(i); });
      taken(cause::kOffByOne, " is taken as one more",
            [](double x, int64_t /*i*/) { return x < 0 ? x : x + 1; });
      taken(cause::kOffByOne, " is taken as one less",
            [](double x, int64_t /*i*/) { return x <= 0 ? x : x - 1; });
      return;
    }
    taken(own, " is taken as 1", [](double /*x*/, int64_t /*i*/) { return 1.0; });
    taken(cause::kSign, " is negated", [](double x, int64_t /*i*/) { return -x; });
    taken(cause::kSign, " loses its sign", [](double x, int64_t /*i*/) { return std::abs(x); });
    taken(cause::kSign, " is taken as 0 where it is negative",
          [](double x, int64_t /*i*/) { return std::max(x, 0.0); });
  }

 private:
  void attempt(cause::Name cause, const std::string& claim, const std::function<Tensor()>& misread) const {
    if (!tester_.wants_claim(claim)) return;
    const Tensor other = misread();
    if (first_difference(other, input_) < 0) return;
    const auto change = [&](Case& c, Contract& /*terms*/) { c.inputs[name_] = other; };
    const std::optional<Verdict> under = tester_.verdict_if(change);
    if (under && judges_the_same(other) && !tester_.admits_right_outputs(change))
      tester_.accept({cause, claim}, strength_of(tester_.verdict(), *under));
  }

  // A shorter length may turn the wrong rows into padding, which passes whatever it holds.
  bool judges_the_same(const Tensor& misread) const {
    const Operation& operation = tester_.rerunner().operation();
    const Case& c = tester_.c();
    Case other = c;
    other.inputs[name_] = misread;
    const Tensors now = operation.defined_outputs(other, tester_.contract(), c.actual);
    return std::ranges::all_of(operation.defined_outputs(c, tester_.contract(), c.actual),
                               [&](const auto& before) {
                                 const auto found = now.find(before.first);
                                 return found != now.end() && found->second.shape == before.second.shape &&
                                        first_difference(found->second, before.second) < 0;
                               });
  }

  HypothesisTester& tester_;
  const std::string& name_;
  const Tensor& input_;
};

}  // namespace

// Each of some hundred attempts costs a verdict, so a large case only checks the claims of a smaller one.
void misread_inputs(HypothesisTester& tester) {
  const Case& c = tester.c();
  int64_t elements = 0;
  for (const auto& input : c.inputs) elements += input.second.numel();
  const int64_t most = tester.rerunner().has_kernel() ? 1 << 17 : 1 << 13;
  if (tester.is_first() && elements > most) return;
  const IndexMaps maps(tester);
  for (const auto& [name, input] : c.inputs) {
    if (input.numel() == 0 || c.actual.contains(name)) continue;
    const InputSearch search(tester, name);
    search.other_values();
    search.other_indices(maps);
    search.swapped_axes();
    search.early_stops();
  }
}

}  // namespace attncheck
