// A kernel that has no such output may say so. One that skips it in some rows or cases has a bug.
#include <algorithm>

#include "core/error.h"
#include "harness/diagnose/experiments.h"
#include "harness/types/causes.h"

namespace attncheck {
namespace {

constexpr int64_t kConfirmingCases = 8;
constexpr int64_t kMostCasesTried = 24;  // some are skipped, or have no rows

bool is_never_written(const Tensor& output) {
  const Tensor flat = output.reshaped({output.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i) {
    if (!is_unwritten(flat.at(i), flat.dtype)) return false;
  }
  return true;
}

// Keeps the names whose output the kernel left untouched. Returns whether the case could have shown
// otherwise.
bool keep_untouched(Names& names, const Tensors& actual) {
  std::erase_if(names, [&](const std::string& name) {
    return actual.contains(name) && !is_never_written(actual.at(name));
  });
  return std::ranges::all_of(
      names, [&](const std::string& name) { return actual.contains(name) && actual.at(name).numel() > 0; });
}

}  // namespace

std::optional<Diagnosis> omitted_outputs(const JudgedCase& failed,
                                         const std::function<Case(int64_t n)>& other_case,
                                         const Rerunner& rerunner) {
  if (failed.verdict.kind != FailureKind::unwritten || !other_case) return std::nullopt;
  Names names = rerunner.operation().schema.optional_outputs;
  std::erase_if(names, [&](const std::string& name) { return !failed.c.actual.contains(name); });
  keep_untouched(names, failed.c.actual);
  int64_t confirming = 0;
  for (int64_t n = 0; n < kMostCasesTried && confirming < kConfirmingCases; ++n) {
    if (!contains(names, failed.verdict.output) || rerunner.is_out_of_time()) return std::nullopt;
    const std::optional<JudgedCase> other = rerunner.run(other_case(n));
    if (other && keep_untouched(names, other->c.actual)) ++confirming;
  }
  if (confirming < kConfirmingCases || !contains(names, failed.verdict.output)) return std::nullopt;
  Names omits = rerunner.contract().omits;
  omits.insert(omits.end(), names.begin(), names.end());
  return Diagnosis{cause::kUnwritten,
                   fmt::format(R"(no element of {} is written, here or in {} other cases; a kernel without )"
                               R"(such an output declares "omits": ["{}"])",
                               join(names, " or "), confirming, join(omits, R"(", ")"))};
}

}  // namespace attncheck
