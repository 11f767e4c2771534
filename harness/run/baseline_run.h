// The part of a run that a baseline adds: after each operation's generated cases, its stored ones.
#pragma once

#include <atomic>
#include <span>

#include "harness/baseline/file.h"
#include "harness/run/live_report.h"

namespace attncheck {

class BaselineRun {
 public:
  // Reads the file, and rejects one that does not fit the run. `device` is the kind of processor.
  BaselineRun(LiveReport& live, const Selection& selection, const std::string& device);

  // Adds to the report's last operation. There is a kernel for each job.
  void run(const CaseSource& source, std::span<const KernelFn> kernels);

  // Writes the file, if the run is an update and has passed.
  void finish();

 private:
  BaselineRecord check_stored(const CaseSource& source, const baseline::StoredCase& stored,
                              const KernelFn& kernel);
  std::optional<BaselineRecord> store(const CaseSource& source, baseline::StoredCase& fresh,
                                      const KernelFn& kernel);
  std::vector<baseline::StoredCase> cases_to_run(const std::vector<baseline::StoredCase>& old) const;
  std::string known_reason(const CaseCheck& check) const;
  BaselineRecord record_of(const CaseCheck& check, const baseline::StoredCase* old, int64_t index) const;
  void keep_failure(const CaseCheck& check, CaseRecord& record, const KernelFn& kernel);
  void keep_changed_case(const CaseSource& source);
  std::filesystem::path save(const Case& c, int64_t index) const;

  LiveReport& live_;
  const RunOptions& options_;
  std::filesystem::path file_;  // both absolute, since a kernel in this process may change directory
  std::filesystem::path folder_;
  baseline::Baseline old_;
  baseline::Baseline fresh_;
  std::atomic<bool> has_diagnosis_ = false;
};

}  // namespace attncheck
