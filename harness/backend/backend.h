// A backend as the harness sees it: its kernels run in a worker process, so that a crash, a hang or a
// poisoned GPU context costs one case.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>

#include "attncheck/backend.h"
#include "harness/types/call.h"

namespace attncheck {

// The backend was not built, or its device is not here.
struct MissingDevice : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline const Names kOwnBackends{"cuda", "hip", "emu-cuda", "emu-hip"};

// The folder that holds our bin/, lib/ and share/.
std::filesystem::path installation();

// The text of a contract file, or of the contract of that name in share/contracts.
std::string read_contract(const std::string& file_or_name);

bool device_is_required();  // ATTNCHECK_REQUIRE_DEVICE=1

class Backend {
 public:
  static constexpr Seconds kDefaultTimeout{60};

  // `name` is one of ours or the path of a library, with options after a colon. Or it is a Python file or
  // module, with a function's name after the colon.
  explicit Backend(std::string name, Seconds timeout = kDefaultTimeout);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() { stop(); }

  // The first of kOwnBackends that opens.
  static std::string best_available();

  const std::string& name() const { return name_; }
  const std::string& description() const { return description_; }
  attncheck_device device() const { return device_; }
  bool names_its_operations() const { return names_its_operations_; }  // a bare Python function does not
  Seconds kernel_time() const { return kernel_time_; }  // of the last call, without placing and copying
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  std::optional<std::string> contract(const std::string& op);
  CallResult execute(const Case& call);
  KernelFn kernel_fn() {
    return [this](const Case& call) { return execute(call); };
  }

 private:
  void start();
  std::string stop();  // says how the worker ended

  std::string name_;
  Seconds timeout_;
  std::string description_;
  attncheck_device device_ = ATTNCHECK_CPU;
  bool names_its_operations_ = true;
  Seconds kernel_time_{};
  FileDescriptor socket_;
  pid_t worker_ = 0;
};

}  // namespace attncheck
