// The report of a run in progress. Another thread may take what there is at any moment.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "harness/run/run_report.h"

namespace attncheck {

// Once a signal is ending the process, a call that would change the report waits for that end instead.
class LiveReport {
 public:
  explicit LiveReport(const RunOptions& options);

  // For the run itself, while none of its threads changes the report.
  const RunReport& report() const { return report_; }
  void change(const std::function<void(RunReport&)>& action);

  // The cases belong to the last operation. A failed one comes with its smallest case, and with the path that
  // is wanted for it.
  void hold(const CaseRecord& failed);  // the smallest so far, in case the run ends before `add`
  CaseRecord add(CaseRecord record);    // saves that case, and returns the record as the report has it
  void finish();

  bool has_started() const { return !report_.operations.empty(); }

  // The report so far, with the failures that are held. Unless the run has finished, it is incomplete for
  // `reason`.
  RunReport snapshot(const std::string& reason);

 private:
  void save(CaseRecord& record) const;

  RunReport report_;
  std::filesystem::path folder_;  // absolute, since a kernel in this process may change directory
  std::mutex mutex_;
  std::map<int64_t, CaseRecord> held_;
  bool finished_ = false;
};

using ReportSink = std::function<void(const std::vector<RunReport>&)>;

// Calls `work`, which makes the runs, and then gives their reports to `deliver`. That also gets them, as
// incomplete, if `work` throws after a run has started, or if a signal ends the process. In the last case it
// is called on another thread, and then so is `after_signal`, if there is one.
std::vector<RunReport> run_and_deliver(std::deque<LiveReport>& runs, const std::function<void()>& work,
                                       const ReportSink& deliver, const ReportSink& after_signal);

}  // namespace attncheck
