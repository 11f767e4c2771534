// Experiments on one argument's values. A change of values may also hide a bug that has nothing to do with
// that argument, so each has a control, which must come out the other way.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnose/index_maps.h"
#include "harness/diagnose/patterns.h"

namespace attncheck {
namespace {

using ValueChange = std::function<double(double)>;

// The value at which an argument has no effect, and two at which it has.
struct Neutral {
  const char* words;
  ValueChange neutral;
  ValueChange lower;
  ValueChange higher;
};

ValueChange always(double value) {
  return [value](double /*x*/) { return value; };
}

ValueChange times(double factor) {
  return [factor](double x) { return factor * x; };
}

std::optional<Neutral> neutral_of(const std::string& name) {
  if (name == "pow2_scale") return std::nullopt;
  if (is_descale(name) || name == "scale") return Neutral{"1", always(1), always(0.5), always(2)};
  if (name == "alibi_slopes") return Neutral{"0", always(0), times(0.5), times(2)};
  if (name == "softcap") return Neutral{"far above every score", always(1e6), times(0.5), times(2)};
  if (name == "sinks")
    return Neutral{"far below every score", always(-30000), [](double x) { return x - 1; },
                   [](double x) { return x + 1; }};
  return std::nullopt;
}

Case with_values(Case c, const std::string& name, const ValueChange& change) {
  if (c.inputs.contains(name)) {
    c.inputs[name] = mapped(c.inputs[name], [&](double x, int64_t /*i*/) { return change(x); });
  } else {
    c.params[name] = change(as_real(c.params.at(name)).value_or(0));
  }
  return c;
}

// An error near its bound can vanish under almost any change.
Strength if_plainly_wrong(const HypothesisTester& tester, Strength strength) {
  const double share = tester.verdict().share;
  return share == 0 || share > 10 ? strength : Strength::slight;
}

void make_neutral(HypothesisTester& tester, const std::string& name) {
  const std::optional<Neutral> values = neutral_of(name);
  const std::string claim = name + " is misapplied";
  if (!values || !tester.wants_claim(claim)) return;
  const Rerunner& kernel = tester.rerunner();
  const auto with = [&](const ValueChange& change) { return with_values(tester.c(), name, change); };
  if (!kernel.passes(with(values->neutral)) || !kernel.fails(with(values->lower)) ||
      !kernel.fails(with(values->higher)))
    return;
  tester.accept({name == "sinks" ? cause::kWrongSink : cause_of_misreading(tester.c(), name), claim,
                 fmt::format("the case passes once that is {}, and fails at other values", values->words),
                 Evidence::circumstantial},
                if_plainly_wrong(tester, Strength::strong));
}

// If each entry gives a pass when it serves for all, no value is to blame, but which one is read.
void make_alike(HypothesisTester& tester, const std::string& name) {
  constexpr int64_t kMostTried = 6;
  const Tensor& input = tester.c().inputs.at(name);
  const std::string claim = fmt::format("the wrong entry of {} is read", name);
  const bool is_by_row =
      is_descale(name) || contains({"sinks", "alibi_slopes", "temperature", "top_k", "top_p", "min_p"}, name);
  if (!is_by_row || input.numel() < 2 || !tester.wants_claim(claim)) return;
  const int64_t tried = std::min(input.numel(), kMostTried);
  for (int64_t n = 0; n < tried; ++n) {
    const double value = input.reshaped({input.numel()}).real(n * (input.numel() - 1) / (tried - 1));
    const std::optional<JudgedCase> ran = tester.rerunner().run(with_values(tester.c(), name, always(value)));
    if (!ran || ran->verdict.outcome != Outcome::pass) return;
  }
  tester.accept({cause_of_wrong_index(tester.c(), name, 0), claim,
                 "the case passes once its entries are all the same", Evidence::circumstantial},
                if_plainly_wrong(tester, Strength::fair));
}

}  // namespace

void neutral_arguments(HypothesisTester& tester) {
  if (!tester.rerunner().has_kernel() || tester.verdict().kind != FailureKind::wrong) return;
  for (const auto& input : tester.c().inputs) {
    make_alike(tester, input.first);
    make_neutral(tester, input.first);
  }
  for (const auto& [name, value] : tester.c().params) {
    if (as_real(value).value_or(0) != 0) make_neutral(tester, name);
  }
}

// Once all pages are alike, it no longer matters which one is read. Turning them round instead changes as
// many values, and must not help.
void alike_pages(HypothesisTester& tester, const char* name) {
  const Case& c = tester.c();
  const char* part = std::string_view(name).ends_with("cache") ? "page" : "row";
  const std::string claim = "K is read from the wrong page or row";
  if (!c.inputs.contains(name) || c.inputs.at(name).shape[0] < 2 ||
      tester.verdict().kind != FailureKind::wrong || !tester.wants_claim(claim))
    return;
  const Tensor& pages = c.inputs.at(name);
  Case alike = c;
  alike.inputs[name] = gathered(pages, 0, [](int64_t /*i*/) { return 0; });
  Case turned = c;
  turned.inputs[name] = gathered(pages, 0, [&](int64_t i) { return (i + 1) % pages.shape[0]; });
  if (!tester.rerunner().passes(alike) || !tester.rerunner().fails(turned)) return;
  tester.accept({cause::kWrongKeys, claim, fmt::format("it passes once all {}s of {} are alike", part, name),
                 Evidence::circumstantial},
                if_plainly_wrong(tester, Strength::strong));
}

}  // namespace attncheck
