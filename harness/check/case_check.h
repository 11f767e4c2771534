// One case against one contract: the calls that it takes, and the verdict on their results.
#pragma once

#include <optional>
#include <vector>

#include "harness/types/call.h"
#include "harness/types/operation.h"
#include "harness/types/placement.h"

namespace attncheck {

class CaseCheck {
 public:
  // Rejects bad input.
  CaseCheck(Case c, Contract contract);

  // Why the contract does not cover this case, or empty.
  std::string unsupported() const;

  // Pulled: while next() gives a call, run it and submit what came of it. Then verdict() holds.
  std::optional<Case> next() const;
  void submit(const CallResult& call_result);
  const Verdict& verdict() const { return verdict_; }

  // That loop.
  const Verdict& run(const KernelFn& execute);

  // For outputs that came from elsewhere. Wrong names, types and shapes are bad input.
  Verdict judge(const Tensors& actual) const;

  // The case with its defaults filled in, the contract, and the kernel's outputs if it gave any.
  const Case& record() const { return case_; }
  const CaseInfo& info() const { return info_; }
  SettingValues setting_values() const;
  std::string summary() const;

 private:
  enum class Step : uint8_t { other, main, again, alone };

  // The case of the step `other` or `alone`.
  struct Extra {
    Case c;
    CaseInfo info;
    int64_t first_row = 0;
  };

  void plan_calls();
  bool adopt_extra(Case c, int64_t first_row);
  bool allows(Poison poison) const;
  std::string against_conventions() const;
  Case call_for(const Case& c, const CaseInfo& info) const;
  Verdict assess(Step step, const Tensors& outputs);

  const Operation* operation_;
  Case case_;
  Contract contract_;
  CaseInfo info_;
  Placement placement_;
  Extra extra_;
  std::vector<Step> steps_;
  size_t done_ = 0;
  Verdict verdict_;
};

// Rejects `actual.*` tensors whose names, types or shapes are not those of the signature.
void expect_outputs(const Tensors& given, const std::vector<Output>& outputs);

}  // namespace attncheck
