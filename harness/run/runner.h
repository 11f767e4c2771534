// The run loop, for the command line and for Python alike: generated cases on a kernel, and their records.
#pragma once

#include <functional>

#include "harness/backend/backend.h"
#include "harness/run/live_report.h"

namespace attncheck {

// Called one at a time. A case that is done belongs to the report's last operation.
class RunObserver {
 public:
  virtual ~RunObserver() = default;
  virtual void started(const RunReport& /*report*/) {}
  virtual void operation_started(const CaseSource& /*source*/) {}  // which lasts as long as the run
  virtual void case_started(int64_t /*index*/) {}
  virtual void case_checked(int64_t /*index*/, const AnySpec& /*spec*/) {}  // just before case_done
  virtual void case_done(const RunReport& /*report*/, const CaseRecord& /*record*/) {}
  virtual void operation_done(const RunReport& /*report*/) {}
};

// What a run checks.
struct Kernels {
  std::string device;     // in words
  std::string processor;  // the kind of device, as a baseline records it; empty for the host
  ContractOf contract_of;
  std::function<KernelFn(int job)> for_job;  // asked once for each job, after the options are found good
  std::function<bool()> is_lost = [] { return false; };  // then no case is started and no failure is shrunk
};

// By default at the quick size and with one job. A single job calls its kernel on the caller's thread.
void run_cases(LiveReport& live, const Kernels& kernels, RunObserver& observer);

Seconds usual_timeout(const Backend& backend, Size size);

// Runs the cases on `options.backend`, with a worker for each job. The size and the jobs default to what
// suits its device.
void run_backend(LiveReport& live, RunObserver& observer);
RunReport run_backend(const RunOptions& options, RunObserver& observer);

}  // namespace attncheck
