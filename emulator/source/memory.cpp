// The running thread's accesses to memory, passed on to its block.
#include "emulator/source/scheduler.h"

namespace attncheck::emulator::source {

void* check_global(const Buffer& buffer, const void* address, int bytes, Access access, Location location) {
  scheduler.block.check_global(running.thread, buffer, address, bytes, access, site_of(location));
  return const_cast<void*>(address);
}

template <int kBytes, Access kAccess>
void* check_shared(const void* address, Location location) {
  scheduler.block.check_shared<kBytes, kAccess>(running.thread, offset_in(running.shared_memory, address),
                                                site_of(location));
  return const_cast<void*>(address);
}

#define INSTANTIATE(BYTES)                                                 \
  template void* check_shared<BYTES, Access::read>(const void*, Location); \
  template void* check_shared<BYTES, Access::write>(const void*, Location)
INSTANTIATE(1);
INSTANTIATE(2);
INSTANTIATE(4);
INSTANTIATE(8);
INSTANTIATE(16);
template void* check_shared<4, Access::atomic>(const void*, Location);

PendingLoad check_fetch(const Buffer& buffer, const void* address, int bytes, Location location) {
  return scheduler.block.check_fetch(running.thread, buffer, address, bytes, site_of(location));
}

void count_arrival(PendingLoad load) { scheduler.block.count_arrival(running.thread, load); }

void start_copy(void* to, const Buffer& buffer, const void* from, bool valid, Location location) {
  scheduler.block.start_copy(running.thread, offset_in(running.shared_memory, to), buffer, from, valid,
                             site_of(location));
}

void commit_copies() { scheduler.block.commit_copies(running.thread); }

void wait_copies(int pending_groups) { scheduler.block.wait_copies(running.thread, pending_groups); }

}  // namespace attncheck::emulator::source
