#include "harness/diagnosis/lab.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {

Lab::Lab(const Case& c, Examiner examine, Seconds time)
    : operation_(&operation_named(c.op)),
      contract_(operation_->contract(c.contract)),
      examine_(std::move(examine)),
      deadline_(std::chrono::steady_clock::now() + time) {}

std::optional<Witness> Lab::run(Case c) const {
  if (!has_kernel() || is_out_of_time()) return std::nullopt;
  c.actual.clear();
  try {
    Examination examination(std::move(c), contract_);
    examine_(examination);
    if (examination.verdict().outcome == Outcome::skip) return std::nullopt;
    return Witness{examination.record(), examination.verdict()};
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

bool Lab::passes(const Case& c) const {
  const auto once = [&] {
    const std::optional<Witness> ran = run(c);
    return ran && ran->verdict.outcome == Outcome::pass;
  };
  const bool first = once();
  return first && once();
}

bool Lab::fails(const Case& c) const {
  const std::optional<Witness> ran = run(c);
  return ran && ran->verdict.failed();
}

bool Lab::same_outcome(const Witness& a, const Witness& b) const {
  if (a.verdict.fault != b.verdict.fault || a.c.actual.size() != b.c.actual.size()) return false;
  if (a.c.actual.empty()) return true;
  const Tensors theirs = operation_->specified(b.c, contract_, b.c.actual);
  return std::ranges::all_of(operation_->specified(a.c, contract_, a.c.actual), [&](const auto& output) {
    return first_difference(output.second, theirs.at(output.first)) < 0;
  });
}

Case with_placement(Case c, const std::function<void(Placement&)>& change) {
  Placement placement = Placement::parse(c.placement);
  change(placement);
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
