#include "harness/baseline/filler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/parallel.h"

namespace attncheck::baseline {
namespace {

// The sum of four 16-bit numbers, with 16 more bits below them so that fp32's last bits vary too. Its
// standard deviation is 1.15. Every step is exact, so no compiler or processor can change it.
double nearly_normal(uint64_t bits) {
  const uint64_t sum = (bits & 0xffffU) + (bits >> 16U & 0xffffU) + (bits >> 32U & 0xffffU) + (bits >> 48U);
  const uint64_t low = bits * 0x9e3779b97f4a7c15 >> 48U;
  return (static_cast<double>(sum << 16U | low) - 0x1p33) * 0x1p-31;
}

// Most are small and a few are large, as probabilities are. They are whole numbers, so their sum is exact.
double weight(uint64_t bits) {
  return std::ldexp(static_cast<double>(256 + (bits & 0xffU)), std::countr_zero(bits >> 8U | 0x4000U));
}

void fill_real(std::byte* first, const Filling& filling, uint64_t key) {
  std::vector<double> values(filling.count);
  if (filling.kind == Filling::Kind::distribution) {
    for (int64_t i = 0; i < filling.count; ++i) values[i] = weight(mix(key, i));
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    for (double& value : values) value /= sum;
  } else {
    const double scale = std::ldexp(1, static_cast<int>(filling.exponent));
    const double most = largest(format_of(filling.dtype));
    for (int64_t i = 0; i < filling.count; ++i) {
      const bool is_hidden = filling.hidden > 0 && static_cast<int64_t>(mix(~key, i) >> 56U) < filling.hidden;
      values[i] = is_hidden ? -kInfinity : std::clamp(scale * nearly_normal(mix(key, i)), -most, most);
    }
  }
  Tensor{filling.dtype, {filling.count}, {1}, first, {}, {}}.write_row(first, values.data());
}

void fill_bits(std::byte* first, const Filling& filling, uint64_t key) {
  const int64_t size = size_of(filling.dtype);
  for (int64_t i = 0; i < filling.count; ++i) {
    uint64_t bits = mix(key, i);
    if (filling.kind == Filling::Kind::choice) bits = filling.choices[bits % filling.choices.size()];
    std::memcpy(first + i * size, &bits, size);
  }
}

}  // namespace

uint64_t mix(uint64_t key, uint64_t position) {  // SplitMix64
  uint64_t x = key + (position + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30U) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27U) * 0x94d049bb133111eb;
  return x ^ x >> 31U;
}

uint64_t hash_of(std::string_view bytes, uint64_t key) {
  uint64_t hash = mix(key, bytes.size());
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    hash = mix(hash, word);
  }
  return hash;
}

void fill(const Tensor& tensor, const std::vector<Filling>& fillings, uint64_t key) {
  if (tensor.numel() == 0) return;
  constexpr int64_t kBytesOfATask = 1 << 20;
  const int64_t row_bytes = tensor.shape.back() * size_of(tensor.dtype);
  const int64_t rows = tensor.bytes() / row_bytes;
  const int64_t rows_of_a_task = ceil_div(kBytesOfATask, row_bytes);
  parallel_for(ceil_div(rows, rows_of_a_task), [&](int64_t task) {
    for (int64_t row = task * rows_of_a_task; row < std::min(rows, (task + 1) * rows_of_a_task); ++row) {
      std::byte* first = tensor.data + row * row_bytes;
      for (size_t i = 0; i < fillings.size(); ++i) {
        const Filling& filling = fillings[i];
        const bool is_bits = filling.kind == Filling::Kind::choice || filling.kind == Filling::Kind::bytes;
        (is_bits ? fill_bits : fill_real)(first, filling, mix(mix(key, row), i));
        first += filling.count * size_of(filling.dtype);
      }
    }
  });
}

std::vector<int64_t> shuffled(int64_t count, uint64_t key) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[mix(key, i) % (i + 1)]);
  return order;
}

}  // namespace attncheck::baseline
