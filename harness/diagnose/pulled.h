// A diagnosis whose experiments are pulled, as a Trial's calls are. It reads best as straight-line code, so
// it runs on a thread of its own, which works only while the caller waits in next().
#pragma once

#include <semaphore>
#include <thread>

#include "harness/diagnose/diagnose.h"

namespace attncheck {

class PulledDiagnosis {
 public:
  PulledDiagnosis(Failure failure, Seconds time);
  PulledDiagnosis(const PulledDiagnosis&) = delete;
  PulledDiagnosis& operator=(const PulledDiagnosis&) = delete;
  ~PulledDiagnosis();

  std::optional<Case> next();
  void submit(const CallResult& call_result);
  const Case& current() const { return asked_->record(); }  // that the call from next() belongs to
  const Diagnosis& result() const { return result_; }       // once next() gives nothing

 private:
  void examine(CaseCheck& check);

  std::binary_semaphore to_caller_{0};
  std::binary_semaphore to_thread_{0};
  CaseCheck* asked_ = nullptr;
  bool done_ = false;
  bool abandoned_ = false;
  Diagnosis result_;
  std::jthread thread_;
};

}  // namespace attncheck
