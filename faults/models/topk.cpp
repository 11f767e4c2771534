// topk, alone and as the last stage of the indexer.
#include "reference/indexer/topk.h"

#include <algorithm>

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"
#include "reference/indexer/indexer.h"

namespace attncheck::faults {
namespace {

using Places = std::vector<int64_t>;
using Scores = std::vector<double>;
using reference::top_places;

double cut_of(const Scores& scores, const Places& chosen) {
  double cut = kInfinity;
  for (const int64_t j : chosen) cut = std::min(cut, scores[j]);
  return cut;
}

// One block of threads, which takes row after row.
class Selector {
 public:
  Selector(const Call& call, int64_t k, int64_t rows) : call_(call), k_(k), rows_(rows) {}

  Places choose(Scores scores) {
    if (std::ssize(scores) <= k_) {
      histogram_is_stale_ = call_.has(Fault::uncleared_histogram);
      return ordered(scores, top_places(scores, k_));
    }
    const Rounder key = Rounder::of(call_.options, "logits", call_.options.logits, DType::f32);
    for (size_t j = 0; j < scores.size(); ++j) {
      const bool has_no_lane = call_.has(Fault::fixed_wave_width) && j % 64 >= 32;
      scores[j] = has_no_lane ? -kInfinity : key(static_cast<float>(scores[j]));
    }
    if (call_.has(Fault::small_bin_buffer)) overflow_bin(scores, 4096);
    if (call_.has(Fault::large_batch_bin_buffer) && rows_ > 32) overflow_bin(scores, 16384);
    Places places = call_.has(Fault::uncleared_histogram) ? with_old_counts(scores) : best(scores);
    if (call_.has(Fault::tie_buffer)) {
      const double cut = cut_of(scores, places);
      int64_t ties = 0;
      std::erase_if(places, [&](int64_t j) { return scores[j] == cut && ++ties > 1024; });
    }
    return ordered(scores, places);
  }

 private:
  Places best(Scores scores) const {
    const int64_t size = std::ssize(scores);
    const Ties ties = call_.options.ties;
    const int64_t turn = ties == Ties::by_arrival ? static_cast<int64_t>(arrival()() % size) : 0;
    std::ranges::rotate(scores, scores.begin() + turn);
    if (ties == Ties::last) std::ranges::reverse(scores);
    Places places = top_places(scores, k_);
    for (int64_t& j : places) j = ties == Ties::last ? size - 1 - j : (j + turn) % size;
    return places;
  }

  Places ordered(const Scores& scores, Places places) const {
    std::ranges::sort(places);
    if (call_.options.order == Order::best_first)
      std::ranges::stable_sort(places, std::greater<>(), [&](int64_t j) { return scores[j]; });
    if (call_.options.order == Order::by_arrival) std::ranges::shuffle(places, arrival());
    return places;
  }

  // A first pass over 8 bits of fp16, after which the threshold bin's candidates go to a buffer.
  void overflow_bin(Scores& scores, int64_t capacity) const {
    const auto bin = [](double score) { return encode(kF16, score) >> 8U; };
    const uint32_t threshold = bin(cut_of(scores, top_places(scores, k_)));
    int64_t arrived = 0;
    for (double& score : scores) {
      if (bin(score) == threshold && ++arrived > capacity) score = -kInfinity;
    }
  }

  // After a short row, the last long row's scores are still counted, which raises the cut.
  Places with_old_counts(const Scores& scores) {
    Scores counted = scores;
    if (std::exchange(histogram_is_stale_, false)) counted.insert(counted.end(), last_.begin(), last_.end());
    last_ = scores;
    Places places = top_places(counted, k_);
    std::erase_if(places, [&](int64_t j) { return j >= std::ssize(scores); });
    return places;
  }

  const Call& call_;
  int64_t k_;
  int64_t rows_;
  Scores last_;
  bool histogram_is_stale_ = false;
};

void store_indices(const Tensor& indices, int64_t row, const Places& chosen, double padding = -1) {
  std::vector<double> values(chosen.begin(), chosen.end());
  values.resize(indices.shape[1], padding);
  indices.write_row(indices.at(row), values.data());
}

// Each place stands for `expand` tokens, and the tokens of the group that is still open follow.
Places tokens_of(const Call& call, const Places& places, int64_t row) {
  const auto expand = call.param<int64_t>("expand", 1);
  if (expand == 1) return places;
  Places tokens;
  for (const int64_t place : places) {
    for (int64_t i = 0; i < expand; ++i) tokens.push_back(place * expand + i);
  }
  const int64_t seen = call.inputs.at("positions").integer(row) + 1;
  const int64_t end = call.has(Fault::open_group_short) ? seen - 1 : seen;
  for (int64_t token = seen / expand * expand; token < end; ++token) tokens.push_back(token);
  return tokens;
}

}  // namespace

void topk(const Call& call) {
  const auto args = TopkArgs::read(call.inputs, call.params);
  Selector selector(call, args.k, args.tokens());
  for (int64_t row = 0; row < args.tokens(); ++row) {
    Places chosen = tokens_of(call, selector.choose(args.window(row)), row);
    const int64_t offset = args.offsets ? args.offsets->integer(row) : 0;
    const int64_t request = args.request_of(row);
    for (int64_t& j : chosen) j = args.page_table ? args.page_table->integer(request, j) : j + offset;
    store_indices(call.outputs.at("indices"), row, chosen,
                  call.has(Fault::padding_as_slot_0) && args.page_table ? 0 : -1);
  }
}

int64_t indexer_workspace(const Call& call) {
  const auto args = IndexerArgs::read(call.inputs, call.params);
  return args.tokens() * args.requests.columns() * 4;
}

// The reference scores the keys. The logits then lie in the workspace.
void indexer(const Call& call) {
  auto args = IndexerArgs::read(call.inputs, call.params);
  for (Tensor* parameter : {&args.project.k_norm_weight, &args.project.k_norm_bias}) {
    if (!call.has(Fault::norm_in_bf16)) break;
    const Tensor narrow = Tensor::zeros(DType::bf16, parameter->shape);
    for (int64_t i = 0; i < narrow.numel(); ++i) narrow.write(narrow.at(i), parameter->real(i));
    *parameter = narrow;
  }
  const Tensors stages = reference::indexer(args);
  call.outputs.at("cache").copy_from(stages.at("cache"));
  const Tensor& indices = call.outputs.at("indices");
  indices.fill(-1);
  const PagedRequests& requests = args.requests;
  Selector selector(call, args.k, args.tokens());
  for (int64_t b = 0; b < requests.paging.batch; ++b) {
    for (int64_t i = 0; i < requests.queries(b); ++i) {
      const int64_t row = requests.cu_seqlens_q.integer(b) + i;
      float* logits = reinterpret_cast<float*>(call.workspace.data) + row * requests.columns();
      load_row(stages.at("logits"), stages.at("logits").at(row),
               {logits, static_cast<size_t>(requests.columns())});
      int64_t length = requests.paging.keys(b) - requests.queries(b) + 1 + i;
      if (call.has(Fault::unsigned_length)) length = static_cast<uint32_t>(length);
      Scores scores;
      for (int64_t j = 0; j < length; ++j) scores.push_back(logits[j]);
      store_indices(indices, row, selector.choose(std::move(scores)));
    }
  }
}

}  // namespace attncheck::faults
