// Finds races in one block's shared memory. Each byte remembers who wrote it and who read it since the last
// barrier, so a race is found whatever order the threads happen to run in.
//
// Every access to shared memory passes through `record`, so it is inline.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "emulator/device/access.h"

namespace attncheck::emulator {

inline constexpr int kCopyBytes = 16;  // of an async copy

class RaceDetector {
 public:
  // Forgets every access, and watches this many bytes from now on.
  void reset(int bytes);

  // Notes an aligned access. If it conflicts with an earlier one, notes nothing and returns false.
  template <int kBytes, Access kAccess>
  [[gnu::always_inline]] bool record(int thread, int64_t offset) {
    const Stamp me = stamp_of(thread);
    const Stamps<kBytes> none{};
    const auto writers = writers_.get<kBytes>(offset);
    const auto readers = readers_.get<kBytes>(offset);
    if (any(conflicts_with_writer(writers, me, kAccess) | conflicts_with_reader(readers, me, kAccess)))
      return false;
    if constexpr (kAccess == Access::read) {
      readers_.set(offset, (readers == 0) | (readers == me) ? none + me : none + kSeveral);
    } else if constexpr (kAccess == Access::write) {
      writers_.set(offset, none + me);
    } else {  // an atomic after this thread's own plain write leaves that write visible to the race check
      writers_.set(offset, writers == me ? none + me : none + kAtomics);
    }
    return true;
  }

  // No thread may touch the target of an async copy while it is in flight. Once it lands, it is the thread's
  // write.
  void record_copy_in_flight(int thread, int64_t offset) { stamp_copy(offset, kInFlight + stamp_of(thread)); }
  void record_copy_landed(int thread, int64_t offset) { stamp_copy(offset, stamp_of(thread)); }

  // Says why `record` refused this access.
  std::string describe_conflict(int thread, int64_t offset, Access access) const;

 private:
  // A stamp is 0 for nobody, a thread's id plus 1, or one of these.
  using Stamp = uint16_t;
  static constexpr Stamp kSeveral = 0x2000;   // readers
  static constexpr Stamp kAtomics = 0x4000;   // as the writer
  static constexpr Stamp kInFlight = 0x8000;  // added to the stamp of the thread whose copy has not landed

  template <int kBytes>
  struct StampVector {
    // NOLINTNEXTLINE(modernize-use-using): GCC would drop the attribute
    typedef Stamp Type __attribute__((vector_size(2 * kBytes)));
  };

  template <int kBytes>
  using Stamps = StampVector<kBytes>::Type;

  // A stamp for each byte. Only the pages that have been touched need clearing at a barrier.
  class Shadow {
   public:
    void reset(int bytes);

    template <int kBytes>
    Stamps<kBytes> get(int64_t offset) const {
      Stamps<kBytes> stamps;
      std::memcpy(&stamps, reinterpret_cast<const std::byte*>(pages_.data()) + offset * sizeof(Stamp),
                  sizeof stamps);
      return stamps;
    }

    template <class Vector>
    void set(int64_t offset, const Vector& stamps) {
      Touched& touched = touched_[static_cast<uint64_t>(offset) / kPageBytes];
      std::memcpy(reinterpret_cast<std::byte*>(pages_.data()) + offset * sizeof(Stamp), &stamps,
                  sizeof stamps);
      touched = Touched::yes;
    }

   private:
    static constexpr int kPageBytes = 1024;
    struct alignas(64) Page {
      std::array<Stamp, kPageBytes> stamps;
    };
    enum class Touched : uint8_t { no, yes };

    std::vector<Page> pages_;
    std::vector<Touched> touched_;
  };

  static Stamp stamp_of(int thread) { return static_cast<Stamp>(thread + 1); }

  // These two take one stamp, or a vector of them.
  template <class T>
  static auto conflicts_with_writer(const T& writer, Stamp me, Access access) -> decltype(writer != 0) {
    const Stamp harmless = access == Access::atomic ? kAtomics : me;
    return (writer != 0) & (writer != me) & (writer != harmless);
  }

  template <class T>
  static auto conflicts_with_reader(const T& reader, Stamp me, Access access) -> decltype(reader != 0) {
    if (access == Access::read) return T{} != 0;
    return (reader != 0) & (reader != me);
  }

  template <class Vector>
  static bool any(const Vector& flags) {
#ifdef __AVX2__
    if constexpr (sizeof flags == 32) return _mm256_movemask_epi8(__builtin_bit_cast(__m256i, flags)) != 0;
#endif
    std::array<uint64_t, (sizeof flags + 7) / 8> words{};
    std::memcpy(&words, &flags, sizeof flags);
    return std::reduce(words.begin(), words.end(), uint64_t{0}, std::bit_or()) != 0;
  }

  void stamp_copy(int64_t offset, Stamp stamp) { writers_.set(offset, Stamps<kCopyBytes>{} + stamp); }

  Shadow writers_;
  Shadow readers_;
};

}  // namespace attncheck::emulator
