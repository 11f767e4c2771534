#include "core/tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/vector_codes.h"

namespace attncheck {
namespace {

using namespace vector_codes;

// Calls visit.operator()<dtype>() for the formats narrower than f64, so that loops see a constant.
template <class Visit>
auto with_format(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::f16: return visit.template operator()<DType::f16>();
    case DType::bf16: return visit.template operator()<DType::bf16>();
    case DType::e4m3fn: return visit.template operator()<DType::e4m3fn>();
    case DType::e4m3fnuz: return visit.template operator()<DType::e4m3fnuz>();
    case DType::e5m2: return visit.template operator()<DType::e5m2>();
    default: return visit.template operator()<DType::f32>();
  }
}

template <DType kType>
void decode_run(const std::byte* first, int64_t step, int64_t count, double* values) {
  const int64_t done = step == size_of(kType) ? decode_vectors<kType>(first, count, values) : 0;
  if constexpr (kType == DType::f32 || kType == DType::bf16) {
    constexpr unsigned kShift = kType == DType::bf16 ? 16 : 0;
    for (int64_t i = done; i < count; ++i) {
      values[i] = std::bit_cast<float>(uint32_t{load<Code<kType>>(first + i * step)} << kShift);
    }
  } else {
    using Entry = std::conditional_t<is_fp8(kType), double, float>;
    static const std::vector<Entry> table = [] {
      std::vector<Entry> all(size_t{1} << format_of(kType).bits());
      for (uint32_t code = 0; code < all.size(); ++code)
        all[code] = static_cast<Entry>(decode(format_of(kType), code));
      return all;
    }();
#pragma GCC unroll 4
    for (int64_t i = done; i < count; ++i) values[i] = table[load<Code<kType>>(first + i * step)];
  }
}

// Flattened, or the compiler may leave the format a variable.
template <DType kType>
[[gnu::flatten]] void encode_run(std::byte* first, int64_t step, int64_t count, const double* values) {
  const int64_t done = step == size_of(kType) ? encode_vectors<kType>(values, count, first) : 0;
  for (int64_t i = done; i < count; ++i)
    store(first + i * step, static_cast<Code<kType>>(encode(format_of(kType), values[i])));
}

void read_run(const Tensor& tensor, const std::byte* first, int64_t step, int64_t count, double* values) {
  if (tensor.dtype == DType::f64) {
    for (int64_t i = 0; i < count; ++i) values[i] = load<double>(first + i * step);
  } else if (is_real(tensor.dtype)) {
    with_format(tensor.dtype, [&]<DType kType>() { decode_run<kType>(first, step, count, values); });
  } else {
    for (int64_t i = 0; i < count; ++i)
      values[i] = static_cast<double>(tensor.read_integer(first + i * step));
  }
}

void write_run(DType dtype, std::byte* first, int64_t step, int64_t count, const double* values) {
  const auto write_as = [&](auto convert) {
    for (int64_t i = 0; i < count; ++i) store(first + i * step, convert(values[i]));
  };
  switch (dtype) {
    case DType::f64: write_as([](double value) { return value; }); break;
    case DType::i64: write_as([](double value) { return static_cast<int64_t>(value); }); break;
    case DType::i32: write_as([](double value) { return static_cast<int32_t>(value); }); break;
    case DType::i8:
      write_as([](double value) { return static_cast<int8_t>(static_cast<int64_t>(value)); });
      break;
    case DType::u8:
    case DType::boolean: write_as([](double value) { return static_cast<uint8_t>(value); }); break;
    default: with_format(dtype, [&]<DType kType>() { encode_run<kType>(first, step, count, values); });
  }
}

void copy_axis(const Tensor& to, const Tensor& from, int axis, std::byte* target, const std::byte* source) {
  const int64_t size = size_of(to.dtype);
  if (axis == to.rank()) {
    std::memcpy(target, source, size);
  } else if (axis == to.rank() - 1 && to.strides[axis] == 1 && from.strides[axis] == 1) {
    std::memcpy(target, source, to.shape[axis] * size);
  } else {
    for (int64_t i = 0; i < to.shape[axis]; ++i) {
      copy_axis(to, from, axis + 1, target + i * to.strides[axis] * size,
                source + i * from.strides[axis] * size);
    }
  }
}

}  // namespace

std::string to_string(const Shape& shape) {
  Names sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return fmt::format("[{}]", join(sizes, ","));
}

Shape compact_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

Shape unravel(int64_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis]) index[axis] = flat % shape[axis];
  return index;
}

int64_t checked_bytes(DType dtype, const Shape& shape) {
  if (std::ssize(shape) > limits::kRank)
    reject("{} axes are more than the limit of {}", shape.size(), limits::kRank);
  int64_t bytes = size_of(dtype);
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) reject("shape {} has a negative size", to_string(shape));
    if (size > limits::kTensorBytes / bytes) {
      reject("shape {} of {} is past the limit of {} GiB a tensor", to_string(shape), name_of(dtype),
             limits::kTensorBytes >> 30);
    }
    bytes *= std::max<int64_t>(size, 1);
    empty = empty || size == 0;
  }
  return empty ? 0 : bytes;
}

std::shared_ptr<std::byte> allocate_bytes(int64_t bytes) {
  static const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  void* block = bytes <= memory ? std::calloc(std::max<int64_t>(bytes, 1), 1) : nullptr;
  if (block == nullptr)
    reject("the case needs a buffer of {} MiB; this machine has {} MiB", bytes >> 20, memory >> 20);
  // A large tensor otherwise spends more on page faults than on being written. The advice may be declined.
  constexpr size_t kHugePage = size_t{2} << 20U;
  void* inside = block;
  if (size_t room = bytes; std::align(kHugePage, kHugePage, inside, room) != nullptr)
    madvise(inside, room / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(block), std::free};
}

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  const auto block = allocate_bytes(checked_bytes(dtype, shape));
  return {dtype, shape, compact_strides(shape), block.get(), block, {}};
}

Tensor Tensor::full(DType dtype, const Shape& shape, double value) {
  Tensor tensor = zeros(dtype, shape);
  tensor.fill(value);
  return tensor;
}

Tensor Tensor::of(DType dtype, const std::vector<int64_t>& values) {
  Tensor tensor = zeros(dtype, {std::ssize(values)});
  for (size_t i = 0; i < values.size(); ++i) tensor.write(tensor.at(i), static_cast<double>(values[i]));
  return tensor;
}

int64_t Tensor::numel() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

int64_t Tensor::span() const {
  if (numel() == 0) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

bool Tensor::is_compact() const { return strides == compact_strides(shape); }

double Tensor::read_real(const std::byte* element) const {
  double value = 0;
  read_run(*this, element, 0, 1, &value);
  return value;
}

int64_t Tensor::read_integer(const std::byte* element) const {
  if (dtype == DType::i32) return load<int32_t>(element);
  if (dtype == DType::i8) return load<int8_t>(element);
  return dtype == DType::i64 ? load<int64_t>(element) : load<uint8_t>(element);
}

void Tensor::write(std::byte* element, double value) const { write_run(dtype, element, 0, 1, &value); }

void Tensor::read_row(const std::byte* first, double* values) const {
  read_run(*this, first, strides.back() * size_of(dtype), shape.back(), values);
}

void Tensor::write_row(std::byte* first, const double* values) const {
  write_run(dtype, first, strides.back() * size_of(dtype), shape.back(), values);
}

int64_t Tensor::first_non_finite(const std::byte* first) const {
  const int64_t step = strides.back() * size_of(dtype);
  const auto search = [&](int64_t from, auto is_finite) {
    for (int64_t i = from; i < shape.back(); ++i) {
      if (!is_finite(first + i * step)) return i;
    }
    return int64_t{-1};
  };
  if (!is_real(dtype)) return -1;
  if (dtype == DType::f64)
    return search(0, [](const std::byte* element) { return std::isfinite(load<double>(element)); });
  return with_format(dtype, [&]<DType kType>() {
    return search(
        step == size_of(kType) ? finite_chunks<kType>(first, shape.back()) : 0,
        [](const std::byte* element) { return format_of(kType).is_finite(load<Code<kType>>(element)); });
  });
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor view = slice(axis, index, index + 1);
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  Tensor view = *this;
  view.shape[axis] = end - begin;
  if (view.numel() > 0) view.data += begin * strides[axis] * size_of(dtype);
  return view;
}

Tensor Tensor::transposed(int a, int b) const {
  Tensor view = *this;
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

Tensor Tensor::unsqueezed(int axis) const {
  Tensor view = *this;
  view.shape.insert(view.shape.begin() + axis, 1);
  view.strides.insert(view.strides.begin() + axis, 0);
  return view;
}

Tensor Tensor::reshaped(const Shape& new_shape) const {
  Tensor view = compact();
  view.shape = new_shape;
  view.strides = compact_strides(new_shape);
  return view;
}

Tensor Tensor::clone() const {
  Tensor copy = zeros(dtype, shape);
  copy.name = name;
  copy.copy_from(*this);
  return copy;
}

void Tensor::fill(double value) const {
  std::array<std::byte, 8> element{};
  write(element.data(), value);
  if (is_compact()) {
    fill_pattern(data, bytes(), element.data(), size_of(dtype));
  } else {
    copy_from({dtype, shape, Shape(shape.size(), 0), element.data(), {}, {}});
  }
}

void Tensor::copy_from(const Tensor& source) const {
  if (numel() == 0) return;
  if (is_compact() && source.is_compact()) {
    std::memcpy(data, source.data, bytes());
  } else {
    copy_axis(*this, source, 0, data, source.data);
  }
}

int64_t first_difference(const Tensor& a, const Tensor& b) {
  const Tensor left = a.compact();
  const Tensor right = b.compact();
  const int64_t same = std::mismatch(left.data, left.data + left.bytes(), right.data).first - left.data;
  return same == left.bytes() ? -1 : same / size_of(a.dtype);
}

void fill_pattern(std::byte* data, int64_t bytes, const void* pattern, int64_t size) {
  if (bytes == 0) return;
  std::memcpy(data, pattern, size);
  for (int64_t done = size; done < bytes; done *= 2)
    std::memcpy(data + done, data, std::min(done, bytes - done));
}

}  // namespace attncheck
