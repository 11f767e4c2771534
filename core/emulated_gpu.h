// How the harness drives the emulated GPU of emulator/runtime, which it loads as a library. The two are
// released together. No function throws, unless memory runs out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/emulation.h"

namespace attncheck {

inline constexpr const char* kWorkspaceName = "the workspace";  // among a call's tensors

// Memory that kernels may touch.
struct Region {
  std::string name;
  const std::byte* data = nullptr;
  int64_t bytes = 0;
};

struct EmulatedCall {
  enum class End : uint8_t {
    finished,
    fault,           // the kernel did what hardware leaves undefined
    invalid_access,  // a fault outside the tensors
    cannot_run,      // the emulator cannot say whether the kernel is right
  };

  End end = End::finished;
  std::string message;  // unless it finished
  std::string refusal;  // why the last launch that a card would refuse was refused
  EmulatedWork work;
};

// A launch by a caller that has the PTX itself, as Triton does.
struct PtxLaunch {
  int64_t module = 0;  // from add_module
  std::string kernel;
  std::array<int64_t, 3> grid{};
  int threads = 0;
  int shared_bytes = 0;
  bool cooperative = false;
  std::vector<uint64_t> arguments;  // each in its low bytes
  std::vector<Region> allocations;  // that the arguments point into
};

class EmulatedGpu {
 public:
  virtual void configure(const Emulation& emulation) = 0;
  virtual int capability() const = 0;    // 80 for sm_80
  virtual int shared_bytes() const = 0;  // the most that a block can have

  // Why no kernel of the libraries loaded so far can run, and what to do; or empty.
  virtual std::string why_nothing_runs() = 0;

  // Until release_tensors or end_call, an allocation that holds one of these tensors shrinks to that tensor.
  virtual void begin_call(std::vector<Region> tensors, uint64_t seed, std::optional<Trial> trial,
                          bool is_traced) = 0;
  virtual void release_tensors() = 0;

  // Memory that the caller allocated itself, as torch does. It replaces what was lent before.
  virtual void lend(std::vector<Region> allocations) = 0;

  // All that happened since the last end_call.
  virtual EmulatedCall end_call() = 0;

  virtual int64_t add_module(std::string ptx) = 0;
  virtual std::string launch(const PtxLaunch& launch) = 0;  // why it failed, or empty

 protected:
  ~EmulatedGpu() = default;
};

}  // namespace attncheck

extern "C" [[gnu::visibility("default")]] attncheck::EmulatedGpu* attncheck_get_emulated_gpu();
