// A stack and a saved context.
//
// Every lane is switched at every warp instruction, so x86-64 has a switch of its own. Boost's serves other
// processors, and AddressSanitizer, which must be told of each switch.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>

#include "emulator/device/registers.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define EMULATOR_ASAN
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) && !defined(EMULATOR_ASAN)
#define EMULATOR_ASAN
#endif

#if defined(__x86_64__) && !defined(EMULATOR_ASAN)
#define EMULATOR_OWN_SWITCH
extern "C" __attribute__((visibility("hidden"))) void attncheck_switch_fiber();
#endif

namespace attncheck::emulator::source {

// What a switch hands to the fiber that it resumes. A result of fewer than 16 bytes is at its start.
using SwitchValue = Fragment;

// A default Fiber stands for the host's own stack.
class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return. Its old frames are dropped.
  void restart(void (*entry)(), int index);

  // Returns the value with which this fiber is resumed, as an integer or a vector. Make it a tail call: the
  // processor would mispredict each return on the way back to the kernel, having seen another fiber's calls.
  template <class Result = void>
  Result switch_to(Fiber& next, const SwitchValue& value) {
#ifdef EMULATOR_OWN_SWITCH
    return reinterpret_cast<Result (*)(void**, void*, const SwitchValue*)>(attncheck_switch_fiber)(
        &context_, next.context_, &value);
#else
    [[maybe_unused]] const SwitchValue& received = jump(next, value);
    if constexpr (!std::is_void_v<Result>) {
      Result result;
      std::memcpy(&result, &received, sizeof result);
      return result;
    }
#endif
  }

 private:
#ifndef EMULATOR_OWN_SWITCH
  const SwitchValue& jump(Fiber& next, const SwitchValue& value);
  void arrive(void* previous_context);

  void (*entry_)() = nullptr;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
#endif

  void* context_ = nullptr;
  std::shared_ptr<std::byte> stack_;
};

}  // namespace attncheck::emulator::source
