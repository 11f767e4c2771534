// One generated case from start to finish: examine it and, if it fails, shrink and diagnose it.
#pragma once

#include <chrono>
#include <memory>

#include "harness/check/case_check.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

class PulledDiagnosis;

// Case `index` depends on the seed, the operation and the index alone.
struct CaseSource {
  const Operation* operation = nullptr;
  Contract contract;        // the kernel's own
  AllowedSettings allowed;  // what it supports, narrowed by --set
  Size size = Size::quick;
  uint64_t seed = 0;

  Case generate(int64_t index) const;
  std::string file_name(int64_t index) const;  // under which that case is saved
  void expect_cases() const;                   // rejects a domain whose limits conflict
};

struct CaseResult {
  Verdict verdict;  // of the case as generated
  std::string summary;
  SettingValues setting_values;
  Names features;

  // After a failure: the smallest case found that fails in the same way.
  Case smallest;
  Verdict smallest_verdict;
  std::string smallest_summary;
  int64_t shrink_steps = 0;
  Diagnosis diagnosis;
};

// Pulled, so that any language can own the loop: while next() gives a call, run it and submit the result.
class Trial {
 public:
  // `shrink_time` is asked once, if the case fails. The diagnosis may take as long again; with 0 there is
  // none.
  Trial(const CaseSource& source, int64_t index, std::function<Seconds()> shrink_time);
  ~Trial();

  std::optional<Case> next();
  void submit(const CallResult& call_result);
  const CaseResult& result() const { return result_; }

  // The case that the call from next() belongs to.
  const Case& current() const;

  // That loop.
  const CaseResult& run(const KernelFn& execute);

 private:
  struct Search;

  void examine_current();
  void conclude();
  void start_diagnosis();

  const CaseSource& source_;
  std::function<Seconds()> shrink_time_;
  std::unique_ptr<Search> search_;
  std::unique_ptr<CaseCheck> check_;
  std::unique_ptr<PulledDiagnosis> diagnosis_;
  CaseResult result_;
};

}  // namespace attncheck
