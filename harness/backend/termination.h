// What this process does before SIGTERM, SIGINT or SIGHUP ends it. A thread of its own does that, so it
// happens at once, even while a kernel hangs or the reference works on a long case.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace attncheck {

// While one of these lives, such a signal kills the workers, calls `last_words` with the signal's name, and
// then ends the process as it would have anyway. A signal that is ignored or has a handler is left alone.
// Once the signal has come the destructor never returns, so `last_words` may use whatever was made before it.
class OnTermination {
 public:
  using LastWords = std::function<void(const std::string& signal)>;

  explicit OnTermination(LastWords last_words = nullptr);
  OnTermination(const OnTermination&) = delete;
  OnTermination& operator=(const OnTermination&) = delete;
  ~OnTermination();

 private:
  LastWords last_words_;
};

// Whether the signal has come. Nothing that a kernel does from then on counts.
bool is_terminating();
[[noreturn]] void wait_for_termination();

// `spawn` starts a worker and returns its id.
void add_worker(const std::function<pid_t()>& spawn);

// Of a worker that has ended with this wait status. It does not return if this process is ending too.
void remove_worker(pid_t worker, int status);

}  // namespace attncheck
