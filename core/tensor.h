#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace attncheck {

using Shape = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

std::string to_string(const Shape& shape);
Shape compact_strides(const Shape& shape);
Shape unravel(int64_t flat, const Shape& shape);

// Bytes of a compact tensor. Rejects negative sizes and totals past the limit, without overflow.
int64_t checked_bytes(DType dtype, const Shape& shape);

// Zeroed memory. A size that this machine cannot hold is rejected.
std::shared_ptr<std::byte> allocate_bytes(int64_t bytes);

// A strided view. Copies share the elements, which need not be aligned; `owner` keeps them alive.
struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  Shape strides;  // in elements
  std::byte* data = nullptr;
  std::shared_ptr<void> owner;
  std::string name;  // for messages

  static Tensor zeros(DType dtype, const Shape& shape);
  static Tensor full(DType dtype, const Shape& shape, double value);
  static Tensor of(DType dtype, const std::vector<int64_t>& values);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const;
  int64_t bytes() const { return numel() * size_of(dtype); }
  int64_t span() const;  // elements from the first to one past the last
  bool is_compact() const;

  // The first element of the sub-tensor at the leading indices.
  template <class... Index>
  std::byte* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] size_t axis = 0;
    ((offset += static_cast<int64_t>(index) * strides[axis++]), ...);
    return data + offset * size_of(dtype);
  }
  template <class... Index>
  double real(Index... index) const {
    return read_real(at(index...));
  }
  template <class... Index>
  int64_t integer(Index... index) const {
    return read_integer(at(index...));
  }

  double read_real(const std::byte* element) const;
  int64_t read_integer(const std::byte* element) const;
  void write(std::byte* element, double value) const;

  // A row runs along the last axis, from `first`.
  void read_row(const std::byte* first, double* values) const;
  void write_row(std::byte* first, const double* values) const;
  int64_t first_non_finite(const std::byte* first) const;  // or -1

  Tensor select(int axis, int64_t index) const;
  Tensor slice(int axis, int64_t begin, int64_t end) const;
  Tensor transposed(int a, int b) const;
  Tensor unsqueezed(int axis) const;
  Tensor reshaped(const Shape& new_shape) const;  // copies unless compact
  Tensor clone() const;
  Tensor compact() const { return is_compact() ? *this : clone(); }

  void fill(double value) const;
  void copy_from(const Tensor& source) const;  // of the same shape and type
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// The flat index of the first element whose bits differ, or -1. Shapes and types must match.
int64_t first_difference(const Tensor& a, const Tensor& b);

// Repeats the `size` bytes of `pattern` over a buffer whose length is a multiple of that.
void fill_pattern(std::byte* data, int64_t bytes, const void* pattern, int64_t size);

}  // namespace attncheck
