// Counts what blocks do, by site. A Block calls it, and its owner takes the counts.
//
// A request is one access from each of some lanes of a warp. Lanes report their accesses one lane after the
// other, and until count_warp_requests is called, the n-th access of each lane from one site joins one
// request. So a caller may run a lane for many instructions before the next lane, or run a warp one
// instruction at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "emulator/device/access.h"
#include "emulator/device/counters.h"
#include "emulator/device/launch.h"
#include "emulator/device/requests.h"

namespace attncheck::emulator {

class Recorder {
 public:
  Recorder() = default;
  Recorder(const Recorder&) = delete;  // it points into itself
  Recorder& operator=(const Recorder&) = delete;

  // Returns the counts so far, and starts again from zero. Call it between blocks.
  Counters take_counters();

  void start_block(const Launch& launch);
  void count_global(int thread, const void* address, int bytes, Access access, Site site);
  void count_shared(int thread, int64_t offset, int bytes, Access access, Site site);

  // A read overlaps arithmetic if its warp issues a matrix instruction between these two.
  PendingLoad count_fetch(int thread, const void* address, int bytes, Site site);
  void count_arrival(int thread, PendingLoad load);

  // Once for each matrix instruction, with any thread of the warp.
  void count_mma(int thread, Site site);

  // Closes the requests of the warp that has run. Call it where its lanes meet, and before another warp runs.
  void count_warp_requests();

 private:
  enum class Kind : uint8_t { global, shared, mma };

  struct SiteKey {
    const char* kernel;
    Site site;
    Kind kind;
    Access access;
    int bytes;

    bool operator==(const SiteKey& other) const { return kernel == other.kernel && bits() == other.bits(); }

    uint64_t bits() const {
      return static_cast<uint64_t>(site) << 16U | bytes << 4U | static_cast<int>(kind) << 2U |
             static_cast<int>(access);
    }

    struct Hash {
      size_t operator()(const SiteKey& key) const { return key.bits() * 0x9e3779b97f4a7c15 >> 56U; }
    };
  };

  struct SiteLog {
    CallSite name;
    Counts counts;
    std::vector<Request> requests;  // the first `open` are the running warp's
    size_t open = 0;
    int lane = -1;    // the last to make an access
    size_t made = 0;  // by that lane
  };

  using Logs = std::unordered_map<SiteKey, SiteLog, SiteKey::Hash>;

  struct Fetch {
    Counts* counts;
    int bytes;  // 0 once it has arrived
    int mmas;   // that its warp had issued before it
  };

  int& warp_mmas(int thread) { return mmas_[thread & ~last_lane_]; }
  Logs::value_type* find_log(Kind kind, Access access, int bytes, Site site);
  Logs::value_type& log_of(Kind kind, Access access, int bytes, Site site);
  Counts& note(int thread, Kind kind, uint64_t address, int bytes, Access access, Site site);
  Counts& note_global(int thread, const void* address, int bytes, Access access, Site site);
  void close_requests();

  const Launch* launch_ = nullptr;
  int last_lane_ = 0;
  Logs logs_;
  std::array<std::pair<uint64_t, Logs::value_type*>, 256> recent_{};  // of the running block, by hash
  std::vector<Logs::value_type*> open_;   // those with requests of the running warp
  std::vector<Fetch> fetches_;            // of the running block, by PendingLoad
  std::array<int, kMostThreads> mmas_{};  // by each warp's first thread
};

}  // namespace attncheck::emulator
