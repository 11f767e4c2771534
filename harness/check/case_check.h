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

  // Makes every call that the case needs, and returns the verdict.
  const Verdict& run(const KernelFn& kernel);
  const Verdict& verdict() const { return verdict_; }

  // The call that run() makes first; nothing if the case is skipped. It points into this object.
  std::optional<Call> first_call() const;

  // For outputs that came from elsewhere. Wrong names, types and shapes are bad input.
  Verdict judge(const Tensors& actual) const;

  // The case with its defaults filled in, the contract, and the kernel's outputs if it gave any.
  const Case& record() const { return case_; }
  const Contract& contract() const { return contract_; }
  const Placement& placement() const { return placement_; }
  const CaseInfo& info() const { return info_; }
  SettingValues setting_values() const;
  std::string summary() const;
  bool is_empty() const;  // it has no rows to compute, and no slots to store

 private:
  enum class Step : uint8_t { warm_up, main, repeat, alone, piece };

  // The case of the step `warm_up`, `alone` or `piece`.
  struct Extra {
    Case c;
    CaseInfo info;
    int64_t first_row = 0;
  };

  void plan_calls();
  void plan_chunks();
  std::optional<Extra> extra_of(Case c, int64_t first_row) const;
  bool adopt_extra(Case c, int64_t first_row);
  const Extra* extra_for(size_t step) const;
  bool allows(Poison poison) const;
  std::string against_conventions() const;
  Call call_for(size_t step) const;
  Verdict assess(Step step, const Tensors& outputs);
  Verdict assess_piece(const Extra& piece, const Tensors& outputs) const;
  Verdict judge_part(const Case& part, const Tensors& outputs, const std::string& how) const;

  const Operation* operation_;
  Case case_;
  Contract contract_;
  CaseInfo info_;
  Placement placement_;
  Extra extra_;
  std::vector<Extra> pieces_;  // of the last steps
  Tensors whole_;  // the defined outputs that they must repeat: of the call `alone`, or else the main one
  std::vector<Step> steps_;
  Verdict verdict_;
};

// Rejects `actual.*` tensors whose names, types or shapes are not those of `outputs`.
void expect_outputs(const Tensors& given, const std::vector<Output>& outputs);

}  // namespace attncheck
