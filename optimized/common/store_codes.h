// The way into codes: the scale of a block, the codes, and the slots and bytes that they go to.
#pragma once

#include "core/block_scaling.h"
#include "core/cache/slots.h"
#include "optimized/common/lane_group.h"
#include "optimized/gpu/rounded_math.h"

namespace attncheck::optimized {

// Rounds to nearest even and saturates, in integer arithmetic: sm_80 and gfx90a have no FP8 conversion, and
// each vendor's later one lacks the other's e4m3. The type u8 stands for e2m1, which is such a format too.
class Fp8Encoder {
 public:
  explicit Fp8Encoder(DType dtype) {
    constexpr Format kE2M1{2, 1, 1, Specials::finite};
    const Format format = dtype == DType::u8 ? kE2M1 : format_of(is_fp8(dtype) ? dtype : DType::e4m3fn);
    dropped_ = kF32.mantissa_bits - format.mantissa_bits;
    rebias_ = static_cast<uint32_t>(kF32.bias - format.bias) << kF32.mantissa_bits;
    largest_ = ((dtype == DType::u8 ? 7 : format.largest_code()) << dropped_) + rebias_;  // e2m1 has no NaN
    signed_zero_ = format.specials != Specials::unsigned_zero;
  }

  // The codes of values[i] / scale.
  GPU_DEVICE gpu::Words<2> operator()(const float* values, float scale) const {
    gpu::Words<2> codes{};
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) codes.at[i / 4] |= code(gpu::divide(values[i], scale)) << (i % 4 * 8);
    return codes;
  }

  // The sign is in bit 7, whatever the format.
  GPU_DEVICE uint32_t code(float value) const {
    constexpr uint32_t kBinade = 1U << 23U;
    const auto bits = gpu::bit_cast<uint32_t>(value);
    const uint32_t magnitude = gpu::min(bits & 0x7fffffffU, largest_);
    uint32_t rounded = 0;
    if (magnitude >= rebias_ + kBinade) {
      rounded = (magnitude - rebias_ + (1U << (dropped_ - 1)) - 1 + (magnitude >> dropped_ & 1U)) >> dropped_;
    } else {  // subnormal: adding a number whose last place is FP8's least step does the rounding
      const uint32_t anchor = rebias_ + (dropped_ + 1) * kBinade;
      rounded =
          gpu::bit_cast<uint32_t>(gpu::bit_cast<float>(magnitude) + gpu::bit_cast<float>(anchor)) - anchor;
    }
    return rounded != 0 || signed_zero_ ? rounded | (bits >> 24U & 0x80U) : 0;
  }

 private:
  uint32_t dropped_;  // bits of an fp32 significand
  uint32_t rebias_;   // the difference of the exponents' biases, in fp32's exponent field
  uint32_t largest_;  // as fp32 bits
  bool signed_zero_;
};

// Bytes under up to three leading axes, where codes and scales go. An index cache with pages of one token has
// rows of 132 bytes, so they need only start at multiples of four.
struct ByteRows {
  Table<std::byte> table;
  bool wide = false;  // rows start at multiples of eight

  ByteRows() = default;
  explicit ByteRows(const Tensor& tensor) : table(tensor.select(tensor.rank() - 1, 0)) {
    table.data = global_view<std::byte>(tensor);
    auto address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data));
    for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
      address_bits |= tensor.shape[axis] > 1 ? table.strides[axis] : 0;
    if (tensor.numel() > 0 && (tensor.strides.back() != 1 || address_bits % 4 != 0))
      throw gpu::Unsupported("the rows of " + tensor.name + " must be contiguous, and aligned to 4 bytes");
    wide = address_bits % 8 == 0;
  }

  GPU_DEVICE void store(int64_t row, int64_t column, gpu::Words<2> words) const {
    if (wide && column % 8 == 0) {
      table.data.store(row + column, words);
    } else {
      table.data.store(row + column, words.at[0]);
      table.data.store(row + column + 4, words.at[1]);
    }
  }
};

// A slot is read whole: the low half of a negative int64 need not be negative.
struct Slots {
  Table<const std::byte> table;
  bool wide = false;
  int64_t count = 0;
  int64_t page_size = 1;
  int64_t reserved = -1;

  struct Place {
    int64_t page;  // negative if the token is not stored
    int64_t offset;
  };

  Slots() = default;
  Slots(const SlotMapping& mapping, int64_t slots_per_page)
      : table(mapping.slots),
        wide(mapping.slots.dtype == DType::i64),
        count(mapping.slots.shape[0]),
        page_size(slots_per_page),
        reserved(mapping.reserved) {}

  GPU_DEVICE Place operator()(int64_t token) const {
    if (token >= count) return {-1, 0};
    const int64_t at = table.offset(token);
    const int64_t slot = wide ? table.data.load<int64_t>(at) : table.data.load<int32_t>(at);
    return slot < 0 || slot == reserved ? Place{-1, 0} : Place{slot / page_size, slot % page_size};
  }
};

GPU_DEVICE float chunk_amax(const float* values) {
  float amax = 0;
  GPU_UNROLL
  for (int i = 0; i < kChunk; ++i) amax = gpu::max(amax, ::fabsf(values[i]));
  return amax;
}

// Follows any rule. A kernel that has only FP8 codes with fp32 scales needs no more than `scale` and
// `encode`.
struct Quantizer {
  BlockScaling rule;
  Fp8Encoder encode;
  Fp8Encoder encode_scale{DType::e4m3fn};

  struct Scale {
    float stored;
    float divisor;  // of the block's numbers
  };

  explicit Quantizer(const BlockScaling& scaling) : rule(scaling), encode(scaling.format) {}

  // Before it is rounded to the type of the scales.
  GPU_DEVICE float scale(float amax, float tensor_scale = 1) const {
    const float top = rule.top * tensor_scale;
    const float held = gpu::max(amax, rule.least_amax);
    const float plain =
        gpu::max(rule.divides ? gpu::divide(held, top) : held * gpu::divide(1, top), rule.least_scale);
    constexpr uint32_t kFraction = 0x7fffff;
    return rule.pow2 ? gpu::bit_cast<float>((gpu::bit_cast<uint32_t>(plain) + kFraction) & ~kFraction)
                     : plain;
  }

  GPU_DEVICE Scale stored_scale(float amax, float tensor_scale = 1) const {
    float found = scale(amax, tensor_scale);
    if (rule.inverts && found < FLT_MIN) found = 0;
    float stored = found;
    if (rule.scale_type == DType::f16) {
      stored = widen(static_cast<uint16_t>(gpu::pack<gpu::F16>(found, 0)), DType::f16);
    } else if (rule.scale_type == DType::e4m3fn) {
      const uint32_t code = encode_scale.code(found);
      stored =
          code < 8 ? static_cast<float>(code) * 0x1p-9F : gpu::bit_cast<float>((code + (120U << 3U)) << 20U);
    }
    return {stored, rule.inverts ? found : stored * tensor_scale};
  }

  // Of a lane's eight numbers. Those of e2m1 fill only the first word.
  GPU_DEVICE gpu::Words<2> codes(const float* values, float divisor) const {
    float quotients[kChunk];
    if (rule.inverts || divisor == 0) {
      const float factor = divisor == 0 ? 0 : gpu::divide(1, divisor);
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) quotients[i] = values[i] * factor;
    } else {
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) quotients[i] = gpu::divide(values[i], divisor);
    }
    gpu::Words<2> words{};
    if (rule.format == DType::i8) {
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) words.at[i / 4] |= i8_code(quotients[i]) << (i % 4 * 8);
      return words;
    }
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) words.at[i / 4] |= encode.code(quotients[i]) << (i % 4 * 8);
    return rule.format == DType::u8 ? gpu::Words<2>{{nibbles(words.at[0]) | nibbles(words.at[1]) << 16U, 0}}
                                    : words;
  }

  // Stores the codes of the eight numbers from `index` on. Number 0 is at byte `column` of the row at `to`.
  GPU_DEVICE void store_codes(const ByteRows& target, int64_t to, int64_t column, int index,
                              const float* values, float divisor) const {
    const gpu::Words<2> words = codes(values, divisor);
    if (rule.format == DType::u8) {
      target.table.data.store(to + column + index / 2, words.at[0]);
    } else {
      target.store(to, column + index, words);
    }
  }

  GPU_DEVICE void store_scale(const gpu::Global<std::byte>& target, int64_t at, float stored) const {
    if (rule.scale_type == DType::f32) {
      target.store(at, stored);
    } else if (rule.scale_type == DType::f16) {
      target.store(at, static_cast<uint16_t>(gpu::pack<gpu::F16>(stored, 0)));
    } else {
      target.store(at,
                   static_cast<uint8_t>(rule.scale_type == DType::u8 ? gpu::bit_cast<uint32_t>(stored) >> 23U
                                                                     : encode_scale.code(stored)));
    }
  }

  // Of a block that is in registers, eight numbers to each lane of `group`. The whole warp must call it.
  GPU_DEVICE Scale group_scale(LaneGroup group, const float* values) const {
    return stored_scale(group.reduce(chunk_amax(values), gpu::Max{}));
  }

  // A group of lanes quantizes the `width` numbers at offset `from`, and returns the scale to be stored.
  // The codes go to byte `column` of the row at `to`. A group with nothing to do passes a width of 0.
  GPU_DEVICE float block(LaneGroup group, const Rows& source, int64_t from, int width, const ByteRows& target,
                         int64_t to, int64_t column, float tensor_scale = 1) const {
    float values[kChunk] = {};
    float amax = 0;
    for (int c = group.column(); c < width; c += group.width()) {
      source.load_chunk(from, c, values);
      amax = gpu::max(amax, chunk_amax(values));
    }
    const Scale found = stored_scale(group.reduce(amax, gpu::Max{}), tensor_scale);
    for (int c = group.column(); c < width; c += group.width()) {
      if (width > group.width()) source.load_chunk(from, c, values);
      store_codes(target, to, column, c, values, found.divisor);
    }
    return found.stored;
  }

 private:
  // Halves go away from 0. Twice the magnitude is exact, where its sum with 0.5 is not.
  GPU_DEVICE static uint32_t i8_code(float value) {
    const uint32_t magnitude = (static_cast<uint32_t>(2 * gpu::min(::fabsf(value), 127.0F)) + 1) / 2;
    return (value < 0 ? 0 - magnitude : magnitude) & 0xffU;
  }

  // Four e2m1 codes, from one in each byte with its sign in bit 7.
  GPU_DEVICE static uint32_t nibbles(uint32_t bytes) {
    const uint32_t signed_codes = (bytes | bytes >> 4U) & 0x0f0f0f0fU;
    const uint32_t pairs = (signed_codes | signed_codes >> 4U) & 0x00ff00ffU;
    return (pairs | pairs >> 8U) & 0xffffU;
  }
};

}  // namespace attncheck::optimized
