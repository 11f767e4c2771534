#include "harness/run/live_report.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "harness/backend/termination.h"
#include "harness/run/kept_files.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

// Failures keep their settings' values, and so do this many other cases. They tell what sets failures apart.
constexpr int64_t kCasesWithSettings = 2000;

// Without the parts that take much memory.
void insert_by_index(OperationReport& operation, CaseRecord& record) {
  CaseResult& result = record.result;
  result.smallest = {};
  if (!result.verdict.failed() && record.order().first >= kCasesWithSettings) result.setting_values = {};
  result.smallest_verdict.map = nullptr;
  if (result.verdict.map) result.verdict.map = result.verdict.map->coarse();
  operation.cases.insert(std::ranges::upper_bound(operation.cases, record.order(), {}, &CaseRecord::order),
                         record);
}

}  // namespace

LiveReport::LiveReport(const RunOptions& options) : report_{options}, folder_(absolute(options.out)) {}

void LiveReport::change(const std::function<void(RunReport&)>& action) {
  std::unique_lock lock(mutex_);
  if (is_terminating()) {
    lock.unlock();
    wait_for_termination();
  }
  action(report_);
}

void LiveReport::hold(const CaseRecord& failed) {
  change([&](RunReport& /*report*/) { held_[failed.index] = failed; });
}

void LiveReport::save(CaseRecord& record) const {
  record.saved.replace_filename(
      save_reproducer(record.result.smallest, folder_ / record.saved.filename()).filename());
}

CaseRecord LiveReport::add(CaseRecord record) {
  change([&](RunReport& report) {
    if (record.result.verdict.failed()) save(record);
    held_.erase(record.index);
    insert_by_index(report.operations.back(), record);
  });
  return record;
}

void LiveReport::finish() {
  change([&](RunReport& /*report*/) { finished_ = true; });
}

RunReport LiveReport::snapshot(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  RunReport report = report_;
  if (!finished_) report.incomplete = reason;
  for (const auto& held : held_) {
    CaseRecord record = held.second;
    record.cut_short = true;
    record.result.diagnosis = {.unsure = "the run ended before the diagnosis"};
    try {
      save(record);
    } catch (const BadInput& error) {  // the reports may be on a disk that is not full
      record.saved.clear();
      record.result.diagnosis.unsure += fmt::format("; the case is not saved: {}", error.what());
    }
    insert_by_index(report.operations.back(), record);
  }
  return report;
}

std::vector<RunReport> run_and_deliver(std::deque<LiveReport>& runs, const std::function<void()>& work,
                                       const ReportSink& deliver, const ReportSink& after_signal) {
  const auto delivered = [&](const std::string& if_incomplete) {
    std::vector<RunReport> reports;
    for (LiveReport& run : runs) reports.push_back(run.snapshot(if_incomplete));
    deliver(reports);
    return reports;
  };
  std::mutex delivering;
  const OnTermination on_termination([&](const std::string& signal) {
    const std::lock_guard lock(delivering);
    const std::vector<RunReport> reports = delivered("the run was ended by " + signal);
    if (after_signal) after_signal(reports);
  });
  // After a signal, the watcher delivers, and `on_termination` keeps this thread from returning.
  const auto delivered_unless_terminating = [&](const std::string& if_incomplete) {
    const std::lock_guard lock(delivering);
    return is_terminating() ? std::vector<RunReport>{} : delivered(if_incomplete);
  };
  try {
    work();
  } catch (const std::exception& error) {
    try {
      if (runs.front().has_started()) delivered_unless_terminating(error.what());
    } catch (const BadInput&) {  // NOLINT(bugprone-empty-catch): the first error is the one to tell
    }
    throw;
  }
  return delivered_unless_terminating("");
}

}  // namespace attncheck
