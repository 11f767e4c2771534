// Bounds, alignment and races. Each byte of shared memory remembers who wrote it and who read it since the
// last barrier, so a race is found whatever order the threads happen to run in.
#include "optimized/gpu/emulator/memory.h"

#include <fmt/core.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "optimized/gpu/emulator/counters.h"
#include "optimized/gpu/emulator/scheduler.h"

namespace attncheck::gpu::emulator {
namespace {

// A stamp is 0 for nobody, a thread's id plus 1, or one of these.
using Stamp = uint16_t;
constexpr Stamp kSeveral = 0x2000;   // readers
constexpr Stamp kAtomics = 0x4000;   // as the writer
constexpr Stamp kInFlight = 0x8000;  // added to the stamp of the thread whose copy has not landed

template <int kBytes>
struct StampVector {
  // NOLINTNEXTLINE(modernize-use-using): GCC would drop the attribute
  typedef Stamp Type __attribute__((vector_size(2 * kBytes)));
};

template <int kBytes>
using Stamps = StampVector<kBytes>::Type;

template <class Vector>
bool any(const Vector& flags) {
  std::array<uint64_t, (sizeof flags + 7) / 8> words{};
  std::memcpy(&words, &flags, sizeof flags);
#ifdef __AVX2__
  if constexpr (sizeof flags == 32) {
    return _mm256_movemask_epi8(__builtin_bit_cast(__m256i, flags)) != 0;
  }
#endif
  return std::reduce(words.begin(), words.end(), uint64_t{0}, std::bit_or()) != 0;
}

constexpr int kCopyBytes = 16;
constexpr int kMostBytes = sizeof shared_bytes;
static_assert(kAmd.shared_bytes <= kMostBytes);

struct Copy {
  int64_t offset;
  const void* from;
  int group;
  PendingLoad ticket;
};

struct Copies {
  std::vector<Copy> in_flight;
  int committed = 0;
};

// A stamp for each byte. Only the pages that have been touched need clearing at a barrier.
class Shadow {
 public:
  Stamp operator[](int64_t offset) const { return stamps_[offset]; }

  template <int kBytes>
  Stamps<kBytes> get(int64_t offset) const {
    Stamps<kBytes> stamps;
    std::memcpy(&stamps, &stamps_[offset], sizeof stamps);
    return stamps;
  }

  template <class Vector>
  void set(int64_t offset, const Vector& stamps) {
    std::memcpy(&stamps_[offset], &stamps, sizeof stamps);
    touched_[static_cast<uint64_t>(offset) / kPageBytes] = true;
  }

  void clear(int bytes) {
    for (int page = 0; page * kPageBytes < bytes; ++page) {
      if (std::exchange(touched_[page], false))
        std::fill_n(&stamps_[size_t{kPageBytes} * page], kPageBytes, 0);
    }
  }

 private:
  static constexpr int kPageBytes = 1024;
  static_assert(kMostBytes % kPageBytes == 0);

  alignas(64) std::array<Stamp, kMostBytes> stamps_{};
  std::array<bool, kMostBytes / kPageBytes> touched_{};
};

struct SharedMemory {
  Shadow writers;
  Shadow readers;
  int bytes = 0;
  std::vector<Copies> copies;  // by thread
};

SharedMemory shared;

Stamp my_stamp() { return static_cast<Stamp>(position.thread + 1); }

const char* verb(Access access) {
  if (access == Access::atomic) return "atomically updates";
  return access == Access::read ? "reads" : "writes";
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_range(const char* buffer, int64_t size, int64_t offset,
                                                       int bytes, Access access, Site site) {
  if (offset >= 0 && offset <= size - bytes) {
    fail(fmt::format("misaligned access: {} {} bytes at byte {} of {}", verb(access), bytes, offset, buffer),
         site);
  }
  fail(fmt::format("out of bounds: {} {} bytes at byte {} of {}, which has {}", verb(access), bytes, offset,
                   buffer, size),
       site, true);
}

// Of one stamp, or of each in a vector.
template <Access kAccess, class T>
auto conflicts_with_writer(const T& writer, Stamp me) {
  return (writer != 0) & (writer != me) & (writer != (kAccess == Access::atomic ? kAtomics : me));
}

template <Access kAccess, class T>
auto conflicts_with_reader(const T& reader, Stamp me) {
  if constexpr (kAccess == Access::read) {
    return T{} != 0;
  } else {
    return (reader != 0) & (reader != me);
  }
}

template <Access kAccess>
[[noreturn, gnu::cold, gnu::noinline]] void fail_race(int64_t offset, Site site) {
  const Stamp me = my_stamp();
  while (!conflicts_with_writer<kAccess>(shared.writers[offset], me) &&
         !conflicts_with_reader<kAccess>(shared.readers[offset], me)) {
    ++offset;
  }
  const Stamp writer = shared.writers[offset];
  const Stamp reader = shared.readers[offset];
  if ((writer & kInFlight) != 0) {
    fail(fmt::format("missing wait: {} shared byte {} while an async copy by thread {} is in flight to it",
                     verb(kAccess), offset, writer - kInFlight - 1),
         site);
  }
  const bool written = conflicts_with_writer<kAccess>(writer, me);
  const Stamp other = written ? writer : reader;
  std::string what = fmt::format(
      "shared-memory race: {} byte {}, which {} {} with no barrier in between", verb(kAccess), offset,
      other >= kSeveral ? "other threads" : fmt::format("thread {}", other - 1), written ? "wrote" : "read");
  fail(std::move(what), site);
}

int64_t offset_in(const void* base, const void* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base));
}

inline void check_range(const Buffer& buffer, const void* address, int bytes, Access access, Site site) {
  const int64_t offset = offset_in(buffer.data, address);
  if (offset < 0 || offset > buffer.bytes - bytes ||
      (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) != 0) {
    fail_range(buffer.name == nullptr ? "an absent tensor" : buffer.name, buffer.bytes, offset, bytes, access,
               site);
  }
}

void stamp_copy(int64_t offset, size_t stamp) {
  shared.writers.set(offset, Stamps<kCopyBytes>{} + static_cast<Stamp>(stamp));
}

void clear_shadows() {
  shared.writers.clear(shared.bytes);
  shared.readers.clear(shared.bytes);
}

}  // namespace

void* check_global(const Buffer& buffer, const void* address, int bytes, Access access, Site site) {
  check_range(buffer, address, bytes, access, site);
  if (settings.count) return count_global(access, address, bytes, site);
  return const_cast<void*>(address);
}

PendingLoad check_fetch(const Buffer& buffer, const void* address, int bytes, Site site) {
  check_range(buffer, address, bytes, Access::read, site);
  return settings.count ? count_fetch(address, bytes, site) : kNoTicket;
}

template <int kBytes, Access kAccess>
void* check_shared(const void* address, Site site) {
  const int64_t offset = offset_in(shared_bytes, address);
  if (offset < 0 || offset > shared.bytes - kBytes || offset % kBytes != 0) {
    fail_range("shared memory", shared.bytes, offset, kBytes, kAccess, site);
  }
  const Stamp me = my_stamp();
  const Stamps<kBytes> none{};
  const auto writers = shared.writers.get<kBytes>(offset);
  const auto readers = shared.readers.get<kBytes>(offset);
  if (any(conflicts_with_writer<kAccess>(writers, me) | conflicts_with_reader<kAccess>(readers, me)))
    fail_race<kAccess>(offset, site);
  if constexpr (kAccess == Access::read) {
    shared.readers.set(offset, (readers == 0) | (readers == me) ? none + me : none + kSeveral);
  } else if constexpr (kAccess == Access::write) {
    shared.writers.set(offset, none + me);
  } else {  // an atomic after this thread's own plain write leaves that write visible to the race check
    shared.writers.set(offset, writers == me ? none + me : none + kAtomics);
  }
  if (settings.count) return count_shared(kAccess, address, kBytes, site);
  return const_cast<void*>(address);
}

#define INSTANTIATE(BYTES)                                             \
  template void* check_shared<BYTES, Access::read>(const void*, Site); \
  template void* check_shared<BYTES, Access::write>(const void*, Site)
INSTANTIATE(1);
INSTANTIATE(2);
INSTANTIATE(4);
INSTANTIATE(8);
INSTANTIATE(16);
template void* check_shared<4, Access::atomic>(const void*, Site);

void reset_shared_memory(int bytes, int threads) {
  clear_shadows();
  shared.bytes = bytes;
  std::fill_n(shared_bytes, bytes, std::byte{0xff});  // NaN in fp16, bf16 and fp32
  shared.copies.resize(threads);
  for (Copies& copies : shared.copies) copies.in_flight.clear();
}

void pass_barrier() {
  clear_shadows();
  for (size_t thread = 0; thread < shared.copies.size(); ++thread) {
    for (const Copy& copy : shared.copies[thread].in_flight) {
      stamp_copy(copy.offset, kInFlight + thread + 1);
    }
  }
}

void start_copy(void* to, const Buffer& buffer, const void* from, bool valid, Site site) {
  PendingLoad ticket = kNoTicket;
  if (valid && scheduler.launch->vendor.lanes == kAmd.lanes) {  // whose copies are complete at once
    check_global(buffer, from, kCopyBytes, Access::read, site);
  } else if (valid) {
    ticket = check_fetch(buffer, from, kCopyBytes, site);
  }
  check_shared<kCopyBytes, Access::write>(to, site);
  const int64_t offset = offset_in(shared_bytes, to);
  stamp_copy(offset, kInFlight + my_stamp());
  __builtin_prefetch(from);
  Copies& copies = shared.copies[position.thread];
  copies.in_flight.push_back({offset, valid ? from : nullptr, copies.committed, ticket});
}

void commit_copies() { ++shared.copies[position.thread].committed; }

void wait_copies(int pending_groups) {
  Copies& copies = shared.copies[position.thread];
  auto copy = copies.in_flight.begin();
  for (; copy != copies.in_flight.end() && copy->group < copies.committed - pending_groups; ++copy) {
    static constexpr std::array<std::byte, kCopyBytes> kZeros{};
    std::memcpy(&shared_bytes[copy->offset], copy->from == nullptr ? kZeros.data() : copy->from, kCopyBytes);
    stamp_copy(copy->offset, my_stamp());
    if (copy->ticket != kNoTicket) count_arrival(copy->ticket);
  }
  copies.in_flight.erase(copies.in_flight.begin(), copy);
}

bool has_copies_in_flight() { return !shared.copies[position.thread].in_flight.empty(); }

}  // namespace attncheck::gpu::emulator
