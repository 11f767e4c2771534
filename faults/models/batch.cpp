#include "faults/models/batch.h"

#include <algorithm>

#include "faults/models/visibility.h"

namespace attncheck::faults {
namespace {

// Floats of a state in the workspace.
int64_t state_size(const Tensor& out) { return round_up(out.shape[2], Matrix::kLanes) + 1; }

class BatchModel {
 public:
  BatchModel(const Call& call, const Batch& batch)
      : call_(call),
        batch_(batch),
        args_(batch.args),
        requests_(requests_of(args_)),
        schedule_(call, requests_),
        flash_(call, args_.q.dtype),
        out_(call.outputs.at("out")) {
    flash_.tile = schedule_.tile();
    flash_.softcap = static_cast<float>(args_.softcap);
    flash_.windowed = args_.window_left >= 0;
    flash_.masked = args_.custom_mask.has_value();
    if (call.has(Fault::out_by_query_strides) && out_.is_compact() && out_.shape == args_.q.shape)
      out_.strides = args_.q.strides;
  }

  void run() {
    for (const Request& request : requests_) {
      const bool skipped =
          request.queries == 0 || (request.keys == 0 && call_.has(Fault::idle_request_skipped));
      for (int64_t kv_head = 0; !skipped && kv_head < args_.kv_heads(); ++kv_head) attend(request, kv_head);
      // Only the kernel that reduces the splits of a long context has tiles of four tokens.
      if (call_.has(Fault::out_offset_in_whole_tiles) && schedule_.longest() >= 4096 && request.queries > 4)
        out_.data = out_.at(round_up(request.queries, 4) - request.queries);
    }
    if (call_.has(Fault::whole_query_tile_stored)) {
      const Floats zeros(out_.shape[2]);
      for (int64_t t = args_.tokens(); t < round_up(args_.tokens(), 16); ++t)
        store_row(out_, out_.at(t), zeros);
    }
  }

 private:
  int64_t kv_head_of(int64_t head) const {
    if (call_.has(Fault::kv_head_by_modulo)) return head % args_.kv_heads();
    if (call_.has(Fault::straddling_head_block) && args_.group() > 16)
      return head / 16 / ceil_div(args_.group(), 16);
    return head / args_.group();
  }

  // A tile of 128 rows is skipped if even its last query has a negative number of keys.
  bool is_skipped(const Request& request, int64_t i, int64_t head) const {
    if (!call_.has(Fault::masked_query_tile_skipped) || !args_.causal || args_.custom_mask) return false;
    const int64_t tile_end = round_up(i * args_.group() + head % args_.group() + 1, 128);
    return request.keys - request.queries + std::min(request.queries, ceil_div(tile_end, args_.group())) < 0;
  }

  void load_query(int64_t token, int64_t head, std::span<float> query) const {
    int64_t offset = token * args_.q.strides[0];
    if (call_.has(Fault::query_offset_wraps)) offset = static_cast<uint32_t>(offset);
    load_row(args_.q, args_.q.at(0, head) + offset * size_of(args_.q.dtype), query);
    if (batch_.q_rope)
      load_row(*batch_.q_rope, batch_.q_rope->at(token, head), query.subspan(args_.head_dim()));
  }

  void attend(const Request& request, int64_t kv_head) const {
    Keys keys = batch_.load ? batch_.load(request, kv_head) : load_keys(call_, request, kv_head);
    flash_.prepare(keys);
    const std::vector<int64_t> cuts =
        batch_.cuts ? batch_.cuts(request) : schedule_.cuts(request, keys.count());
    const Visibility visibility(call_, request, keys.count());
    const float scale =
        static_cast<float>(args_.scale) *
        (args_.q_descale ? static_cast<float>(args_.q_descale->real(request.index, kv_head)) : 1);
    Floats query(keys.k.stride());
    for (int64_t i = 0; i < request.queries; ++i) {
      const int64_t token = request.first_token + i;
      keys.unmasked = args_.causal ? request.query_position(i / 128 * 128) + 1 : request.keys;
      bool has_bias = false;
      for (int64_t head = 0; head < args_.heads(); ++head) {
        if (kv_head_of(head) != kv_head || is_skipped(request, i, head)) continue;
        if (!std::exchange(has_bias, !visibility.differs_by_head())) visibility.set_bias(i, head, keys.bias);
        load_query(token, head, query);
        const float rest = flash_.prepare(query, scale);
        std::vector<State> splits;
        for (size_t s = 1; s < cuts.size(); ++s) {
          const int64_t end = std::min(cuts[s] + (call_.has(Fault::split_edge_twice) ? 1 : 0), cuts.back());
          splits.push_back(flash_.attend(query, rest, keys, cuts[s - 1], end));
        }
        finish(std::move(splits), sink_of(request, i, head), token, head);
      }
    }
  }

  // A bias that counts from the request's first query raises the keys of query i by i slopes.
  float sink_of(const Request& request, int64_t i, int64_t head) const {
    if (!args_.sinks) return kNothing;
    const bool lags = call_.has(Fault::unshifted_sink) && args_.alibi_slopes;
    const double slope = lags ? args_.alibi_slopes->real(request.index, head) : 0;
    return static_cast<float>(args_.sinks->real(head) - slope * static_cast<double>(i));
  }

  void finish(std::vector<State> splits, float sink, int64_t token, int64_t head) const {
    const auto is_empty = [](const State& split) { return split.lse == kNothing; };
    const bool only_late_keys = is_empty(splits[0]) && !std::ranges::all_of(splits, is_empty);
    if (call_.has(Fault::sink_in_every_pass) || (call_.has(Fault::sink_in_empty_split) && only_late_keys))
      add_sink(splits[0], sink);
    if (call_.options.uses_workspace) pass_through_workspace(splits, token * args_.heads() + head);
    flash_.finish(flash_.reduce(std::move(splits)), sink, out_, token, head);
  }

  void pass_through_workspace(std::vector<State>& splits, int64_t row) const {
    const int64_t size = state_size(out_);
    float* first = reinterpret_cast<float*>(call_.workspace.data) + row * call_.options.splits * size;
    float* slot = first;
    for (const State& split : splits) {
      slot = std::ranges::copy(split.out, slot).out;
      *slot++ = split.lse;
    }
    if (call_.has(Fault::unused_splits_merged)) splits.resize(schedule_.splits());
    slot = first;
    for (State& split : splits) {
      split = {Floats(slot, slot + size - 1), slot[size - 1]};
      slot += size;
    }
  }

  const Call& call_;
  const Batch& batch_;
  const AttentionArgs& args_;
  std::vector<Request> requests_;
  Schedule schedule_;
  Flash flash_;
  Tensor out_;
};

}  // namespace

void attend_batch(const Call& call, const Batch& batch) { BatchModel(call, batch).run(); }

int64_t split_workspace(const Call& call) {
  const Tensor& out = call.outputs.at("out");
  return call.options.uses_workspace ? out.shape[0] * out.shape[1] * call.options.splits * state_size(out) * 4
                                     : 0;
}

}  // namespace attncheck::faults
