#include "emulator/source/fiber.h"

#include <sys/mman.h>

#include "core/device_error.h"

#ifdef EMULATOR_ASAN
#include <sanitizer/asan_interface.h>
#endif

#ifdef EMULATOR_OWN_SWITCH
// (void** save, void* resume, const SwitchValue*). The value goes in both registers that can hold a result.
// Kernels leave the floating-point modes alone, so those are not saved.
asm(R"(
  .pushsection .text
  .p2align 6
  .globl attncheck_switch_fiber
  .hidden attncheck_switch_fiber
  .type attncheck_switch_fiber, @function
attncheck_switch_fiber:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  mov (%rdx), %rax
  vmovaps (%rdx), %xmm0
  pop %rcx
  jmp *%rcx
  .size attncheck_switch_fiber, . - attncheck_switch_fiber
  .popsection
)");
#else
#include <boost/context/detail/fcontext.hpp>
#endif

namespace attncheck::emulator::source {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10U;
constexpr size_t kGuardBytes = size_t{64} << 10U;

std::shared_ptr<std::byte> map_stack() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0)
    throw gpu::Error("no memory for a fiber's stack");
  return {static_cast<std::byte*>(memory),
          [](std::byte* mapped) { munmap(mapped, kGuardBytes + kStackBytes); }};
}

// Staggered tops keep the lanes' frames from competing for the same cache sets.
size_t usable_bytes(int index) { return kStackBytes - static_cast<size_t>(index % 64) * 13 * 64; }

}  // namespace

#ifdef EMULATOR_OWN_SWITCH

void Fiber::restart(void (*entry)(), int index) {
  struct Frame {
    void* registers[6];
    void (*resume)();
    void* return_address;
  };
  if (!stack_) stack_ = map_stack();
  context_ = new (stack_.get() + kGuardBytes + usable_bytes(index) - sizeof(Frame)) Frame{.resume = entry};
}

#else

namespace {

struct Handover {
  Fiber* from;
  Fiber* to;
  const SwitchValue* value;
};

Handover handover;

}  // namespace

void Fiber::restart(void (*entry)(), int index) {
  if (!stack_) stack_ = map_stack();
  std::byte* bottom = stack_.get() + kGuardBytes;
#ifdef EMULATOR_ASAN
  if (context_ != nullptr) {  // the dropped frames never removed their red zones
    __asan_unpoison_memory_region(context_, bottom + kStackBytes - static_cast<std::byte*>(context_));
  }
#endif
  entry_ = entry;
  bottom_ = bottom;
  size_ = kStackBytes;
  context_ = boost::context::detail::make_fcontext(bottom + usable_bytes(index), usable_bytes(index),
                                                   [](boost::context::detail::transfer_t from) {
                                                     handover.to->arrive(from.fctx);
                                                     handover.to->entry_();
                                                   });
}

const SwitchValue& Fiber::jump(Fiber& next, const SwitchValue& value) {
#ifdef EMULATOR_ASAN
  __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
  handover = {this, &next, &value};
  arrive(boost::context::detail::jump_fcontext(next.context_, nullptr).fctx);
  return *handover.value;
}

void Fiber::arrive(void* previous_context) {
  handover.from->context_ = previous_context;
#ifdef EMULATOR_ASAN
  __sanitizer_finish_switch_fiber(fake_stack_, &handover.from->bottom_, &handover.from->size_);
#endif
}

#endif

}  // namespace attncheck::emulator::source
