// Kernels touch memory only through these views: plain pointers on a device, checked accesses in the
// emulator.
#pragma once

#include <type_traits>

#include "optimized/gpu/target.h"

namespace attncheck::gpu {

enum class Space : uint8_t { global, shared };

// A load that may still be under way; see View::fetch. A default one holds zeros.
template <class Unit>
class Pending {
 public:
  Pending() = default;
  GPU_DEVICE explicit Pending(const Unit& arrived) : value_(arrived) {}

  // A device waits here, so call it as late as possible.
  GPU_DEVICE Unit get() const {
#ifdef GPU_EMULATED
    if (load_ != emulator::PendingLoad::none) emulator::source::count_arrival(load_);
#endif
    return value_;
  }

 private:
  template <class, Space>
  friend class View;

  Unit value_{};
#ifdef GPU_EMULATED
  emulator::PendingLoad load_ = emulator::PendingLoad::none;
#endif
};

template <class T, Space kSpace>
class View {
  using Element = std::remove_const_t<T>;
#ifdef __HIP_DEVICE_COMPILE__
  // Told that a pointer is global, clang avoids flat accesses, which also hold up waits for shared memory.
  using Pointer = std::conditional_t<kSpace == Space::global, __attribute__((address_space(1))) T*, T*>;
#else
  using Pointer = T*;
#endif

 public:
  View() = default;

  // For global memory, `bytes` and `name` are the buffer's, and the emulator holds accesses to it.
  GPU_HOST_DEVICE explicit View(void* data, [[maybe_unused]] int64_t bytes = 0,
                                [[maybe_unused]] const char* name = "")
      : data_((Pointer)data) {
#ifdef GPU_EMULATED
    if constexpr (kSpace == Space::global)
      buffer_ = {static_cast<const std::byte*>(data), bytes, intern_name(name)};
#endif
  }

  GPU_HOST_DEVICE View operator+(int64_t offset) const {
    View moved = *this;
    moved.data_ += offset;
    return moved;
  }

  // `Unit` may be a Vector that starts at element `index`.
  template <class Unit = Element>
  GPU_DEVICE Unit load(int64_t index, [[maybe_unused]] Site site = Site::current()) const {
#ifdef GPU_EMULATED
    Unit value;
    __builtin_memcpy(&value, checked<sizeof(Unit), emulator::Access::read>(index, site), sizeof value);
    return value;
#else
    return *reinterpret_cast<const Unit*>(address() + index);
#endif
  }

  // A load whose value is wanted later. The emulator counts it as overlapped if the warp issues a matrix
  // instruction before the first get().
  template <class Unit = Element>
  GPU_DEVICE Pending<Unit> fetch(int64_t index, [[maybe_unused]] Site site = Site::current()) const {
    static_assert(kSpace == Space::global);
    Pending<Unit> pending;
#ifdef GPU_EMULATED
    pending.load_ = emulator::source::check_fetch(buffer_, data_ + index, sizeof(Unit), site);
    __builtin_memcpy(&pending.value_, data_ + index, sizeof(Unit));
#else
    pending.value_ = load<Unit>(index);
#endif
    return pending;
  }

  template <class Unit>
  GPU_DEVICE void store(int64_t index, const Unit& value,
                        [[maybe_unused]] Site site = Site::current()) const {
#ifdef GPU_EMULATED
    __builtin_memcpy(checked<sizeof(Unit), emulator::Access::write>(index, site), &value, sizeof value);
#else
    *reinterpret_cast<Unit*>(address() + index) = value;
#endif
  }

  // For 32-bit integers. Both return the old value.
  GPU_DEVICE Element atomic_add(int64_t index, Element value,
                                [[maybe_unused]] Site site = Site::current()) const {
#ifdef GPU_EMULATED
    return __atomic_fetch_add(checked<sizeof(T), emulator::Access::atomic>(index, site), value,
                              __ATOMIC_RELAXED);
#else
    return atomicAdd(address() + index, value);
#endif
  }

  GPU_DEVICE Element atomic_max(int64_t index, Element value,
                                [[maybe_unused]] Site site = Site::current()) const {
#ifdef GPU_EMULATED
    T* element = checked<sizeof(T), emulator::Access::atomic>(index, site);
    const Element old = *element;
    *element = max(old, value);
    return old;
#else
    return atomicMax(address() + index, value);
#endif
  }

  // The rest is for the layer's own instructions.
  GPU_DEVICE T* address() const { return (T*)data_; }

#ifdef GPU_EMULATED
  const emulator::Buffer& buffer() const { return buffer_; }

  template <int kBytes, emulator::Access kAccess>
  T* checked(int64_t index, Site site) const {
    if constexpr (kSpace == Space::global) {
      return static_cast<T*>(emulator::source::check_global(buffer_, data_ + index, kBytes, kAccess, site));
    } else {
      return static_cast<T*>(emulator::source::check_shared<kBytes, kAccess>(data_ + index, site));
    }
  }
#endif

 private:
  Pointer data_ = nullptr;
#ifdef GPU_EMULATED
  struct Nothing {};
  [[no_unique_address]] std::conditional_t<kSpace == Space::global, emulator::Buffer, Nothing> buffer_{};
#endif
};

template <class T>
using Global = View<T, Space::global>;

template <class T>
using Shared = View<T, Space::shared>;

}  // namespace attncheck::gpu
