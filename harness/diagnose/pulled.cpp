#include "harness/diagnose/pulled.h"

#include <stdexcept>

namespace attncheck {

PulledDiagnosis::PulledDiagnosis(Failure failure, Seconds time)
    : thread_([this, failure = std::move(failure), time] {
        to_thread_.acquire();
        if (!abandoned_) result_ = diagnose(failure, [this](CaseCheck& asked) { examine(asked); }, time);
        done_ = true;
        to_caller_.release();
      }) {}

PulledDiagnosis::~PulledDiagnosis() {
  if (done_) return;
  abandoned_ = true;
  to_thread_.release();
}

void PulledDiagnosis::examine(CaseCheck& check) {
  asked_ = &check;
  to_caller_.release();
  to_thread_.acquire();
  asked_ = nullptr;
  if (abandoned_) throw std::runtime_error("it was abandoned");
}

std::optional<Case> PulledDiagnosis::next() {
  while (!done_) {
    if (asked_ != nullptr) {
      if (auto call = asked_->next()) return call;
    }
    to_thread_.release();
    to_caller_.acquire();
  }
  return std::nullopt;
}

void PulledDiagnosis::submit(const CallResult& call_result) { asked_->submit(call_result); }

}  // namespace attncheck
