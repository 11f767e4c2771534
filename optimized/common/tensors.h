// Tensors as kernels see them, and how a launcher makes them. Offsets are 64-bit throughout.
#pragma once

#include <optional>

#include "core/tensor.h"
#include "optimized/gpu/gpu.h"
#include "optimized/gpu/runtime.h"

namespace attncheck::optimized {

template <class T>
gpu::Global<T> global_view(const Tensor& tensor) {
  return gpu::Global<T>(tensor.data, tensor.span() * size_of(tensor.dtype), tensor.name.c_str());
}

GPU_DEVICE float widen(uint16_t code, DType dtype) {
  return dtype == DType::f16 ? gpu::to_float(gpu::F16{code}) : gpu::to_float(gpu::BF16{code});
}

// A small tensor of up to three axes, with any strides. An int64 tensor is read through the low half of each
// entry, since every valid index fits in it.
template <class T>
struct Table {
  using Element = std::remove_const_t<T>;

  gpu::Global<T> data;
  int64_t strides[3] = {};
  bool present = false;

  Table() = default;
  explicit Table(const Tensor& tensor) : data(global_view<T>(tensor)), present(true) {
    const int64_t step = size_of(tensor.dtype) / static_cast<int64_t>(sizeof(T));
    for (int axis = 0; axis < tensor.rank(); ++axis) strides[axis] = tensor.strides[axis] * step;
  }
  explicit Table(const std::optional<Tensor>& tensor) : Table(tensor ? Table(*tensor) : Table()) {}

  GPU_DEVICE int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }
  GPU_DEVICE Element operator()(int64_t i, int64_t j = 0, int64_t k = 0,
                                gpu::Site site = gpu::Site::current()) const {
    return data.load(offset(i, j, k), site);
  }
};

using Indices = Table<const int32_t>;

// A small tensor of f32, f16 or bf16, which may be absent.
struct Reals {
  Table<const std::byte> table;
  DType dtype = DType::f32;

  Reals() = default;
  explicit Reals(const std::optional<Tensor>& tensor)
      : table(tensor), dtype(tensor ? tensor->dtype : DType::f32) {}

  GPU_DEVICE float value_or(float otherwise, int64_t i, int64_t j = 0,
                            gpu::Site site = gpu::Site::current()) const {
    if (!table.present) return otherwise;
    if (dtype == DType::f32) return table.data.load<float>(table.offset(i, j), site);
    return widen(table.data.load<uint16_t>(table.offset(i, j), site), dtype);
  }
};

// Rows are moved eight numbers at a time, so each must start at a multiple of that.
inline constexpr int kChunk = 8;

// Rows of `width` neighbouring numbers, under up to three leading axes.
struct Rows {
  gpu::Global<std::byte> data;
  int64_t strides[3] = {};  // in bytes
  int width = 0;
  DType dtype = DType::f32;
  bool whole_vectors = false;  // every row starts and ends at a multiple of 16 bytes

  Rows() = default;
  explicit Rows(const Tensor& tensor)
      : data(global_view<std::byte>(tensor)),
        width(static_cast<int>(tensor.shape.back())),
        dtype(tensor.dtype) {
    const int64_t size = size_of(dtype);
    auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data)) | width * size;
    for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
      strides[axis] = tensor.strides[axis] * size;
      if (tensor.shape[axis] > 1) address_bits |= strides[axis];
    }
    if (tensor.numel() > 0 &&
        (tensor.strides.back() != 1 || address_bits % gpu::min<int64_t>(kChunk * size, 16) != 0)) {
      throw gpu::Unsupported("the rows of " + tensor.name + " must be contiguous, and aligned to 8 elements");
    }
    whole_vectors = address_bits % 16 == 0;
  }

  GPU_DEVICE int64_t offset(int64_t i, int64_t j, int64_t k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  // The rest is for f32, f16 and bf16. `row` is an offset(), and kCount is 2, 4 or 8.
  template <int kCount>
  GPU_DEVICE void store(int64_t row, int column, const float* values,
                        gpu::Site site = gpu::Site::current()) const {
    if (dtype == DType::f32) {
      constexpr int kStep = gpu::min(kCount, 4);
      GPU_UNROLL
      for (int first = 0; first < kCount; first += kStep) {
        gpu::Vector<float, kStep> part;
        GPU_UNROLL
        for (int i = 0; i < kStep; ++i) part.at[i] = values[first + i];
        data.store(row + (column + first) * 4, part, site);
      }
    } else {
      gpu::Words<kCount / 2> words;
      GPU_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        words.at[i / 2] = dtype == DType::f16 ? gpu::pack<gpu::F16>(values[i], values[i + 1])
                                              : gpu::pack<gpu::BF16>(values[i], values[i + 1]);
      }
      data.store(row + column * 2, words, site);
    }
  }

  GPU_DEVICE void load_chunk(int64_t row, int column, float* values,
                             gpu::Site site = gpu::Site::current()) const {
    if (dtype == DType::f32) {
      GPU_UNROLL
      for (int first = 0; first < kChunk; first += 4) {
        const auto part = data.load<gpu::Vector<float, 4>>(row + (column + first) * 4, site);
        GPU_UNROLL
        for (int i = 0; i < 4; ++i) values[first + i] = part.at[i];
      }
    } else {
      const auto codes = data.load<gpu::Vector<uint16_t, kChunk>>(row + column * 2, site);
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) values[i] = widen(codes.at[i], dtype);
    }
  }
};

}  // namespace attncheck::optimized
