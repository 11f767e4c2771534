// A stack and a saved context, with the annotations that AddressSanitizer needs to follow a switch.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>
#include <memory>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define EMULATOR_ASAN
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) && !defined(EMULATOR_ASAN)
#define EMULATOR_ASAN
#endif

#ifdef EMULATOR_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace attncheck::gpu::emulator {

// A default Fiber stands for the host's own stack.
class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return. Its old frames are dropped.
  void restart(void (*entry)(), int index);

  void switch_to(Fiber& next) {
#ifdef EMULATOR_ASAN
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
    switching_to = &next;
    arrive(boost::context::detail::jump_fcontext(next.context_, this));
  }

 private:
  static void begin(boost::context::detail::transfer_t from);

  void arrive(boost::context::detail::transfer_t from) {
    auto* previous = static_cast<Fiber*>(from.data);
    previous->context_ = from.fctx;
#ifdef EMULATOR_ASAN
    __sanitizer_finish_switch_fiber(fake_stack_, &previous->bottom_, &previous->size_);
#endif
  }

  static inline Fiber* switching_to = nullptr;

  boost::context::detail::fcontext_t context_ = nullptr;
  void (*entry_)() = nullptr;
  std::shared_ptr<std::byte> stack_;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
};

}  // namespace attncheck::gpu::emulator
