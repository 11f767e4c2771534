// Attention states in global memory, and their merge.
#pragma once

#include "optimized/common/call.h"
#include "optimized/common/logarithms.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

struct States {
  Rows out;          // [T,H,Dv], or [T,H,S,Dv] where there are several
  Table<float> lse;  // [T,H] or [T,H,S]; a caller may leave it out
};

inline Table<float> output_lse(const Call& call) {
  const auto lse = call.outputs.find("lse");
  return lse == call.outputs.end() ? Table<float>() : Table<float>(lse->second);
}

inline States output_states(const Call& call) { return {Rows(call.outputs.at("out")), output_lse(call)}; }

// Of a row's first `count` states. An LSE of +inf marks an empty one.
GPU_DEVICE float largest_lse(const Table<float>& lses, int64_t token, int head, int count) {
  float top = -gpu::kInf;
  for (int s = 0; s < count; ++s) {
    const float lse = lses(token, head, s);
    if (lse != gpu::kInf) top = gpu::max(top, lse);
  }
  return top;
}

// One thread merges eight channels of the first `count` states of a row; or four of fp32 states, so that a
// warp reads whole sectors. A state with an infinite LSE is empty, and its values are never read.
template <int kCount = kChunk>
GPU_DEVICE void merge_chunk(const States& from, int64_t from_token, int count, const States& to,
                            int64_t to_token, int head, int column) {
  const float top = largest_lse(from.lse, from_token, head, count);
  float total = 0;
  float sum[kCount] = {};
  for (int s = 0; s < count; ++s) {
    const float lse = from.lse(from_token, head, s);
    if (lse == gpu::kInf || lse == -gpu::kInf) continue;
    const float weight = gpu::exp2((lse - top) * kLog2E);
    const int64_t row = from.out.offset(from_token, head, s);
    gpu::Vector<float, kCount> values;
    if constexpr (kCount == kChunk) {
      from.out.load_chunk(row, column, values.at);
    } else {
      values = from.out.data.load<gpu::Vector<float, kCount>>(row + column * 4);
    }
    total += weight;
    GPU_UNROLL
    for (int i = 0; i < kCount; ++i) sum[i] += weight * values.at[i];
  }
  GPU_UNROLL
  for (float& value : sum) value = total == 0 ? 0 : value / total;
  to.out.store<kCount>(to.out.offset(to_token, head), column, sum);
  if (column == 0 && to.lse.present)
    to.lse.data.store(to.lse.offset(to_token, head), top + gpu::log2(total) * kLn2);
}

}  // namespace attncheck::optimized
