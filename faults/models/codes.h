// Rows of codes with a scale for each block. The models decode and quantize these without the reference.
#pragma once

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {

using Bytes = std::vector<std::byte>;

// A row as it is stored.
struct CodedRow {
  Bytes codes;
  Bytes scales;
};

// How a quantizer gets a block's scale from its largest magnitude.
enum class ScaleRule : uint8_t { v4, v41_fp4, index_fp8, mxfp4, token, q8_0, nvfp4 };

struct BlockFormat {
  ScaleRule rule;
  DType code;   // u8 stands for e2m1
  DType scale;  // u8 stands for e8m0
  int64_t block;

  static BlockFormat mxfp4() { return {ScaleRule::mxfp4, DType::u8, DType::u8, 32}; }

  int64_t code_bytes(int64_t numbers) const { return code == DType::u8 ? numbers / 2 : numbers; }
  int64_t scale_bytes(int64_t numbers) const { return numbers / block * size_of(scale); }

  void decode_codes(const CodedRow& row, std::span<float> numbers) const;
  float scale_of(const CodedRow& row, int64_t index) const;
  void decode(const CodedRow& row, std::span<float> numbers) const;  // each code times its scale

  // `tensor_scale` is NVFP4's second level.
  CodedRow quantize(const Call& call, std::span<const float> numbers, float tensor_scale = 1) const;
};

// `address(i)` is where byte i lies.
template <class Address>
Bytes gather_bytes(int64_t count, Address address) {
  Bytes bytes(count);
  for (int64_t i = 0; i < count; ++i) bytes[i] = *address(i);
  return bytes;
}

template <class Address>
void scatter_bytes(const Bytes& bytes, Address address) {
  for (int64_t i = 0; i < std::ssize(bytes); ++i) *address(i) = bytes[i];
}

}  // namespace attncheck::faults
