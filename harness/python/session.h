// A series of calls that Python pulls: it takes the next, runs its kernel on the placed tensors, and says how
// that ended. The tensors lie on the host. For a device, Python copies their ranges there and back.
#pragma once

#include <memory>
#include <optional>

#include "harness/backend/worker/placed_call.h"
#include "harness/python/message.h"
#include "harness/types/call.h"

namespace attncheck::python {

class Session {
 public:
  virtual ~Session() = default;

  Json next(Owners& owners);  // null at the end
  void submit(const Json& ending);
  virtual Json report() const { return {}; }

 protected:
  struct Ending {
    CallResult call_result;
    Seconds time{};
    bool device_lost = false;
  };

  virtual std::optional<Case> next_call() = 0;
  virtual void take(const Ending& ending) = 0;

 private:
  std::optional<PlacedCall> placed_;
};

std::unique_ptr<Session> generated_session(const Json& request);  // the cases of a run, and their shrinking
std::unique_ptr<Session> saved_session(const Json& request);      // the calls of one case file
std::unique_ptr<Session> worker_session(const Json& request);     // whatever the harness sends a worker

}  // namespace attncheck::python
