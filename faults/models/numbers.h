// The models' fp32 arithmetic.
#pragma once

#include <bit>
#include <numbers>
#include <span>
#include <vector>

#include "core/tensor.h"
#include "faults/model.h"

namespace attncheck::faults {

using Floats = std::vector<float>;

inline constexpr float kNothing = -INFINITY;
inline constexpr float kLog2e = std::numbers::log2e_v<float>;

// Rounds to a format's precision and underflows as it does, but keeps fp32's range.
class Rounder {
 public:
  Rounder() = default;
  Rounder(const Format& format, bool truncates, bool flushes = false)
      : dropped_(23 - format.mantissa_bits),
        least_normal_(std::ldexp(1.0F, 1 - format.bias)),
        step_(std::ldexp(1.0, 1 - format.bias - format.mantissa_bits)),
        truncates_(truncates),
        flushes_(flushes && format.bits() == 16) {}

  // To the format that the style gives `what`, in a kernel whose q has type `input`. "auto" widens FP8 to
  // bf16.
  static Rounder of(const ModelOptions& options, const char* what, const std::string& format, DType input,
                    bool is_operand = false) {
    if (format == "none") return {};
    const Format named = format == "tf32"    ? Format{8, 10, 127, Specials::ieee}
                         : format == "input" ? format_of(input)
                         : format == "auto"  ? format_of(is_fp8(input) ? DType::bf16 : input)
                                             : format_of(dtype_named(format));
    return {named, contains(options.truncated, what), is_operand && options.flushes_subnormals};
  }

  bool rounds() const { return dropped_ > 0; }

  float operator()(float x) const {
    if (!rounds() || !std::isfinite(x)) return x;
    if (std::abs(x) < least_normal_) {
      if (flushes_) return 0;
      return static_cast<float>((truncates_ ? std::trunc(x / step_) : std::nearbyint(x / step_)) * step_);
    }
    const auto bits = std::bit_cast<uint32_t>(x);
    const uint32_t carry = truncates_ ? 0 : (1U << (dropped_ - 1)) - 1 + (bits >> dropped_ & 1U);
    return std::bit_cast<float>((bits + carry) >> dropped_ << dropped_);
  }

  void apply(std::span<float> values) const {
    if (!rounds()) return;
    for (float& value : values) value = (*this)(value);
  }

 private:
  int dropped_ = 0;
  float least_normal_ = 0;
  double step_ = 0;
  bool truncates_ = false;
  bool flushes_ = false;
};

// e^(x - top), in the style's way.
inline float exp_below(const ModelOptions& options, float x, float top) {
  if (options.exponential == Exponential::natural) return std::exp(x - top);
  const float power = std::fma(x, kLog2e, -(top * kLog2e));
  if (options.exponential == Exponential::base_2 || !(power > -126)) return std::exp2(power);
  const float whole = std::floor(power);
  const float f = power - whole;  // the fit below is within 2^-13 of 2^f
  return std::ldexp(1 + f * (0.695146F + f * (0.227564F + f * 0.077119F)), static_cast<int>(whole));
}

// Rows of numbers, each padded with zeros to whole vectors.
class Matrix {
 public:
  static constexpr int64_t kLanes = 8;

  Matrix(int64_t rows, int64_t width) : stride_(round_up(width, kLanes)), values_(rows * stride_) {}

  int64_t stride() const { return stride_; }
  std::span<float> operator[](int64_t row) { return {values_.data() + row * stride_, size_t(stride_)}; }
  std::span<const float> operator[](int64_t row) const {
    return {values_.data() + row * stride_, size_t(stride_)};
  }
  std::span<float> all() { return values_; }

 private:
  int64_t stride_;
  Floats values_;
};

// The row of `tensor` that begins at `first`.
inline void load_row(const Tensor& tensor, const std::byte* first, std::span<float> row) {
  thread_local std::vector<double> wide;
  wide.resize(tensor.shape.back());
  tensor.read_row(first, wide.data());
  std::copy(wide.begin(), wide.end(), row.begin());
}

// The row at these leading indices.
template <class... Index>
Floats row_at(const Tensor& tensor, Index... index) {
  Floats row(tensor.shape.back());
  load_row(tensor, tensor.at(index...), row);
  return row;
}

inline void store_row(const Tensor& tensor, std::byte* first, std::span<const float> row) {
  const std::vector<double> wide(row.begin(), row.end());
  tensor.write_row(first, wide.data());
}

using Lanes = float __attribute__((vector_size(4 * Matrix::kLanes), aligned(4), may_alias));
using LaneBits = uint32_t __attribute__((vector_size(4 * Matrix::kLanes)));

// These two take rows of a Matrix.
inline float dot(std::span<const float> a, std::span<const float> b) {
  const auto* x = reinterpret_cast<const Lanes*>(a.data());
  const auto* y = reinterpret_cast<const Lanes*>(b.data());
  Lanes sums{};
  for (size_t i = 0; i < a.size() / Matrix::kLanes; ++i) sums += x[i] * y[i];
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

// Each sum is truncated to `bits` significant bits.
inline void add_times(std::span<float> sums, float weight, std::span<const float> row, int bits = 24) {
  auto* to = reinterpret_cast<Lanes*>(sums.data());
  const auto* from = reinterpret_cast<const Lanes*>(row.data());
  const uint32_t kept = ~0U << (24 - bits);
  for (size_t i = 0; i < sums.size() / Matrix::kLanes; ++i)
    to[i] = __builtin_bit_cast(Lanes, __builtin_bit_cast(LaneBits, to[i] + weight * from[i]) & kept);
}

inline void multiply(std::span<float> values, float factor) {
  if (factor == 1) return;
  for (float& value : values) value *= factor;
}

}  // namespace attncheck::faults
