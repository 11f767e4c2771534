#include "optimized/gpu/emulator/fiber.h"

#include <sys/mman.h>

#include "optimized/gpu/runtime.h"

namespace attncheck::gpu::emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10U;
constexpr size_t kGuardBytes = size_t{64} << 10U;

std::shared_ptr<std::byte> map_stack() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0)
    throw Error("no memory for a fiber's stack");
  return {static_cast<std::byte*>(memory),
          [](std::byte* mapped) { munmap(mapped, kGuardBytes + kStackBytes); }};
}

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
  // Staggered tops keep the lanes' frames from competing for the same cache sets.
  const size_t usable = kStackBytes - static_cast<size_t>(index % 64) * 13 * 64;
  context_ = boost::context::detail::make_fcontext(bottom + usable, usable, begin);
}

void Fiber::begin(boost::context::detail::transfer_t from) {
  Fiber* self = switching_to;
  self->arrive(from);
  self->entry_();
}

}  // namespace attncheck::gpu::emulator
