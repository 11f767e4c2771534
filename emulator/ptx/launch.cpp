#include "emulator/ptx/launch.h"

#include <fmt/core.h>

#include <cfenv>
#include <charconv>
#include <string_view>
#include <utility>

#include "emulator/device/launch.h"
#include "emulator/ptx/decode/decoder.h"
#include "emulator/ptx/machine/grid.h"
#include "emulator/ptx/text/contents.h"
#include "emulator/ptx/trace/call_trace.h"

namespace attncheck::emulator::ptx {
namespace {

// The host program may have chosen another rounding, or to flush subnormal numbers.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

void check_target(const Module& module, const Architecture& architecture) {
  const std::string_view name = architecture.name;
  int number = 0;
  if (name.starts_with("sm_")) std::from_chars(&name[3], std::to_address(name.end()), number);
  if (module.target() <= number) return;
  throw CannotRun(CannotRun::Reason::unsupported,
                  fmt::format("the PTX is for sm_{}, and the emulated GPU is {}. Compile it with -arch={}",
                              module.target(), name, name));
}

void check_launch(const Kernel& kernel, const LaunchOptions& options) {
  const auto refuse = [&](const std::string& why) {
    throw LaunchRefused(fmt::format("kernel {}: {}", short_name(kernel.name), why));
  };
  constexpr int kMostThreadsZ = 64;
  const auto [x, y, z] = options.block;
  if (x < 1 || y < 1 || z < 1 || x > kMostThreads || y > kMostThreads || z > kMostThreadsZ)
    refuse(fmt::format("a block cannot be {} by {} by {} threads", x, y, z));
  if (kernel.most_threads != 0 && x * y * z > kernel.most_threads)
    refuse(fmt::format("a block has {} threads, but it was compiled for at most {}", x * y * z,
                       kernel.most_threads));
  if (const auto& wanted = kernel.required_threads; wanted[0] != 0 && options.block != wanted)
    refuse(fmt::format("a block is {} by {} by {} threads, but it was compiled for {} by {} by {}", x, y, z,
                       wanted[0], wanted[1], wanted[2]));
  if (options.dynamic_shared_bytes < 0 || options.dynamic_shared_bytes > options.architecture.shared_bytes) {
    refuse(fmt::format("{} bytes of dynamic shared memory, and {} allows 0 to {}",
                       options.dynamic_shared_bytes, options.architecture.name,
                       options.architecture.shared_bytes));
  }
  if (std::ssize(options.parameters) < kernel.parameter_bytes)
    refuse(fmt::format("{} bytes of parameters, but it takes {}", options.parameters.size(),
                       kernel.parameter_bytes));
}

// A statement may become several instructions. If some of them have a guard, the others only prepare for
// those.
KernelCoverage coverage_of(const Program& program, const uint8_t* reached) {
  KernelCoverage coverage{program.listing, std::vector<uint8_t>(program.listing->statements.size())};
  int32_t guarded = -1;  // the latest statement that is known to have a guard
  for (const Instruction& instruction : program.code) {
    const uint8_t flags = *reached++;
    if (instruction.statement < 0) continue;
    uint8_t& total = coverage.reached[instruction.statement];
    if (instruction.guard != Guard::none) {
      total = std::exchange(guarded, instruction.statement) == instruction.statement ? total | flags : flags;
    } else if (guarded != instruction.statement) {
      total |= flags;
    }
  }
  return coverage;
}

}  // namespace

LaunchResult launch(const Module& module, const Kernel& kernel, const LaunchOptions& options) {
  check_target(module, options.architecture);
  check_launch(kernel, options);
  const std::string name(short_name(kernel.name));
  Launch described{name.c_str(),
                   options.architecture,
                   options.grid,
                   options.block[0] * options.block[1] * options.block[2],
                   kernel.static_shared_bytes + options.dynamic_shared_bytes,
                   {}};
  try {
    check_limits(described);
  } catch (const gpu::Error& error) {
    throw LaunchRefused(error.what());
  }
  const DefaultArithmetic arithmetic;
  const std::shared_ptr<const Program> decoded = edited_program(module, kernel, options.edits);
  const Program& program = *decoded;
  described.kernel = kernel.name.c_str();
  described.shared_bytes += program.shared->added_bytes;
  described.name_site = [&](Site site) { return to_string(program.chain_of(static_cast<Location>(site))); };
  if (options.trace != nullptr) options.trace->start_launch(program, options);
  Grid grid(module, program, options, std::move(described));
  const auto report_coverage = [&] {
    if (options.coverage != nullptr) add_coverage(*options.coverage, coverage_of(program, grid.reached()));
  };
  try {
    LaunchResult result = grid.run();
    report_coverage();
    return result;
  } catch (const gpu::Error&) {
    report_coverage();
    throw;
  }
}

}  // namespace attncheck::emulator::ptx
