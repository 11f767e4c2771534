// PTX's types and state spaces.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace attncheck::emulator::ptx {

// clang-format off
enum class Type : uint8_t {
  pred, b8, b16, b32, b64, u8, u16, u32, u64, s8, s16, s32, s64, e2m1x2, ue8m0x2,
  f16, f16x2, bf16, bf16x2, tf32, f32, f64, e4m3, e5m2, e4m3x2, e5m2x2
};

struct TypeInfo {
  std::string_view name;
  int bits;
};

inline constexpr std::array<TypeInfo, 26> kTypes{{
    {"pred", 1}, {"b8", 8}, {"b16", 16}, {"b32", 32}, {"b64", 64},
    {"u8", 8}, {"u16", 16}, {"u32", 32}, {"u64", 64}, {"s8", 8}, {"s16", 16}, {"s32", 32}, {"s64", 64},
    {"e2m1x2", 8}, {"ue8m0x2", 16},
    {"f16", 16}, {"f16x2", 32}, {"bf16", 16}, {"bf16x2", 32}, {"tf32", 32}, {"f32", 32}, {"f64", 64},
    {"e4m3", 8}, {"e5m2", 8}, {"e4m3x2", 16}, {"e5m2x2", 16}}};
// clang-format on

constexpr std::string_view name_of(Type type) { return kTypes[static_cast<size_t>(type)].name; }
constexpr int bits_of(Type type) { return kTypes[static_cast<size_t>(type)].bits; }
constexpr bool is_wide(Type type) { return bits_of(type) == 64; }
constexpr bool is_signed(Type type) { return type >= Type::s8 && type <= Type::s64; }
constexpr bool is_float(Type type) { return type >= Type::f16; }
constexpr bool is_microscaling(Type type) { return type == Type::e2m1x2 || type == Type::ue8m0x2; }
constexpr bool is_pair(Type type) { return name_of(type).ends_with("x2"); }
constexpr bool is_bf16(Type type) { return type == Type::bf16 || type == Type::bf16x2; }

constexpr std::optional<Type> type_named(std::string_view name) {
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<Type>(i);
  }
  return std::nullopt;
}

enum class Space : uint8_t { generic, global, shared, local, param, constant, reg };

constexpr int64_t aligned_up(int64_t offset, int64_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

}  // namespace attncheck::emulator::ptx
