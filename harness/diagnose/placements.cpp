#include <algorithm>

#include "core/error.h"
#include "harness/diagnose/experiments.h"
#include "harness/types/causes.h"

namespace attncheck {
namespace {

using Change = std::function<void(Placement&, const std::string& name)>;

// The tensors that must be changed for the case to pass; none if changing all of `names` does not help.
Names culprits(const JudgedCase& failed, const Rerunner& rerunner, Names names, const Change& change) {
  const auto helps = [&](const Names& some) {
    return rerunner.passes(with_placement(failed, [&](Placement& placement) {
      for (const std::string& name : some) change(placement, name);
    }));
  };
  if (names.empty() || !helps(names)) return {};
  for (const std::string& name : Names(names)) {
    Names fewer = names;
    std::erase(fewer, name);
    if (!fewer.empty() && helps(fewer)) names = fewer;
  }
  return names;
}

std::optional<Diagnosis> vary_layouts(const JudgedCase& failed, const Rerunner& rerunner) {
  const Case& c = failed.c;
  const Tensors tensors = shapes_of(c, rerunner.operation().validate(c, rerunner.contract()));
  const Placement& placement = failed.placement;
  Names far;
  for (const auto& [name, tensor] : tensors) {
    if (placement.reach(name, tensor) > INT32_MAX / size_of(tensor.dtype) && tensor.bytes() <= INT32_MAX)
      far.push_back(name);
  }
  const Change bring_near = [&](Placement& p, const std::string& name) {
    if (placement.shift_of(name) > 0) {
      p.far_pages->shift = 1;               // with no shift, page 0 would hide a wrong stride between pages
    } else if (p.layouts.contains(name)) {  // the rows stay apart, so that this is no test of strides
      Shape& strides = p.layouts[name].strides;
      const int axis = far_axis({.shape = tensors.at(name).shape, .strides = strides});
      strides[axis] = 0;
      strides[axis] = round_up(p.reach(name, tensors.at(name)), 256) + 256;
    }
  };
  if (Names names = culprits(failed, rerunner, far, bring_near); !names.empty()) {
    if (placement.shift_of(names[0]) > 0) names = placement.far_pages->caches;  // which move together
    return Diagnosis{cause::kOffsetWrap,
                     fmt::format("an offset into {} is held in 32 bits", join(names, " or ")), "",
                     fmt::format("with all of {} below byte 2^31", join(names, " and "))};
  }

  JudgedCase near = failed;
  for (const std::string& name : far) bring_near(near.placement, name);
  Names laid_out;
  for (const auto& layout : placement.layouts) laid_out.push_back(layout.first);
  const Names names = culprits(near, rerunner, laid_out,
                               [](Placement& p, const std::string& name) { p.layouts.erase(name); });
  if (names.empty()) return std::nullopt;
  Names strides;
  for (const std::string& name : names)
    strides.push_back(fmt::format("{} has strides {}", name, to_string(placement.layouts.at(name).strides)));
  return Diagnosis{cause::kStrides,
                   "strides are ignored, or taken from another tensor: " + join(strides, " and "), "",
                   fmt::format("with {} contiguous", join(names, " and "))};
}

}  // namespace

std::optional<Diagnosis> vary_placement(const JudgedCase& failed, const Rerunner& rerunner) {
  const Case& c = failed.c;
  const auto called = [&](Calls calls) {
    return with_placement(failed, [&](Placement& p) { p.calls = calls; });
  };
  Diagnosis stale{cause::kStaleState,
                  "something of an earlier call is used again: it fails after a call with the same shapes "
                  "and other arguments",
                  "", "when the call is repeated"};
  const std::optional<JudgedCase> again = rerunner.run(c);
  if (!again) return std::nullopt;
  const Calls calls = failed.placement.calls;
  if (!again->verdict.failed()) {
    if (calls != Calls::after_other && rerunner.fails(called(Calls::after_other)) && rerunner.passes(c) &&
        rerunner.fails(called(Calls::after_other)))
      return stale;
    return Diagnosis{.unsure = "it passed when it was run again: a race, or state that another case left"};
  }
  if (calls == Calls::after_other && rerunner.passes(called(Calls::once)) && rerunner.fails(c)) return stale;
  // Another layout may take another path, which rounds differently. A wrong address does more harm than that.
  constexpr double kRoundingShare = 3;
  const Verdict& verdict = failed.verdict;
  if (verdict.kind == FailureKind::wrong && verdict.share > 0 && verdict.share < kRoundingShare)
    return std::nullopt;
  return vary_layouts(failed, rerunner);
}

Names needed_arguments(const JudgedCase& failed, const Rerunner& rerunner) {
  Names changes;
  for (const auto& input : failed.c.inputs) {
    Case other = with_placement(failed, [&](Placement& p) { p.layouts.erase(input.first); });
    other.inputs.erase(input.first);
    if (rerunner.passes(other)) changes.push_back("without " + input.first);
  }
  for (const auto& param : failed.c.params) {
    Case other = failed.c;
    other.params.erase(param.first);
    try {
      if (rerunner.operation().validate(other, rerunner.contract()).params != failed.c.params &&
          rerunner.passes(other))
        changes.push_back("without " + param.first);
    } catch (const BadInput&) {  // NOLINT(bugprone-empty-catch): the parameter is required
    }
  }
  return changes;
}

}  // namespace attncheck
