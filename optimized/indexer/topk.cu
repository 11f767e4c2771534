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

// A row of f32 or bf16 scores. Sweeps begin at a whole quad in memory, which may be before the window.
struct ScoreWindow {
  FloatRow<const float> floats;
  gpu::Global<const uint16_t> halves;
  bool narrow;

  GPU_DEVICE int begin() const { return narrow ? -skew_of_halves() : -floats.skew(); }
  GPU_DEVICE int end() const { return floats.length; }
  GPU_DEVICE ThreadScores load(ScoreIndices columns, gpu::Site site = gpu::Site::current()) const {
    return narrow ? load_halves(columns, site) : floats.load(columns, absent(), site);
  }

 private:
  GPU_DEVICE int skew_of_halves() const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(halves.address()) / sizeof(uint16_t) % kQuad);
  }

  // Every quad of a sweep or a sample is aligned.
  GPU_DEVICE ThreadScores load_halves(ScoreIndices columns, gpu::Site site) const {
    if (!columns.splits_no_quad(end())) {
      return one_by_one<kQuad>(columns, [&](int column) {
        return column >= 0 && column < end() ? widen(halves.load(column, site), DType::bf16) : absent();
      });
    }
    gpu::Words<2> quads[kQuads];
    GPU_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      quads[i] = {{~0U, ~0U}};  // NaN
      if (columns[i * kQuad] < end()) quads[i] = halves.load<gpu::Words<2>>(columns[i * kQuad], site);
    }
    ThreadScores scores;
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; ++i) {
      const uint32_t pair = quads[i / kQuad].at[i / 2 % 2];
      scores.at[i] = gpu::bit_cast<float>(i % 2 == 0 ? pair << 16U : pair & 0xffff0000U);
    }
    return scores;
  }
};

struct Topk {
  static constexpr const char* kName = "topk";
  static constexpr int kThreads = 256;
  static constexpr int kTile = kSweepTile<kThreads>;
  using Top = Shortlist<kThreads>;
  static constexpr int kSharedBytes = Top::kSharedBytes;

  TokenList list;
  gpu::Global<const float> floats;  // the logits, as either type
  gpu::Global<const uint16_t> halves;
  int64_t row_stride;
  bool narrow;
  Indices lengths;
  Indices starts;
  Indices offsets;
  Indices page_table;
  Indices cu_seqlens_q;
  Indices positions;
  Table<int32_t> indices;
  int requests;
  int k;
  int expand;

  GPU_DEVICE void operator()() const {
    const int token = list.token(gpu::block_x());
    if (token < 0) return;
    const int length = lengths(token);
    const int offset = offsets.present ? offsets(token) : 0;
    const int request = page_table.present ? find_request(cu_seqlens_q, requests, token) : 0;
    const auto store = [&](int column, int j) {
      const int mapped = j < 0 ? -1 : page_table.present ? page_table(request, j) : j + offset;
      indices.data.store(indices.offset(token, column), mapped);
    };
    const auto write = [&](int rank, int place) {
      GPU_NO_UNROLL
      for (int i = 0; i < expand; ++i) store(rank * expand + i, place < 0 ? -1 : place * expand + i);
    };
    end_row(token, gpu::min(length, k) * expand, store);
    if (length <= k) {
      for (int j = gpu::thread_id(); j < length * expand; j += kThreads) store(j, j);
      return;
    }
    const int64_t first =
        list.logits_row(gpu::block_x(), token) * row_stride + (starts.present ? starts(token) : 0);
    const ScoreWindow window{{floats + first, 1, length}, halves + first, narrow};
    const Top top = shortlist(window);
    collect(window, top, find_cut(window, top), write);
  }

  // After the chosen tokens come those of the open group, and then the padding.
  template <class Store>
  GPU_DEVICE void end_row(int token, int chosen, Store store) const {
    const int end = expand > 1 ? positions(token) + 1 : 0;
    const int open = end % expand;
    for (int i = gpu::thread_id(); chosen + i < (k + 1) * expand - 1; i += kThreads)
      store(chosen + i, i < open ? end - open + i : -1);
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
               .indices = call.outputs.at("indices"),
               .positions = Indices(args.positions),
               .expand = static_cast<int>(args.expand)},
              call.stream);
}

}  // namespace

void launch_topk(const TopkJob& job, void* stream) {
  if (job.logits.shape[1] > 1 && job.logits.strides[1] != 1)
    throw gpu::Unsupported("the rows of logits must be contiguous");
  const auto k = static_cast<int>(job.indices.shape[1] / job.expand);
  gpu::launch(Topk{job.list, global_view<const float>(job.logits), global_view<const uint16_t>(job.logits),
                   job.logits.strides[0], job.logits.dtype == DType::bf16, job.lengths, job.starts,
                   job.offsets, job.page_table, job.cu_seqlens_q, job.positions, Table<int32_t>(job.indices),
                   job.requests, k, job.expand},
              {job.list.count}, stream);
}

Launcher topk_launcher() {
  return {"topk", R"({"supports": {"dtype": "any", "expand": "any", "short_windows": "any"}})", run_topk};
}

}  // namespace attncheck::optimized
