// Counter-based random values: each is a function of its coordinates alone, so a case that shrinks keeps the
// values of what is left.
#pragma once

#include <cstdint>
#include <string_view>

namespace attncheck {

class KeyedRandom {
 public:
  explicit KeyedRandom(uint64_t key) : key_(mix(key)) {}

  // An independent stream for each label or coordinate.
  KeyedRandom operator[](int64_t coordinate) const {
    return KeyedRandom(key_ ^ static_cast<uint64_t>(coordinate) * kGolden);
  }
  KeyedRandom operator()(std::string_view label) const {
    KeyedRandom stream = *this;
    for (const char letter : label) stream = stream[letter];
    return stream;
  }

  uint64_t bits() const { return key_; }
  int64_t below(int64_t count) const { return static_cast<int64_t>(key_ % static_cast<uint64_t>(count)); }
  double uniform(double least = 0, double most = 1) const {
    return least + (most - least) * static_cast<double>(key_ >> 11U) * 0x1p-53;
  }
  bool chance(double probability) const { return uniform() < probability; }

  // Nearly normal, with variance 1: the sum of four uniforms.
  double normal() const {
    const uint64_t sum = (key_ & 0xffffU) + (key_ >> 16U & 0xffffU) + (key_ >> 32U & 0xffffU) + (key_ >> 48U);
    return (static_cast<double>(sum) - 131070) * (1.7320508075688772 / 65536);
  }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  static uint64_t mix(uint64_t x) {  // SplitMix64
    x += kGolden;
    x = (x ^ x >> 30U) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27U) * 0x94d049bb133111eb;
    return x ^ x >> 31U;
  }

  uint64_t key_;
};

}  // namespace attncheck
