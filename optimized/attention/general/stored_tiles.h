// The tiles of keys and values in shared memory, with their scales and the offsets that they are loaded from.
#pragma once

#include "optimized/attention/general/code_stager.h"
#include "optimized/attention/general/general_call.h"
#include "optimized/attention/general/products.h"

namespace attncheck::optimized {

// A tile has kEntries keys. Asynchronous copies fill one tile while another is in use; otherwise the next
// tile waits in registers. Each of `publish`, `start`, `finish` and `step` may need a barrier after the one
// before.
template <class T, int kWidth, int kEntries, int kThreads>
class StoredTiles {
  static constexpr int kStages = gpu::kAsyncCopies ? 2 : 1;
  static constexpr int kMostScales = kEntries * kWidth / gpu::kTile;
  static constexpr int kScaleFloats = SharedScales::floats_for(kMostScales);
  static constexpr int kScalesAt = 2 * kStages * kEntries * kWidth * 2;
  static constexpr int kOffsetsAt = kScalesAt + 2 * kStages * kScaleFloats * 4;

 public:
  static constexpr int kSharedBytes = kOffsetsAt + 8 * kEntries * 8;

  // The loads of one tile, from `start` to `finish`.
  struct Loads {
    CodeStager<kWidth, kEntries, kThreads> codes[2];
    ScaleStager<kMostScales, kThreads> scales[2];
  };

  GPU_DEVICE explicit StoredTiles(const GeneralCall& call) : call_(call) {}

  GPU_DEVICE void publish(int tile, int entry, KeyPlace place, int kv_head) const {
    GPU_UNROLL
    for (int part = kKeyPart; part <= kValuePart; ++part) {
      code_offsets(part, tile).store(entry, cache(part).codes.rows.offset(place, kv_head));
      if (cache(part).scales.present())
        scale_offsets(part, tile).store(entry, cache(part).scales.rows.offset(place, kv_head));
    }
  }

  GPU_DEVICE void start(int tile, Loads& loads) const {
    GPU_UNROLL
    for (int part = kKeyPart; part <= kValuePart; ++part) {
      loads.codes[part].start(step(part, tile, 0).template matrix<T>(), cache(part).codes, rows(part, tile));
      loads.scales[part].start(cache(part).scales, kEntries,
                               [&](int entry) { return scale_offsets(part, tile).load(entry); });
    }
    gpu::commit_copies();
  }

  GPU_DEVICE void finish(int tile, const Loads& loads) const {
    gpu::wait_copies<0>();
    finish_part<T>(kKeyPart, tile, loads);
    if (std::is_same_v<T, gpu::BF16> || cache(kValuePart).scales.present()) {
      finish_part<gpu::BF16>(kValuePart, tile, loads);
    } else {
      finish_part<T>(kValuePart, tile, loads);
    }
  }

  // The 16 rows of a tile from `first` on.
  GPU_DEVICE KeyStep<kWidth> step(int part, int tile, int first) const {
    const int buffer = part * kStages + (tile & (kStages - 1));
    const WarpRoles roles = gpu::reload_args(call_).schedule.roles;
    return {gpu::shared_memory<uint16_t>() + (buffer * kEntries + first) * kWidth,
            {gpu::shared_memory<float>() + (kScalesAt / 4 + buffer * kScaleFloats)},
            roles.entry_of(first),
            roles.head_bits};
  }

  GPU_DEVICE const StoredCache& cache(int part) const { return gpu::reload_args(call_).caches[part]; }

 private:
  static GPU_DEVICE gpu::Shared<int64_t> code_offsets(int part, int tile) {
    return gpu::shared_memory<int64_t>() + (kOffsetsAt / 8 + (part * 2 + (tile & 1)) * kEntries);
  }
  static GPU_DEVICE gpu::Shared<int64_t> scale_offsets(int part, int tile) {
    return code_offsets(part, tile) + 4 * kEntries;
  }

  struct RowOffsets {
    gpu::Shared<int64_t> by_entry;
    WarpRoles roles;

    GPU_DEVICE int64_t operator()(int row) const { return by_entry.load(roles.entry_of(row)); }
  };

  GPU_DEVICE RowOffsets rows(int part, int tile) const {
    return {code_offsets(part, tile), gpu::reload_args(call_).schedule.roles};
  }

  template <class Number>
  GPU_DEVICE void finish_part(int part, int tile, const Loads& loads) const {
    const KeyStep<kWidth> whole = step(part, tile, 0);
    loads.codes[part].finish(whole.template matrix<Number>(), cache(part).codes, rows(part, tile));
    loads.scales[part].finish(whole.scales, cache(part).scales, kEntries);
  }

  const GeneralCall& call_;
};

}  // namespace attncheck::optimized
