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
#include "harness/backend/messages.h"
#include "harness/types/call.h"

namespace attncheck {

// The backend was not built, or its device is not here.
struct MissingDevice : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// None of the backend's kernels can run on the emulated GPU, so nothing can be decided.
struct CannotEmulate : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline const Names kOwnBackends{"cuda", "hip", "emu-cuda", "emu-hip"};

// The folder that holds our bin/, lib/ and share/.
std::filesystem::path installation();

// Holds the stand-in for CUDA's runtime, so it must be on no search path.
inline std::filesystem::path emulation_folder() { return installation() / "lib" / "emulation"; }

// The text of a contract file, or of the contract of that name in share/contracts.
std::string read_contract(const std::string& file_or_name);

// The library or the Python file that a backend's name stands for; empty for one of ours or a module.
std::filesystem::path backend_file(const std::string& name);

bool device_is_required();  // ATTNCHECK_REQUIRE_DEVICE=1

class Backend {
 public:
  static constexpr Seconds kDefaultTimeout{60};
  static constexpr Seconds kEmulatedTimeout{600};  // so that the usual budget of steps runs out first

  // `name` is one of ours or the path of a library, with options after a colon. Or it is a Python file or
  // module, with a function's name after the colon.
  explicit Backend(std::string name, Seconds timeout = kDefaultTimeout);
  Backend(std::string name, Emulation emulation);  // which may be none
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() { stop(); }

  // The first of kOwnBackends that opens; to emulate, `cuda`.
  static std::string best_available(const Emulation& emulation = {});

  const std::string& name() const { return name_; }
  const std::string& description() const { return hello_.message; }
  const std::string& processor() const { return hello_.processor; }
  attncheck_device device() const { return hello_.device; }
  bool runs_on_host() const { return device() == ATTNCHECK_CPU || emulation_; }
  const Emulation& emulation() const { return emulation_; }
  bool names_its_operations() const { return hello_.names_its_operations; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  std::optional<std::string> contract(const std::string& op);

  // A worker that a call damages is replaced, so the next call may follow whatever came of this one.
  CallResult execute(const Call& call);
  KernelFn kernel_fn() {
    return [this](const Call& call) { return execute(call); };
  }

 private:
  void open();
  void start();
  int stop();  // returns the worker's wait status

  std::string name_;
  Seconds timeout_;
  Emulation emulation_;
  Hello hello_;
  FileDescriptor socket_;
  pid_t worker_ = 0;
  bool has_made_trial_ = false;  // the worker has
};

}  // namespace attncheck
