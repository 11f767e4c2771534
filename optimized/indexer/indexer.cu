// The whole indexer: the fused projection and cache store, then logits and top-k for each chunk of each
// rank's tokens. The paged and unquantized forms score the cache in place, and the others a gathered copy of
// its keys. An intermediate that the caller does not take lives in the workspace, and the logits then a chunk
// at a time.
#include "core/indexer/indexer.h"

#include "optimized/common/workspace.h"
#include "optimized/gpu/launch.h"
#include "optimized/indexer/index_project.h"
#include "optimized/indexer/indexer_plan.h"

namespace attncheck::optimized {
namespace {

constexpr int64_t kLogitsBudget = int64_t{4} << 30;  // the free memory that the chunking rule is told of

class Indexer {
 public:
  Indexer(const Call& call, Workspace& workspace)
      : call_(call),
        args_(IndexerArgs::read(call.inputs, call.params)),
        batch_(args_.requests.paging.batch),
        columns_(args_.requests.columns()),
        dealt_(has_ranks(args_.form)),
        gathered_(dealt_ || args_.form == IndexerForm::ragged),
        ranks_(dealt_ ? args_.ranks : 1),
        capacity_(rank_capacity()),
        chunk_(chunk_rows()),
        tensors_(call.outputs) {
    if (gathered_ && batch_ * columns_ > INT32_MAX / 2)
      throw gpu::Unsupported("the block table is too large for its keys to be gathered");
    const auto take = [&](const std::string& name, DType dtype, const Shape& shape) {
      if (!tensors_.contains(name)) tensors_[name] = workspace.take(name.c_str(), dtype, shape);
    };
    take("projection", DType::u8, {projection_workspace_bytes(args_.project)});  // which must come first
    take("logits", DType::f32, {chunk_, columns_});
    for (const Output& output : args_.outputs()) take(output.name, output.dtype, output.shape);
    take("gate", DType::f32, {args_.tokens(), args_.project.heads()});
    for (const char* name : {"lengths", "ks", "ke"}) take(name, DType::i32, {args_.tokens()});
    take("first_keys", DType::i32, {batch_ + 1});
    take("lists", DType::i32, {dealt_ ? ranks_ * capacity_ : 0});
    take("k", args_.code_type(), {gathered_ ? batch_ * columns_ : 0, args_.project.head_dim()});
    take("k_scale", DType::f32, {at("k").shape[0]});
    paged_ = args_.keys_in(at("cache"));
    ragged_ = KeyPages::ragged(at("k"), at("k_scale"));
  }

  void run() const {
    if (args_.tokens() == 0) return;
    project();
    plan();
    const IndexKeys keys = gathered_ ? gather() : paged_keys();
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      for (int64_t first = 0; first < capacity_; first += chunk_) {
        choose({dealt_ ? Indices(at("lists")) : Indices(), rank * capacity_ + first,
                std::min(chunk_, capacity_ - first), !call_.outputs.contains("logits")},
               keys);
      }
    }
  }

 private:
  // Zigzag gives a rank two blocks of each request, and each may be one longer than its share.
  int64_t rank_capacity() const {
    if (args_.form == IndexerForm::zigzag)
      return std::min(args_.tokens(), args_.tokens() / ranks_ + 2 * batch_);
    return ceil_div(args_.tokens(), ranks_);
  }

  int64_t chunk_rows() const {
    const int64_t rows = args_.chunk_rows > 0
                             ? args_.chunk_rows
                             : engine_chunk_rows(capacity_, columns_, kLogitsBudget, 2 * kLogitsBudget);
    return rows > 0 ? std::min(rows, capacity_) : capacity_;
  }

  const Tensor& at(const char* name) const { return tensors_.at(name); }
  IndexKeys paged_keys() const { return {paged_, Indices(args_.requests.paging.table)}; }

  void project() const {
    ProjectionTargets targets{.gate = at("weights"), .mapping = args_.mapping, .cache = at("cache")};
    if (args_.is_quantized()) {
      targets.gate = at("gate");
      targets.scaling = args_.scaling;
      targets.q_codes = at("q_codes");
      targets.q_scales = at("q_scales");
      targets.weights = at("weights");
    } else {
      targets.q = at("q_codes");
    }
    launch_projection(args_.project, targets, call_);
  }

  void plan() const {
    const Indices cu_seqlens_q(args_.requests.cu_seqlens_q);
    using Out = Table<int32_t>;
    gpu::launch(PlanWindows{cu_seqlens_q, Indices(args_.requests.paging.lengths), Out(at("first_keys")),
                            Out(at("lengths")), Out(at("ks")), Out(at("ke")), static_cast<int>(batch_),
                            static_cast<int>(args_.tokens()), static_cast<int>(args_.k), gathered_},
                {1}, call_.stream);
    gpu::launch(
        DealTokens{cu_seqlens_q, global_view<int32_t>(at("lists")), static_cast<int>(batch_),
                   static_cast<int>(ranks_), static_cast<int>(capacity_), args_.form == IndexerForm::zigzag},
        {dealt_ ? ranks_ : 0}, call_.stream);
  }

  IndexKeys gather() const {
    const int64_t blocks = ceil_div(columns_, GatherKeys::kKeys);
    gpu::launch(GatherKeys{paged_keys(), Indices(at("first_keys")), global_view<uint32_t>(at("k")),
                           global_view<float>(at("k_scale")), static_cast<int>(blocks)},
                {batch_ * blocks}, call_.stream);
    return {ragged_, Indices()};
  }

  void choose(const TokenList& list, const IndexKeys& keys) const {
    const KeyWindows windows{.ks = Indices(at("ks")),
                             .ke = Indices(at("ke")),
                             .cu_seqlens_q = Indices(args_.requests.cu_seqlens_q),
                             .requests = static_cast<int>(batch_),
                             .from_ks = true};
    if (columns_ > args_.k)
      launch_index_logits({list, at("q_codes"), at("weights"), keys, windows, at("logits")}, call_);
    launch_topk(
        {.list = list, .logits = at("logits"), .lengths = Indices(at("lengths")), .indices = at("indices")},
        call_.stream);
  }

  const Call& call_;
  IndexerArgs args_;
  int64_t batch_;
  int64_t columns_;
  bool dealt_;  // to context-parallel ranks
  bool gathered_;
  int64_t ranks_;
  int64_t capacity_;  // tokens of a rank, at most
  int64_t chunk_;
  Tensors tensors_;
  KeyPages paged_;
  KeyPages ragged_;
};

void run_indexer(const Call& call) {
  Workspace workspace(call);
  Indexer(call, workspace).run();
}

int64_t indexer_workspace_bytes(const Call& call) {
  Workspace counter;
  const Indexer laid_out(call, counter);
  return counter.bytes();
}

}  // namespace

Launcher indexer_launcher() {
  return {"indexer", R"({"supports": {
    "dtype": "bf16", "heads": {"max": 128}, "head_dim": {"multiple_of": 8, "max": 128},
    "rope_dim": {"multiple_of": 16}, "hidden_dim": {"multiple_of": 8}, "latent_dim": {"multiple_of": 8},
    "reserved_slot": "any", "alignment": 8
  }, "arithmetic": {"activations": "f32"}})",
          run_indexer, indexer_workspace_bytes};
}

}  // namespace attncheck::optimized
