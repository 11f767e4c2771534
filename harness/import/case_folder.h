// Where an import's cases go, and the count of what became of each call.
#pragma once

#include <filesystem>
#include <functional>
#include <stdexcept>
#include <string>

#include "core/case_file.h"
#include "core/error.h"

namespace attncheck::importing {

// A call's files are sound, but no case would be true to the call. BadInput is for files that are damaged.
class NotConverted : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void decline(fmt::format_string<Args...> reason, Args&&... args) {
  throw NotConverted(fmt::format(reason, std::forward<Args>(args)...));
}

class CaseFolder {
 public:
  struct Listener {
    std::function<void(const std::string& call, const std::string& reason)> not_converted;
    std::function<void(const std::string& message)> damaged;
  };

  struct Counts {
    int64_t written = 0;
    int64_t not_converted = 0;
    int64_t damaged = 0;
    std::map<std::string, int64_t> passed_over;  // calls that are not attention, by function
  };

  CaseFolder(std::filesystem::path folder, Listener listener);

  // Runs the work for one call. If it declines or rejects the call, the listener hears why. True otherwise.
  bool attempt(const std::string& call, const std::function<void()>& work);

  // Declines a case that is not valid. `doubt` says why the kernel may have been asked for something else. If
  // there is one and the outputs fail, the case is written under a name that `judge FOLDER` passes over, and
  // is declined: it may be a bug, but must not raise a false alarm.
  void write(const std::string& name, Case c, const std::string& doubt = "");

  void pass_over(const std::string& function) { ++counts_.passed_over[function]; }
  const Counts& counts() const { return counts_; }

 private:
  std::filesystem::path folder_;
  Listener listener_;
  Counts counts_;
};

}  // namespace attncheck::importing
