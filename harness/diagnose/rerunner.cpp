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

std::optional<Tensors> Rerunner::outputs_of(Case c) const {
  if (!has_kernel() || is_out_of_time()) return std::nullopt;
  Placement placement = Placement::parse(c.placement);
  placement.calls = Calls::once;
  c.placement = placement.to_json();
  try {
    const CaseCheck check(std::move(c), contract_);
    const std::optional<Call> call = check.first_call();
    if (!call) return std::nullopt;
    CallResult result = kernel_(*call);
    if (result.verdict.outcome != Outcome::pass) return std::nullopt;
    return std::move(result.outputs);
  } catch (const BadInput&) {
    return std::nullopt;
  }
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

Tensor gathered(const Tensor& source, int axis, const std::function<int64_t(int64_t)>& from) {
  const Tensor whole = source.compact();
  Tensor copy = source.clone();
  const int64_t size = source.shape[axis];
  const int64_t bytes = compact_strides(source.shape)[axis] * size_of(source.dtype);
  for (int64_t n = 0; n * bytes < copy.bytes(); ++n) {
    const int64_t other = n - n % size + std::clamp<int64_t>(from(n % size), 0, size - 1);
    std::copy_n(whole.data + other * bytes, bytes, copy.data + n * bytes);
  }
  return copy;
}

}  // namespace attncheck
