// What a traced call keeps beside its values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "emulator/ptx/machine/lanes.h"
#include "emulator/ptx/trace/meaning.h"

namespace attncheck::emulator::ptx::tracing {

// `unknown` is for bytes that no instruction has yet used as a floating-point number. They may be an integer.
enum class NumberClass : uint8_t { unknown, nan, plus_infinity, minus_infinity, zero, finite };

// Where a NaN or an infinity came from. It lies on the number's top byte, so it moves with that byte however
// the number is packed.
struct NumberTag {
  static constexpr uint32_t kStories = 1U << 15U;
  static constexpr uint32_t kUnwritten = 1;  // the story of shared or local memory that no thread has written

  NumberClass number_class() const { return static_cast<NumberClass>(holds); }

  uint64_t detail : 47 = 0;  // an address, or an operand in fp32
  uint64_t story : 15 = 0;   // in Stories, or 0 for no tag
  uint64_t holds : 2 = 0;    // one of the first four NumberClasses
};

using ByteTags = std::array<NumberTag, 8>;

// In every format from FP8 to fp64, the top byte of a NaN or an infinity passes this test.
constexpr bool may_be_non_finite(uint64_t byte) { return (byte & 0x7fU) >= 0x7c; }

// What an integer that may become an address has been through.
struct OffsetTag {
  struct Wrap {
    const Meaning* at = nullptr;
    int64_t result = 0;       // of that instruction, in exact arithmetic
    uint64_t excess = 0;      // exact arithmetic would now give this much more. 32 bits count as signed
    bool is_shifted = false;  // the integer lies in the upper half, between the shifts of a sign extension
  };

  struct Load {
    const Meaning* at = nullptr;
    uint64_t address = 0;
    int64_t value = 0;
    int64_t time = 0;
  };

  Wrap wrap;
  Load load;  // the one that is likeliest to have led it astray
};

// The tags of a warp's registers. Most lanes have none.
template <class Tag>
class RegisterTags {
 public:
  explicit RegisterTags(const Program& program) : registers_(program.register_bytes / sizeof(RegisterLine)) {}

  Mask tagged(Ref ref) const { return ref.is_constant() ? 0 : registers_[index_of(ref)].tagged; }

  Tag get(Ref ref, int lane) const {
    return (tagged(ref) & bit_of(lane)) == 0 ? Tag{} : (*registers_[index_of(ref)].tags)[lane];
  }

  void set(Ref ref, int lane, const Tag& tag) {
    Register& own = registers_[index_of(ref)];
    if (own.tags == nullptr) own.tags = std::make_unique<PerLane<Tag>>();
    (*own.tags)[lane] = tag;
    own.tagged |= bit_of(lane);
  }

  void clear(Ref ref, Mask lanes) { registers_[index_of(ref)].tagged &= ~lanes; }

  void clear() {
    for (Register& own : registers_) own.tagged = 0;
  }

 private:
  struct Register {
    Mask tagged = 0;
    std::unique_ptr<PerLane<Tag>> tags;
  };

  static size_t index_of(Ref ref) { return ref.place() / sizeof(RegisterLine); }

  std::vector<Register> registers_;
};

}  // namespace attncheck::emulator::ptx::tracing
