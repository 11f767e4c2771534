// What describes an access to memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attncheck::emulator {

// A place in a kernel, such as a line of its source or of its PTX. It is an id below 2^48, which the caller
// chooses and Launch::name_site turns into text.
enum class Site : uint64_t { none = 0 };  // NOLINT(performance-enum-size): it holds any id

enum class Access : uint8_t { read, write, atomic };

constexpr const char* verb_of(Access access) {
  if (access == Access::atomic) return "atomically updates";
  return access == Access::read ? "reads" : "writes";
}

// A tensor in global memory.
struct Buffer {
  const std::byte* data;
  int64_t bytes;
  const char* name;  // null for a tensor that is absent
};

// Stands for a read whose value has not been used yet. A block that does not count gives only `none`.
enum class PendingLoad : uint32_t { none = 0 };  // NOLINT(performance-enum-size): it holds any id

// Negative if `address` is below `base`. The two need not point into one object.
inline int64_t offset_in(const void* base, const void* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base));
}

}  // namespace attncheck::emulator
