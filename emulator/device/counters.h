// What kernels do, by call site. A Recorder makes the counts, which do not depend on the schedule.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>

namespace attncheck::emulator {

struct Counts {
  int64_t bytes_read = 0;  // of global memory
  int64_t bytes_written = 0;
  int64_t sectors = 0;          // touched by each warp's request, added up
  int64_t shared_requests = 0;  // one for each warp
  int64_t bank_conflicts = 0;   // passes over the banks beyond the least that the requests need
  int64_t mmas = 0;
  int64_t bytes_overlapped = 0;  // read while the warp issued a matrix instruction
  int64_t bytes_exposed = 0;     // the others read after its first one, by loads of more than a word

  Counts& operator+=(const Counts& other);
};

struct CallSite {
  std::string kernel;
  std::string site;  // file:line
  auto operator<=>(const CallSite&) const = default;
};

using Counters = std::map<CallSite, Counts>;

std::string to_string(const Counters& counters);

}  // namespace attncheck::emulator
