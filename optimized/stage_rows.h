// Moves rows from global memory into a shared matrix of 16-bit numbers, widening FP8 on the way.
#pragma once

#include "optimized/gpu/tiles.h"
#include "optimized/tensors.h"

namespace attncheck::optimized {

inline constexpr int64_t kNoRow = -1;
inline constexpr int kThreadsPerRow = 8;  // so that 128 neighbouring bytes move at a time

// An FP8 code moved under an fp16 exponent is its value times a power of two, subnormals included.
class Fp8Decoder {
 public:
  GPU_DEVICE explicit Fp8Decoder(DType dtype)
      : shift_(dtype == DType::e5m2 ? 8 : 7),
        factor_(dtype == DType::e5m2     ? 1.0F
                : dtype == DType::e4m3fn ? 256.0F
                                         : 128.0F),
        nan_mask_(dtype == DType::e4m3fnuz ? 0xff : 0x7f),
        nan_code_(dtype == DType::e4m3fnuz ? 0x80 : 0x7f) {}

  GPU_DEVICE float operator()(uint32_t code) const {
    const uint32_t half =
        (code & nan_mask_) == nan_code_ ? 0x7fffU : (code & 0x80U) << 8U | (code & 0x7fU) << shift_;
    return gpu::to_float(gpu::F16{static_cast<uint16_t>(half)}) * factor_;
  }

  // Eight codes. Without a scale it is exact: fp16 and bf16 both hold every FP8 value.
  template <class T>
  GPU_DEVICE gpu::Words<4> widen(gpu::Words<2> codes, float scale = 1) const {
    gpu::Words<4> wide;
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = codes.at[i / 2] >> (i % 2 * 16);
      wide.at[i] = gpu::pack<T>((*this)(pair & 0xffU) * scale, (*this)(pair >> 8U & 0xffU) * scale);
    }
    return wide;
  }

 private:
  uint32_t shift_;
  float factor_;
  uint32_t nan_mask_;
  uint32_t nan_code_;
};

// Sixteen codes from `column` on, with zeros past the row's end.
GPU_DEVICE gpu::Vector<gpu::Words<2>, 2> load_codes(const Rows& source, int64_t row, int column) {
  using Codes = gpu::Vector<gpu::Words<2>, 2>;
  Codes codes{};
  if (row == kNoRow) return codes;
  if (source.whole_vectors) return source.data.load<Codes>(row + column);
  codes.at[0] = source.data.load<gpu::Words<2>>(row + column);
  if (column + kChunk < source.width) codes.at[1] = source.data.load<gpu::Words<2>>(row + column + kChunk);
  return codes;
}

// Fills whole tiles that cover the first `count` rows and source.width columns, with zeros wherever there is
// nothing to load. locate(r) gives row r's offset in `source`, or kNoRow. The copies are committed as one
// group. They start at `first_column` of the target, a multiple of 16.
template <int kThreads, class T, int kWidth, class Locate>
GPU_DEVICE void stage_rows(gpu::SharedMatrix<T, kWidth> target, const Rows& source, int count, Locate locate,
                           int first_column = 0) {
  const int rows = gpu::ceil_div(count, gpu::kTile) * gpu::kTile;
  const int columns = gpu::ceil_div(source.width, gpu::kTile) * gpu::kTile;
  const int part = gpu::thread_id() % kThreadsPerRow;
  for (int r = gpu::thread_id() / kThreadsPerRow; r < rows; r += kThreads / kThreadsPerRow) {
    const int64_t row = r < count ? locate(r) : kNoRow;
    if (source.dtype == DType::f16 || source.dtype == DType::bf16) {
      for (int column = part * kChunk; column < columns; column += kThreadsPerRow * kChunk) {
        const bool valid = row != kNoRow && column < source.width;
        gpu::copy_async(target.at(r, first_column + column), source.data + (valid ? row + column * 2 : 0),
                        valid);
      }
    } else {
      const Fp8Decoder decoder(source.dtype);
      for (int column = part * 2 * kChunk; column < columns; column += kThreadsPerRow * 2 * kChunk) {
        const auto codes = load_codes(source, row, column);
        target.at(r, first_column + column).store(0, decoder.widen<T>(codes.at[0]));
        target.at(r, first_column + column + kChunk).store(0, decoder.widen<T>(codes.at[1]));
      }
    }
  }
  gpu::commit_copies();
}

}  // namespace attncheck::optimized
