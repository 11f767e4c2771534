// An FP8 output is encoded from an fp32 one by a kernel of its own, so that no other kernel pays for it.
#pragma once

#include "optimized/attention/batch.h"
#include "optimized/common/store_codes.h"

namespace attncheck::optimized {

// Grid: (token).
struct EncodeOutput {
  static constexpr const char* kContract = R"({"supports": {"fp8_out": "any"}})";  // its part of attention's
  static constexpr const char* kName = "encode_output";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Rows numbers;  // [T,H,Dv]
  ByteRows codes;
  Indices cu_seqlens_q;
  Reals out_scale;
  Fp8Encoder encode;
  int requests;
  int heads;

  GPU_DEVICE void operator()() const {
    const int token = gpu::block_x();
    if (token >= cu_seqlens_q(requests)) return;
    const float scale = out_scale.value_or(1, 0);
    const int chunks = numbers.width / kChunk;
    for (int i = gpu::thread_id(); i < heads * chunks; i += kThreads) {
      float values[kChunk];
      numbers.load_chunk(numbers.offset(token, i / chunks), i % chunks * kChunk, values);
      codes.store(codes.table.offset(token, i / chunks), i % chunks * kChunk, encode(values, scale));
    }
  }
};

}  // namespace attncheck::optimized
