// One block a row. A radix select finds the k-th largest score; one more sweep then writes the scores above
// it and the first of those equal to it, already mapped. Block-wide scans give each its place, so the answer
// is in ascending order and the same on every run.
#include "optimized/indexer/topk.h"

#include "core/indexer/topk.h"
#include "optimized/call.h"
#include "optimized/gpu/launch.h"
#include "optimized/radix_select.h"

namespace attncheck::optimized {
namespace {

// A row's scores in groups of four that are aligned in memory, so the first may start before the window.
struct Window {
  gpu::Global<const float> scores;  // at the window's first
  int length;
  int skew;  // of that score from a multiple of 16 bytes, in scores

  GPU_DEVICE int groups() const { return gpu::ceil_div(length + skew, 4); }
  GPU_DEVICE int place(int group) const { return 4 * group - skew; }

  // The key is 0 outside the window.
  GPU_DEVICE gpu::Words<4> keys(int group) const {
    const int first = place(group);
    gpu::Words<4> found{};
    if (first >= 0 && first + 4 <= length) {
      const auto four = scores.load<gpu::Vector<float, 4>>(first);
      GPU_UNROLL
      for (int i = 0; i < 4; ++i) found.at[i] = ordered_key(four.at[i]);
    } else {
      GPU_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first + i >= 0 && first + i < length) found.at[i] = ordered_key(scores.load(first + i));
      }
    }
    return found;
  }
};

struct Topk {
  static constexpr const char* kName = "topk";
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = kRadixScratchBytes<kThreads>;
  static constexpr int kGroups = 4;  // neighbouring groups that a thread takes between two scans

  TokenList list;
  Table<const float> logits;
  Indices lengths;
  Indices starts;
  Indices offsets;
  Indices page_table;
  Indices cu_seqlens_q;
  Table<int32_t> indices;
  int requests;
  int k;
  int skew;  // of logits[0][0]

  GPU_DEVICE void operator()() const {
    const int token = list.token(gpu::block_x());
    if (token < 0) return;
    const int length = lengths(token);
    const int offset = offsets.present ? offsets(token) : 0;
    const int request = page_table.present ? find_request(cu_seqlens_q, requests, token) : 0;
    const auto write = [&](int column, int j) {
      const int mapped = j < 0 ? -1 : page_table.present ? page_table(request, j) : j + offset;
      indices.data.store(indices.offset(token, column), mapped);
    };
    if (length <= k) {
      for (int j = gpu::thread_id(); j < k; j += kThreads) write(j, j < length ? j : -1);
      return;
    }
    const int64_t first =
        logits.offset(list.logits_row(gpu::block_x(), token), starts.present ? starts(token) : 0);
    const Window window{logits.data + first, length, static_cast<int>((first + skew) % 4)};
    collect(window, find_cut(window), write);
  }

  GPU_DEVICE RadixCut find_cut(const Window& window) const {
    return radix_select<kThreads>(k, gpu::shared_memory<uint32_t>(), [&](auto count) {
      for (int group = gpu::thread_id(); group < window.groups(); group += kThreads) {
        const gpu::Words<4> keys = window.keys(group);
        GPU_UNROLL
        for (const uint32_t key : keys.at) {
          if (key != 0) count(key, 1U);
        }
      }
    });
  }

  template <class Write>
  GPU_DEVICE void collect(const Window& window, RadixCut cut, Write write) const {
    constexpr int kTie = 1 << 16;  // one scan counts both: winners in the low half, ties in the high
    const int ties_wanted = k - static_cast<int>(cut.above);
    int winners = 0;
    int ties = 0;
    for (int tile = 0; winners + gpu::min(ties, ties_wanted) < k && tile < window.groups();
         tile += kThreads * kGroups) {
      const int group = tile + gpu::thread_id() * kGroups;
      gpu::Words<4> keys[kGroups];
      int counts = 0;
      GPU_UNROLL
      for (int i = 0; i < 4 * kGroups; ++i) {
        if (i % 4 == 0) keys[i / 4] = window.keys(group + i / 4);
        const uint32_t key = keys[i / 4].at[i % 4];
        counts += key > cut.key ? 1 : key == cut.key ? kTie : 0;
      }
      const auto scan = gpu::scan_block<kThreads>(counts, 0, gpu::Sum{}, gpu::shared_memory<uint32_t>());
      int tie = ties + scan.exclusive / kTie;
      int column = winners + scan.exclusive % kTie + gpu::min(tie, ties_wanted);
      GPU_UNROLL
      for (int i = 0; i < 4 * kGroups; ++i) {
        const uint32_t key = keys[i / 4].at[i % 4];
        if (key > cut.key || (key == cut.key && tie++ < ties_wanted))
          write(column++, window.place(group) + i);
      }
      winners += scan.total % kTie;
      ties += scan.total / kTie;
    }
  }
};

void run(const Call& call) {
  const auto args = TopkArgs::read(call.inputs, call.params);
  launch_topk({.list = {.count = args.tokens()},
               .logits = args.logits,
               .lengths = Indices(args.lengths),
               .starts = Indices(args.starts),
               .offsets = Indices(args.offsets),
               .page_table = Indices(args.page_table),
               .cu_seqlens_q = Indices(args.cu_seqlens_q),
               .requests = args.page_table ? static_cast<int>(args.page_table->shape[0]) : 0,
               .indices = call.outputs.at("indices")},
              call.stream);
}

}  // namespace

void launch_topk(const TopkJob& job, void* stream) {
  if (job.logits.shape[1] > 1 && job.logits.strides[1] != 1)
    throw gpu::Unsupported("the rows of logits must be contiguous");
  const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(job.logits.data) / sizeof(float) % 4);
  gpu::launch(Topk{job.list, Table<const float>(job.logits), job.lengths, job.starts, job.offsets,
                   job.page_table, job.cu_seqlens_q, Table<int32_t>(job.indices), job.requests,
                   static_cast<int>(job.indices.shape[1]), skew},
              {job.list.count}, stream);
}

Launcher topk_launcher() { return {"topk", "{}", run}; }

}  // namespace attncheck::optimized
