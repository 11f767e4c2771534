#include "emulator/runtime/gpu.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "emulator/runtime/fat_binary.h"

namespace attncheck::emulator::runtime {
namespace {

using ptx::demangled;
using End = EmulatedCall::End;
using Reason = ptx::CannotRun::Reason;

// An error of any other type is the emulator's own, and so says nothing about the kernel.
End end_of(const std::exception& error) {
  if (const auto* fault = dynamic_cast<const ptx::Fault*>(&error))
    return fault->kind == ptx::FaultKind::invalid_access ? End::invalid_access : End::fault;
  return End::cannot_run;
}

}  // namespace

// Never destroyed, since a library may free memory while the process exits.
Gpu& Gpu::instance() {
  static Gpu* const gpu = new Gpu;
  return *gpu;
}

void Gpu::configure(const Emulation& emulation) {
  const auto held = lock();
  emulation_ = emulation;
}

const Architecture& Gpu::architecture() const {
  return emulation_.architecture == kSm89.name ? kSm89 : kSm80;
}

int Gpu::capability() const { return &architecture() == &kSm89 ? 89 : 80; }

std::string Gpu::why_nothing_runs() {
  const auto held = lock();
  std::string reason =
      "the library registered no kernel with the emulated CUDA runtime. nvcc links the runtime statically by "
      "default, and then it cannot be replaced: build the library with nvcc 13 and -cudart shared";
  for (const FatBinary& fat_binary : fat_binaries_) {
    try {
      expect_ptx(fat_binary.bytes, capability());
      return "";
    } catch (const ptx::CannotRun& error) {
      reason = error.what();
    }
  }
  return reason;
}

void Gpu::begin_call(std::vector<Region> tensors, uint64_t seed, std::optional<Trial> trial, bool is_traced) {
  const auto held = lock();
  memory_.set_tensors(std::move(tensors));
  seed_ = seed;
  steps_ = 0;
  trial_ = std::move(trial);
  trace_.reset();
  if (is_traced) trace_.emplace();
}

void Gpu::release_tensors() {
  const auto held = lock();
  memory_.set_tensors({});
}

void Gpu::lend(std::vector<Region> allocations) {
  const auto held = lock();
  memory_.set_lent(std::move(allocations));
}

EmulatedCall Gpu::end_call() {
  const auto held = lock();
  if (trace_) call_.work.events = trace_->events();
  begin_call({}, 0, std::nullopt, false);
  return std::exchange(call_, {});
}

int64_t Gpu::add_module(std::string ptx) {
  const auto held = lock();
  text_modules_.push_back({std::move(ptx), {}});
  return std::ssize(text_modules_) - 1;
}

std::string Gpu::launch(const PtxLaunch& launch) {
  const auto held = lock();
  if (call_.end != End::finished) return call_.message;
  try {
    TextModule& loaded = text_modules_.at(launch.module);
    if (!loaded.module) loaded.module.emplace(loaded.text);
    const ptx::Kernel& kernel = kernel_named(*loaded.module, launch.kernel);
    const auto is_wide = [](const ptx::Parameter& parameter) { return parameter.bytes > 8; };
    if (kernel.parameters.size() != launch.arguments.size() ||
        std::ranges::any_of(kernel.parameters, is_wide)) {
      throw ptx::CannotRun(
          Reason::unsupported,
          fmt::format("kernel {} does not take the {} scalars that it was passed. Use a release "
                      "of Triton that attncheck's manual lists",
                      kernel.name, launch.arguments.size()));
    }
    std::vector<const void*> arguments;
    for (const uint64_t& argument : launch.arguments) arguments.push_back(&argument);
    const std::vector<std::byte> parameters = pack_parameters(kernel, arguments.data());
    run(*loaded.module, kernel,
        {.grid = launch.grid,
         .block = {launch.threads, 1, 1},
         .dynamic_shared_bytes = launch.shared_bytes,
         .parameters = parameters,
         .cooperative = launch.cooperative},
        launch.allocations);
    return "";
  } catch (const std::exception& error) {
    record(error);
    return error.what();
  }
}

const ptx::Module& Gpu::module_of(FatBinary& fat_binary) const {
  if (!fat_binary.module) fat_binary.module.emplace(read_ptx(fat_binary.bytes, capability()));
  return *fat_binary.module;
}

void Gpu::run(const ptx::Module& module, const ptx::Kernel& kernel, ptx::LaunchOptions options,
              std::span<const Region> more_allocations) {
  if (call_.end != End::finished) return;
  const Allocations bounds = memory_.bounds(more_allocations);
  options.architecture = architecture();
  options.tensors = &bounds;
  options.is_scratch = [this](const void* address) { return memory_.is_scratch(address); };
  options.seed = seed_++;
  const int64_t budget = trial_ && trial_->steps > 0 ? trial_->steps : emulation_.steps;
  options.step_budget = budget - steps_;
  if (trial_) options.edits = trial_->edits;
  options.coverage = &call_.work.coverage;
  options.trace = trace_ ? &*trace_ : nullptr;
  options.count = emulation_.counters;
  try {
    add_work(kernel, ptx::launch(module, kernel, options));
  } catch (const ptx::CannotRun& error) {
    if (error.reason != Reason::budget) throw;
    if (trial_ && trial_->steps > 0) {
      throw ptx::Fault(ptx::FaultKind::deadlock,
                       fmt::format("kernel {} has not ended after {} warp-instructions",
                                   ptx::short_name(kernel.name), budget));
    }
    throw ptx::CannotRun(
        Reason::budget,
        fmt::format(
            "the call spent its budget of {} warp-instructions, in kernel {}. Make the cases smaller, or "
            "raise the budget, as in {}:steps={}. If the kernel may hang, --timeout reports that{}",
            budget, demangled(kernel.name), emulation_.architecture, budget * 10,
            error.races.empty() ? ""
                                : ". A race came first, and may be the cause: " + error.races[0].message));
  }
}

void Gpu::add_work(const ptx::Kernel& kernel, const ptx::LaunchResult& result) {
  std::fputs(result.printed.c_str(), stderr);
  steps_ += result.steps;
  Counts total;
  for (const auto& [site, counts] : result.counters) total += counts;
  call_.work.counts[demangled(kernel.name)] +=
      {1, result.steps, total.mmas, total.bytes_read, total.bytes_written, total.bank_conflicts};

  std::vector<Race>& races = call_.work.races;
  for (const ptx::Race& seen : result.races) {
    Race race{to_string(seen.first), to_string(seen.second), seen.message, seen.spots};
    const auto is_same = [&](const Race& old) { return old.is_between(race.first_chain, race.second_chain); };
    if (std::ranges::none_of(races, is_same)) races.push_back(std::move(race));
  }
}

void Gpu::record(const std::exception& error) {
  if (dynamic_cast<const ptx::LaunchRefused*>(&error) != nullptr) {
    call_.refusal = error.what();
  } else if (call_.end == End::finished) {
    call_.end = end_of(error);
    call_.message = error.what();
    if (const auto* fault = dynamic_cast<const ptx::Fault*>(&error)) call_.work.fault = fault->spot;
  }
}

const ptx::Kernel& kernel_named(const ptx::Module& module, const std::string& name) {
  const ptx::Kernel* kernel = module.find_kernel(name);
  if (kernel == nullptr) {
    throw ptx::CannotRun(
        Reason::unsupported,
        fmt::format("the PTX for sm_{} has no kernel {}. Compile it for that architecture, and "
                    "without -rdc",
                    module.target(), demangled(name)));
  }
  return *kernel;
}

std::vector<std::byte> pack_parameters(const ptx::Kernel& kernel, const void* const* arguments) {
  std::vector<std::byte> bytes(kernel.parameter_bytes);
  for (const ptx::Parameter& parameter : kernel.parameters)
    std::memcpy(bytes.data() + parameter.offset, *arguments++, parameter.bytes);
  return bytes;
}

}  // namespace attncheck::emulator::runtime

attncheck::EmulatedGpu* attncheck_get_emulated_gpu() {
  return &attncheck::emulator::runtime::Gpu::instance();
}
