// What --emulate asks for, and what an emulated call did besides computing its outputs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/kernel_code.h"

namespace attncheck {

struct Emulation {
  std::string text;          // as it was given: "sm_80:counters"
  std::string architecture;  // empty if nothing is emulated
  int multiprocessors = 0;
  int64_t steps = 200'000'000;  // warp-instructions in one call
  bool counters = false;

  static Emulation parse(std::string_view text);  // rejects bad input

  explicit operator bool() const { return !architecture.empty(); }
  std::string device() const;  // in words
};

struct KernelCounts {
  int64_t launches = 0;
  int64_t steps = 0;
  int64_t mmas = 0;  // from here on, only with Emulation::counters
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  int64_t bank_conflicts = 0;

  KernelCounts& operator+=(const KernelCounts& other);
};

using CountsByKernel = std::map<std::string, KernelCounts>;

// In shared memory. A call chain reads "tiles.h:12 < flash.cu:76".
struct Race {
  std::string first_chain;
  std::string second_chain;
  std::string message;
  std::array<CodeSpot, 2> spots;  // the later access, and the earlier

  bool is_between(std::string_view one, std::string_view other) const;  // in either order
};

struct EmulatedWork {
  CountsByKernel counts;
  std::vector<Race> races;               // one for each pair of chains
  std::vector<KernelCoverage> coverage;  // of each kernel that was launched, up to a fault
  CodeSpot fault;                        // if one ended the call
  std::vector<TracedEvent> events;       // of a traced call, the likeliest cause of its failure first
};

}  // namespace attncheck
