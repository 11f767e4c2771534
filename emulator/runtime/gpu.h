// The one emulated GPU of this process. It runs each launch at once, and keeps the record of the call.
#pragma once

#include <deque>
#include <exception>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/emulated_gpu.h"
#include "emulator/ptx/launch.h"
#include "emulator/ptx/trace/call_trace.h"
#include "emulator/runtime/global_memory.h"

namespace attncheck::emulator::runtime {

// The kernels of one source file, in a library that is loaded.
struct FatBinary {
  std::span<const std::byte> bytes;
  std::optional<ptx::Module> module;  // once it is used
};

class Gpu final : public EmulatedGpu {
 public:
  static Gpu& instance();

  void configure(const Emulation& emulation) override;
  int capability() const override;
  int shared_bytes() const override { return architecture().shared_bytes; }
  std::string why_nothing_runs() override;
  void begin_call(std::vector<Region> tensors, uint64_t seed, std::optional<Trial> trial,
                  bool is_traced) override;
  void release_tensors() override;
  void lend(std::vector<Region> allocations) override;
  EmulatedCall end_call() override;
  int64_t add_module(std::string ptx) override;
  std::string launch(const PtxLaunch& launch) override;

  // Hold this to use any of the rest.
  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  const Architecture& architecture() const;
  int multiprocessors() const { return emulation_.multiprocessors; }
  GlobalMemory& memory() { return memory_; }

  FatBinary& add_fat_binary(std::span<const std::byte> bytes) { return fat_binaries_.emplace_back(bytes); }
  const ptx::Module& module_of(FatBinary& fat_binary) const;  // throws ptx::CannotRun

  // `options` gives the sizes and the parameters, and this fills in the rest. Throws what ptx::launch does.
  void run(const ptx::Module& module, const ptx::Kernel& kernel, ptx::LaunchOptions options,
           std::span<const Region> more_allocations = {});

  // Records what a launch or a copy threw. Anything but a refusal ends the call, as on a card.
  void record(const std::exception& error);

  // As the launcher sees it. In a trial, later launches do nothing after a fault, and the launcher is not
  // told, so that it frees its memory and can be called again.
  EmulatedCall::End end() const { return trial_ ? EmulatedCall::End::finished : call_.end; }

 private:
  struct TextModule {
    std::string text;
    std::optional<ptx::Module> module;
  };

  void add_work(const ptx::Kernel& kernel, const ptx::LaunchResult& result);

  std::recursive_mutex mutex_;
  Emulation emulation_ = Emulation::parse("sm_80");
  GlobalMemory memory_;
  std::list<FatBinary> fat_binaries_;
  std::deque<TextModule> text_modules_;
  EmulatedCall call_;
  std::optional<Trial> trial_;
  std::optional<ptx::tracing::CallTrace> trace_;
  uint64_t seed_ = 0;  // of the next launch
  int64_t steps_ = 0;  // spent in this call
};

// Throws ptx::CannotRun if the module has none of that name.
const ptx::Kernel& kernel_named(const ptx::Module& module, const std::string& name);

// The bytes that a launch takes, from a pointer to each argument.
std::vector<std::byte> pack_parameters(const ptx::Kernel& kernel, const void* const* arguments);

}  // namespace attncheck::emulator::runtime
