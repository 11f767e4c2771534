// One block a row. One sweep copies the row's highest scores to a shortlist in shared memory. A radix select
// finds the k-th largest there, or in the row if the list misses. The scores above it and the first of those
// equal to it are then ranked and written, already mapped, so the answer is in ascending order and the same
// on every run.
#include "optimized/indexer/topk.h"

#include "core/indexer/topk.h"
#include "optimized/common/call.h"
#include "optimized/common/shortlist.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// Stands for no score: a NaN, which compares false. Its key is 0, so it ranks last in a sample.
GPU_DEVICE float absent() { return gpu::bit_cast<float>(~0U); }

// Sweeps begin at a multiple of 16 bytes, which may be before the window.
struct ScoreWindow {
  FloatRow<const float> scores;

  GPU_DEVICE int begin() const { return -scores.skew(); }
  GPU_DEVICE int end() const { return scores.length; }
  GPU_DEVICE ThreadScores load(ScoreIndices columns, gpu::Site site = gpu::Site::current()) const {
    return scores.load(columns, absent(), site);
  }
};

struct Topk {
  static constexpr const char* kName = "topk";
  static constexpr int kThreads = 256;
  static constexpr int kTile = kSweepTile<kThreads>;
  using Top = Shortlist<kThreads>;
  static constexpr int kSharedBytes = Top::kSharedBytes;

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
    const ScoreWindow window{{logits.data + first, 1, length}};
    const Top top = shortlist(window);
    collect(window, top, find_cut(window, top), write);
  }

  GPU_DEVICE Top shortlist(const ScoreWindow& window) const {
    Top top;
    top.aim(window, k);
    if (!top.is_open()) return top;
    ThreadScores next = window.load(indices_in_tile<kThreads>(window.begin()));
    for (int tile = window.begin(); tile < window.end() && top.is_open(); tile += kTile) {
      const ThreadScores scores = next;
      next = window.load(indices_in_tile<kThreads>(tile + kTile));  // in flight while this tile is ranked
      top.add(indices_in_tile<kThreads>(tile), scores);
    }
    gpu::barrier();
    return top;
  }

  GPU_DEVICE RadixCut find_cut(const ScoreWindow& window, const Top& top) const {
    return radix_select<kThreads>(k, gpu::shared_memory<uint32_t>(), [&](auto count) {
      top.sweep(top.size() >= k, window, [&](float score) {
        if (score >= -gpu::kInf) count(ordered_key(score), 1U);
      });
    });
  }

  template <class Write>
  GPU_DEVICE void collect(const ScoreWindow& window, const Top& top, RadixCut cut, Write write) const {
    const bool listed = top.size() >= k;
    const float least = value_of_key(cut.key);
    const int ties_wanted = k - static_cast<int>(cut.above);
    const int end = listed ? top.size() : window.end();
    int ties = 0;
    int written = 0;
    for (int tile = listed ? 0 : window.begin(); written < k && tile < end; tile += kTile) {
      const ScoreIndices at = indices_in_tile<kThreads>(tile);
      ThreadScores scores = listed ? top.load(at, absent()) : window.load(at);
      if (static_cast<int>(cut.equal) > ties_wanted) {
        ties = rank_in_tile<kThreads>(
            ties, window.end(), [&](int i) { return scores.at[i] == least; },
            [&](int i, int tie) { scores.at[i] = tie < ties_wanted ? least : absent(); });
      }
      written = rank_in_tile<kThreads>(
          written, k, [&](int i) { return scores.at[i] >= least; },
          [&](int i, int column) { write(column, listed ? top.index_in_row(at[i]) : at[i]); });
    }
    // Only a window with NaN in it leaves any.
    for (int column = written + gpu::thread_id(); column < k; column += kThreads) write(column, -1);
  }
};

void run_topk(const Call& call) {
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
  gpu::launch(Topk{job.list, Table<const float>(job.logits), job.lengths, job.starts, job.offsets,
                   job.page_table, job.cu_seqlens_q, Table<int32_t>(job.indices), job.requests,
                   static_cast<int>(job.indices.shape[1])},
              {job.list.count}, stream);
}

Launcher topk_launcher() { return {"topk", "{}", run_topk}; }

}  // namespace attncheck::optimized
