#include "harness/diagnose/rerunner.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {

Rerunner::Rerunner(Contract contract, KernelFn kernel, Seconds time)
    : contract_(std::move(contract)),
      kernel_(std::move(kernel)),
      deadline_(std::chrono::steady_clock::now() + time) {}

std::optional<JudgedCase> Rerunner::run(Case c) const {
  if (!has_kernel() || is_out_of_time()) return std::nullopt;
  c.actual.clear();
  try {
    CaseCheck check(std::move(c), contract_);
    if (check.run(kernel_).outcome == Outcome::skip) return std::nullopt;
    return judged_case(check);
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

bool Rerunner::passes(const Case& c) const {
  const auto once = [&] {
    const std::optional<JudgedCase> ran = run(c);
    return ran && ran->verdict.outcome == Outcome::pass;
  };
  const bool first = once();
  return first && once();
}

bool Rerunner::fails(const Case& c) const {
  const std::optional<JudgedCase> ran = run(c);
  return ran && ran->verdict.failed();
}

bool Rerunner::same_outcome(const JudgedCase& a, const JudgedCase& b) const {
  if (a.verdict.kind != b.verdict.kind || a.c.actual.size() != b.c.actual.size()) return false;
  if (a.c.actual.empty()) return true;
  const Tensors theirs = operation().defined_outputs(b.c, contract_, b.c.actual);
  return std::ranges::all_of(
      operation().defined_outputs(a.c, contract_, a.c.actual),
      [&](const auto& output) { return first_difference(output.second, theirs.at(output.first)) < 0; });
}

Case with_placement(const JudgedCase& judged, const PlacementChange& change) {
  Placement placement = judged.placement;
  change(placement);
  Case c = judged.c;
  c.placement = placement.to_json();
  return c;
}

Tensor mapped(const Tensor& tensor, const std::function<double(double, int64_t)>& change) {
  Tensor copy = tensor.clone();
  const Tensor flat = copy.reshaped({copy.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), change(flat.real(i), i));
  return copy;
}

}  // namespace attncheck
