// A block holds all heads of a few tokens in shared memory, and its warps stream one split of their keys past
// them, each on its own and with no barrier. A warp takes a key for each lane, from global memory straight
// into operands, and the next keys load during the products. Keys are the rows of a product and heads its
// columns: the weighted sum over heads stays within a row, and NaN in a key that is not wanted reaches no
// other key's logit.
#include "optimized/indexer/index_logits.h"

#include <algorithm>

#include "optimized/gpu/launch.h"
#include "optimized/indexer/row_quarters.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostHeads = 128;
constexpr int kWarps = 4;
constexpr int kStep = kWarps * gpu::kLanes;  // keys that a block takes at a time
constexpr int kKeyTiles = gpu::kLanes / gpu::kTile;
constexpr int kLeastSplit = 1280;  // keys; at real sizes, a token's queries are then 1/20 of the bytes read
constexpr int kFp8Blocks = gpu::kLanes == 32 ? 3 : 2;        // on a multiprocessor, by their registers
constexpr int kMostHeadTiles = gpu::kLanes == 32 ? 16 : 12;  // of a block, by its shared memory

// The keys that a token scores.
struct alignas(16) Window {
  int begin;
  int end;
  int64_t logits;  // the offset of key 0's, in bytes
};

struct alignas(8) Query {
  int token;
  int request;
};

// Neighbouring queries that share keys, and this block's split of those keys.
struct Run {
  int first;
  int last;  // one past it
  int request;
  int begin;
  int end;
};

// Sixteen heads of a token in shared memory, just as the lanes want them: the right operands, then the
// weights. The tiles follow a Window and a Query for each of the block's tokens.
class HeadTile {
  using Weights = gpu::Vector<float, gpu::kTileColumns>;
  static constexpr int kOperandBytes = kMostChannels * gpu::kTile * 2;

 public:
  static constexpr int bytes_before(int index) { return kFirst + index * kBytes; }

  GPU_DEVICE explicit HeadTile(int index)
      : base_(gpu::shared_memory<std::byte>() + (kFirst + index * kBytes)) {}

  GPU_DEVICE gpu::Operand operand(int part) const { return base_.load<gpu::Operand>(operand_at(part)); }
  GPU_DEVICE Weights weights() const { return base_.load<Weights>(weights_at()); }

  GPU_DEVICE void fill(const gpu::Operand (&rows)[kParts], const Weights& weights) const {
    GPU_UNROLL
    for (int part = 0; part < kParts; ++part) base_.store(operand_at(part), transposed(rows[part]));
    if (gpu::tile_row(0) == 0) base_.store(weights_at(), weights);
  }

 private:
  static constexpr int kFirst = kMostHeadTiles * (sizeof(Window) + sizeof(Query));
  static constexpr int kBytes = kOperandBytes + kQuarters * sizeof(Weights);

  static GPU_DEVICE int operand_at(int part) {
    return (part * gpu::kLanes + gpu::lane_id()) * static_cast<int>(sizeof(gpu::Operand));
  }
  static GPU_DEVICE int weights_at() { return kOperandBytes + quarter_id() * 16; }

  gpu::Shared<std::byte> base_;
};

// Of a warp's keys, a lane locates and scales this one, and stores its logit.
GPU_DEVICE int own_key() { return quarter_id() * (gpu::kLanes / kQuarters) + gpu::tile_row(0); }

struct WarpKeys {
  gpu::Operand tiles[kKeyTiles][kParts];
  float scale;  // of the lane's own key
};

// A warp's keys from `first` on, a step apart. Codes load one step ahead of their use, and page numbers two.
// Past the run's end, every lane takes the run's last key.
template <class Quarter>
class KeyStream {
 public:
  GPU_DEVICE KeyStream(const IndexKeys& keys, const Run& run, int first)
      : keys_(keys),
        pages_(keys.block_table.data + keys.block_table.offset(run.request)),
        left_(run.end - first - own_key()),
        step_(place_of(kStep)),
        last_(place_of(run.end - 1)),
        next_(place_of(gpu::min(first + own_key(), run.end - 1))) {
    start_page();
  }

  GPU_DEVICE void start() {
    const IndexKeys::Place place{keys_.block_table.present ? page_.get() : next_.entry, next_.offset};
    const int64_t row = keys_.row(place);
    GPU_UNROLL
    for (int s = 0; s < kQuarters; ++s)
      rows_[s].start(keys_.codes, from_quarter(row, s), keys_.shuffled ? kShuffleTile : 1);
    if (keys_.scales.present) start_scales(keys_.scales.data + keys_.scales.offset(place.page, place.offset));
    advance();
    start_page();
  }

  GPU_DEVICE WarpKeys finish() const {
    WarpKeys taken;
    GPU_UNROLL
    for (int s = 0; s < kQuarters; ++s) {
      auto& parts = taken.tiles[s / gpu::kTileRows];
      if constexpr (Quarter::kBlockScaled) {
        const uint32_t scales = from_quarter(scales_.get(), s);
        rows_[s].finish(scales >> (8 * Quarter::block_in(keys_.codes)) & 0xffU, parts, s % gpu::kTileRows);
      } else {
        rows_[s].finish(keys_.codes.dtype, parts, s % gpu::kTileRows);
      }
    }
    taken.scale = !Quarter::kBlockScaled && keys_.scales.present ? gpu::bit_cast<float>(scales_.get()) : 1;
    return taken;
  }

 private:
  struct TablePlace {
    int entry;
    int offset;
  };

  GPU_DEVICE TablePlace place_of(int key) const { return {key / keys_.page_size, key % keys_.page_size}; }

  GPU_DEVICE void start_scales(const gpu::Global<const std::byte>& bytes) {
    if (!Quarter::kBlockScaled || keys_.scales_in_words) {
      scales_ = bytes.fetch<uint32_t>(0);
    } else {
      const int blocks = keys_.codes.width / (kMxfp4Block / 2);
      scales_ = gpu::Pending(gather_bytes(bytes, keys_.scales.strides[2], blocks));
    }
  }

  GPU_DEVICE void start_page() {
    if (keys_.block_table.present) page_ = pages_.fetch(next_.entry * keys_.block_table.strides[1]);
  }

  GPU_DEVICE void advance() {
    const bool carry = next_.offset + step_.offset >= keys_.page_size;
    next_.entry += step_.entry + (carry ? 1 : 0);
    next_.offset += step_.offset - (carry ? keys_.page_size : 0);
    left_ -= kStep;
    if (left_ <= 0) next_ = last_;
  }

  const IndexKeys& keys_;
  gpu::Global<const int32_t> pages_;
  int left_;  // keys from this lane's next one to the end
  TablePlace step_;
  TablePlace last_;
  TablePlace next_;
  gpu::Pending<int32_t> page_;
  gpu::Pending<uint32_t> scales_;  // of the lane's own key: one in fp32, or up to four in e8m0
  Quarter rows_[kQuarters];
};

struct Scoring {
  TokenList list;
  Rows q;
  Table<const uint8_t> q_scale;
  Reals weights;
  IndexKeys keys;
  KeyWindows windows;
  Table<std::byte> logits;
  bool narrow_logits;
  int heads;
  int head_tiles;  // of a token
  int tokens;      // of a block
  int blocks;
  int splits;

  static GPU_DEVICE gpu::Shared<Window> shared_windows() { return gpu::shared_memory<Window>(); }
  static GPU_DEVICE gpu::Shared<Query> shared_queries() {
    return gpu::shared_memory<Query>() + kMostHeadTiles * sizeof(Window) / sizeof(Query);
  }

  // The last tokens come first, since in a prefill they have the most keys.
  GPU_DEVICE int64_t entry(int slot) const { return int64_t{blocks - 1 - gpu::block_x()} * tokens + slot; }

  GPU_DEVICE void describe(int slot) const {
    const int token = list.token(entry(slot));
    if (token < 0) {
      shared_windows().store(slot, Window{});
      return;
    }
    const int request =
        keys.block_table.present ? find_request(windows.cu_seqlens_q, windows.requests, token) : 0;
    const int begin = windows.ks.present ? windows.ks(token) : 0;
    const int end = windows.ks.present ? windows.ke(token)
                                       : keys_up_to(windows.cu_seqlens_q, windows.seq_lens, windows.requests,
                                                    request, token) /
                                             windows.ratio;
    const int64_t row = list.logits_row(entry(slot), token);
    shared_windows().store(slot, Window{begin, end, logits.offset(row, windows.from_ks ? -begin : 0)});
    shared_queries().store(slot, Query{token, request});
  }

  GPU_DEVICE Run next_run(int first) const {
    Run run{first, first, 0, 0, 0};
    for (; run.last < tokens; ++run.last) {
      const Window window = shared_windows().load(run.last);
      if (window.begin >= window.end) continue;
      const int request = shared_queries().load(run.last).request;
      if (run.begin == run.end) run = {first, run.last, request, window.begin, window.end};
      if (request != run.request || window.begin > run.end || window.end < run.begin) break;
      run.begin = gpu::min(run.begin, window.begin);
      run.end = gpu::max(run.end, window.end);
    }
    const int used = gpu::max(1, gpu::min(splits, (run.end - run.begin) / kLeastSplit));
    const int share = gpu::ceil_div(run.end - run.begin, used * kStep) * kStep;
    run.begin += gpu::min(gpu::block_y(), used) * share;
    run.end = gpu::min(run.end, run.begin + share);
    return run;
  }
};

// Grid: (a few tokens, split). FP8 is widened to fp16, and MXFP4 to bf16.
template <class T, class Quarter, int kBlocks>
struct IndexLogits : Scoring {
  static constexpr const char* kName = "index_logits";
  static constexpr int kThreads = kWarps * gpu::kLanes;
  static constexpr int kSharedBytes = HeadTile::bytes_before(kMostHeadTiles);
  static constexpr int kResidentBlocks = kBlocks;

  GPU_DEVICE void operator()() const {
    if (gpu::thread_id() < tokens) describe(gpu::thread_id());
    gpu::barrier();
    for (int slot = 0; slot < tokens;) {
      const Run run = next_run(slot);
      if (run.begin < run.end) score_run(run);
      slot = run.last;
    }
  }

  GPU_DEVICE void score_run(const Run& run) const {
    int first = run.begin + gpu::warp_id() * gpu::kLanes;
    KeyStream<Quarter> stream(keys, run, first);
    stream.start();
    for (int i = run.first * head_tiles + gpu::warp_id(); i < run.last * head_tiles; i += kWarps)
      load_heads(i);
    WarpKeys mine = stream.finish();
    gpu::barrier();
    // A load ends in the turn that began it: across turns, nvcc would move its registers, and so wait for it.
    for (; first < run.end; first += kStep) {
      stream.start();
      for (int slot = run.first; slot < run.last; ++slot)
        score_keys(mine, first, gpu::min(first + gpu::kLanes, run.end), slot);
      mine = stream.finish();
    }
  }

  GPU_DEVICE void score_keys(const WarpKeys& mine, int first, int end, int slot) const {
    const Window window = shared_windows().load(slot);
    const int wanted_end = gpu::min(end, window.end);
    if (gpu::max(first, window.begin) >= wanted_end) return;
    const float logit = weighted_sum(mine, slot) * mine.scale;
    const int key = first + own_key();
    if (key < window.begin || key >= wanted_end) return;
    const int64_t at = window.logits + logits.offset(0, key);
    if (narrow_logits) {
      logits.data.store(at, static_cast<uint16_t>(gpu::pack<gpu::BF16>(logit, 0)));
    } else {
      logits.data.store(at, logit);
    }
  }

  // Channels past the width are zeros, which cancel the finite numbers that the keys repeat there.
  GPU_DEVICE void load_heads(int index) const {
    const Window window = shared_windows().load(index / head_tiles);
    if (window.begin >= window.end) return;
    const int token = shared_queries().load(index / head_tiles).token;
    const int first = index % head_tiles * gpu::kTile;
    const auto head_of_row = [&](int r) { return gpu::min(first + gpu::tile_row(r), heads - 1); };
    Quarter rows[gpu::kTileRows];
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) rows[r].start(q, q.offset(token, head_of_row(r)));
    gpu::Vector<float, gpu::kTileColumns> four{};
    GPU_UNROLL
    for (int c = 0; c < gpu::kTileColumns; ++c) {
      const int head = first + gpu::tile_column(c);
      if (gpu::tile_row(0) == 0 && head < heads) four.at[c] = weights.value_or(1, token, head);
    }
    gpu::Operand parts[kParts];
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      rows[r].zero_from(first + gpu::tile_row(r) < heads ? q.width : 0);
      if constexpr (Quarter::kBlockScaled) {
        rows[r].finish(q_scale(token, head_of_row(r), Quarter::block_in(q)), parts, r);
      } else {
        rows[r].finish(q.dtype, parts, r);
      }
    }
    HeadTile(index).fill(parts, four);
  }

  // Over the heads of one token, for the lane's own key.
  GPU_DEVICE float weighted_sum(const WarpKeys& mine, int slot) const {
    float sums[kQuarters] = {};
    for (int i = slot * head_tiles; i < (slot + 1) * head_tiles; ++i) {
      const HeadTile tile(i);
      gpu::Accumulator dots[kKeyTiles] = {};
      GPU_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const gpu::Operand right = tile.operand(part);
        GPU_UNROLL
        for (int n = 0; n < kKeyTiles; ++n) gpu::multiply_add<T>(dots[n], mine.tiles[n][part], right);
      }
      const auto four = tile.weights();
      GPU_UNROLL
      for (int s = 0; s < kQuarters; ++s) {
        GPU_UNROLL
        for (int c = 0; c < gpu::kTileColumns; ++c)
          sums[s] += four.at[c] * gpu::larger(0.0F, dots[s / gpu::kTileRows].at[s % gpu::kTileRows][c]);
      }
    }
    return sum_into_quarters(sums);
  }
};

// As many as may share keys, and fit.
int tokens_per_block(const LogitsJob& job, int head_tiles) {
  const int64_t of_request = ceil_div(job.q.shape[0], std::max(job.windows.requests, 1));
  return static_cast<int>(std::clamp<int64_t>(of_request, 1, kMostHeadTiles / head_tiles));
}

// Up to four whole waves of blocks, which evens out unequal lengths. A logit's bits do not depend on the
// split.
int64_t splits_for(int64_t blocks, int64_t columns, const gpu::Device& device) {
  const int64_t wave = int64_t{kFp8Blocks} * device.multiprocessors;
  const int64_t most = std::max<int64_t>(1, columns / kLeastSplit);
  const int64_t waves = std::clamp<int64_t>(blocks * most / wave, 1, 4);
  return std::clamp<int64_t>(waves * wave / blocks, 1, most);
}

// Of bytes [pages,P,n]: the lowest bit that is set says how their rows are aligned.
int64_t address_bits(const Tensor& bytes) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes.data)) | bytes.strides[0] |
         (bytes.shape[1] > 1 ? bytes.strides[1] : 0);
}

void run_index_logits(const Call& call) {
  const auto args = IndexLogitsArgs::read(call.inputs, call.params);
  LogitsJob job{{.count = args.tokens()},
                args.q,
                args.has_weights ? std::optional(args.weights) : std::nullopt,
                {args.keys, args.paged ? Indices(args.paged->paging.table) : Indices()},
                {},
                call.outputs.at("logits"),
                args.q_scale};
  if (args.paged) {
    job.windows.cu_seqlens_q = Indices(args.paged->cu_seqlens_q);
    job.windows.seq_lens = Indices(args.paged->paging.lengths);
    job.windows.requests = static_cast<int>(args.paged->paging.batch);
    job.windows.ratio = static_cast<int>(args.paged->ratio);
  } else {
    job.windows = {Indices(args.ks), Indices(args.ke)};
  }
  launch_index_logits(job, call);
}

}  // namespace

IndexKeys::IndexKeys(const KeyPages& keys, Indices table)
    : scales(keys.scale_bytes),
      block_table(table),
      page_size(static_cast<int>(keys.page_size())),
      shuffled(keys.form == IndexForm::shuffled),
      scales_in_words(keys.scale_bytes && keys.scale_bytes->shape[2] == 4 && scales.strides[2] == 1 &&
                      address_bits(*keys.scale_bytes) % 4 == 0) {
  Tensor given = keys.codes;
  if (shuffled) {  // the same bytes, as if they were rows
    given.shape = {given.shape[0], page_size, keys.head_dim()};
    given.strides = {given.strides[0], keys.head_dim(), 1};
  }
  // Rows of FP8 may be aligned to 4 bytes only, as on pages of one key, and those of MXFP4 not at all.
  const int64_t misalignment = address_bits(given) % 8;
  const bool is_loose = keys.form == IndexForm::mxfp4
                            ? misalignment != 0 && given.strides[2] == 1
                            : is_fp8(given.dtype) && table.present && misalignment == 4;
  if (!is_loose) {
    codes = Rows(given);
    return;
  }
  codes.data = global_view<std::byte>(given);
  codes.dtype = given.dtype;
  codes.width = static_cast<int>(given.shape[2]);
  std::copy_n(given.strides.begin(), 2, codes.strides);
}

void launch_index_logits(const LogitsJob& job, const Call& call) {
  const auto heads = static_cast<int>(job.q.shape[1]);
  const bool mxfp4 = job.q_scale.has_value();
  if (heads > kMostHeads || job.q.shape[2] * (mxfp4 ? 2 : 1) > kMostChannels || job.q.shape[2] % kChunk != 0)
    throw gpu::Unsupported("the logits kernel takes up to 128 heads, of up to 128 numbers in multiples of 8");
  const int head_tiles = gpu::ceil_div(heads, gpu::kTile);
  const int tokens = tokens_per_block(job, head_tiles);
  const int64_t blocks = ceil_div(job.list.count, tokens);
  if (blocks == 0 || job.logits.shape[1] == 0) return;
  const int64_t splits = splits_for(blocks, job.logits.shape[1], call.setup->device);
  const Scoring scoring{job.list,
                        Rows(job.q),
                        Table<const uint8_t>(job.q_scale),
                        Reals(job.weights),
                        job.keys,
                        job.windows,
                        Table<std::byte>(job.logits),
                        job.logits.dtype == DType::bf16,
                        heads,
                        head_tiles,
                        tokens,
                        static_cast<int>(blocks),
                        static_cast<int>(splits)};
  const auto launch = [&](const auto& kernel) {
    gpu::launch(kernel, {blocks, splits}, call.stream,
                {kWarps * gpu::kLanes, HeadTile::bytes_before(tokens * head_tiles)});
  };
  if (mxfp4) {
    launch(IndexLogits<gpu::BF16, Fp4Quarter, kFp8Blocks>{scoring});
  } else if (job.q.dtype == DType::f16) {
    launch(IndexLogits<gpu::F16, RowQuarter<gpu::F16, 2, 16>, 2>{scoring});
  } else if (job.q.dtype == DType::bf16) {
    launch(IndexLogits<gpu::BF16, RowQuarter<gpu::BF16, 2, 16>, 2>{scoring});
  } else if (scoring.q.whole_vectors && job.keys.codes.whole_vectors) {
    launch(IndexLogits<gpu::F16, RowQuarter<gpu::F16, 1, 16>, kFp8Blocks>{scoring});
  } else {
    launch(IndexLogits<gpu::F16, RowQuarter<gpu::F16, 1, 4>, kFp8Blocks>{scoring});
  }
}

Launcher index_logits_launcher() {
  return {"index_logits",
          R"({"supports": {
    "heads": {"max": 128}, "head_dim": {"max": 128, "multiple_of": 8}, "mxfp4": "any", "plain_cache": "any",
    "layout": "any", "ratio": "any", "weights_dtype": "any", "out_dtype": "any", "alignment": 8
  }})",
          run_index_logits};
}

}  // namespace attncheck::optimized
