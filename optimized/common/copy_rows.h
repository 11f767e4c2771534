// Copies rows of any type as bytes, in the widest units that their addresses allow.
#pragma once

#include <algorithm>

#include "optimized/common/tensors.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {

// Rows under one or two leading axes.
struct RawRows {
  gpu::Global<std::byte> data;
  int64_t strides[2] = {};
  int64_t bytes = 0;  // of a row
  int unit = 16;      // every row starts and ends at a multiple of this

  explicit RawRows(const Tensor& tensor)
      : data(global_view<std::byte>(tensor)), bytes(tensor.shape.back() * size_of(tensor.dtype)) {
    if (tensor.numel() > 0 && tensor.shape.back() > 1 && tensor.strides.back() != 1)
      throw gpu::Unsupported("the rows of " + tensor.name + " must be contiguous");
    auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data)) | bytes;
    for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
      strides[axis] = tensor.strides[axis] * size_of(tensor.dtype);
      if (tensor.shape[axis] > 1) address_bits |= strides[axis];
    }
    while (address_bits % unit != 0) unit /= 2;
  }

  GPU_DEVICE int64_t offset(int64_t i, int64_t j = 0) const { return i * strides[0] + j * strides[1]; }
};

// The offsets of a row in the two tensors.
struct Move {
  static constexpr int64_t kNone = -1;  // as `from`, zeros are written; as `to`, nothing is

  int64_t from;
  int64_t to;
};

// `route(row, is_first_unit)` gives each row's Move. Neighbouring threads take neighbouring units.
template <class Route>
struct CopyRows {
  static constexpr const char* kName = Route::kName;
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;
  static constexpr int kUnitsPerThread = 4;

  Route route;
  gpu::Global<std::byte> from;
  gpu::Global<std::byte> to;
  int64_t rows;
  int64_t units;  // of a row
  int unit;

  template <class Unit>
  GPU_DEVICE void copy(Move move, int64_t column) const {
    const int64_t byte = column * static_cast<int64_t>(sizeof(Unit));
    to.store(move.to + byte, move.from == Move::kNone ? Unit{} : from.template load<Unit>(move.from + byte));
  }

  GPU_DEVICE void operator()() const {
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int64_t index = (int64_t{gpu::block_x()} * kUnitsPerThread + i) * kThreads + gpu::thread_id();
      const int64_t row = index / units;
      if (row >= rows) return;
      const int64_t column = index - row * units;
      const Move move = route(row, column == 0);
      if (move.to == Move::kNone) continue;
      switch (unit) {
        case 16: copy<gpu::Words<4>>(move, column); break;
        case 8: copy<gpu::Words<2>>(move, column); break;
        case 4: copy<uint32_t>(move, column); break;
        case 2: copy<uint16_t>(move, column); break;
        default: copy<uint8_t>(move, column);
      }
    }
  }
};

template <class Route>
void copy_rows(const Route& route, const RawRows& from, const RawRows& to, int64_t rows, void* stream) {
  using Kernel = CopyRows<Route>;
  const int unit = std::min(from.unit, to.unit);
  const Kernel kernel{route, from.data, to.data, rows, to.bytes / unit, unit};
  gpu::launch(kernel, {ceil_div(rows * kernel.units, Kernel::kThreads * Kernel::kUnitsPerThread)}, stream);
}

}  // namespace attncheck::optimized
