// One block a row, and no sort. One sweep finds the maximum and copies the highest scores to a shortlist in
// shared memory. Each cut is a least score, found by a radix select on that list, or on the row if the list
// falls short: top-k counts tokens, and top-p weighs them in fixed point. Min-p needs no select. Integer
// atomics and ordered sums give the same bits on every run.
#include "optimized/common/call.h"
#include "optimized/common/logarithms.h"
#include "optimized/common/shortlist.h"
#include "optimized/speculative/scores.h"
#include "optimized/speculative/team.h"

namespace attncheck::optimized {
namespace {

struct ScoreRow {
  const Scores* scores;
  int request;
  int node;

  static GPU_DEVICE int begin() { return 0; }
  GPU_DEVICE int end() const { return scores->vocab; }
  GPU_DEVICE ThreadScores load(ScoreIndices tokens, gpu::Site site = gpu::Site::current()) const {
    return scores->load(request, node, tokens, site);
  }
};

// A row's softmax before it is normalized, without the scores below `least`.
class Weights {
 public:
  float least = -FLT_MAX;

  // Scores are halved, so that the difference of two is finite. A tiny temperature is raised, and the
  // differences with it, so that its reciprocal is finite too.
  GPU_DEVICE Weights(float most, float temperature)
      : half_most_(most / 2),
        boost_(temperature < 0x1p-64F ? 0x1p64F : 1),
        rate_(2 * kLog2E / (temperature * boost_)) {}

  GPU_DEVICE float operator()(float score) const {
    const float weight = gpu::exp2((score / 2 - half_most_) * boost_ * rate_);
    return score < least ? 0 : weight;
  }

  // Drops the scores whose weight is under `share` of the largest. Halving may have rounded a subnormal
  // maximum up, which must not drop it.
  GPU_DEVICE void keep_share(float share) {
    if (share == 0) return;
    const float half_gap = gpu::min(gpu::log2(share), 0.0F) / rate_ / boost_;
    least = gpu::max(least, 2 * (half_most_ + half_gap) - FLT_MIN);
  }

 private:
  float half_most_;
  float boost_;
  float rate_;
};

// A sum to reach, in whole units. A token counts for weight * per_weight + per_token, rounded down.
struct Cut {
  uint32_t target;
  float per_weight;
  float per_token;

  static GPU_DEVICE Cut top_k(int k) { return {static_cast<uint32_t>(k), 0, 1}; }

  // The total is 2^31 units, and each token is rounded to the nearest.
  static GPU_DEVICE Cut top_p(float p, float total) {
    return {static_cast<uint32_t>(::ceilf(p * 0x1p31F)), 0x1p31F / total, 0.5F};
  }
};

template <int kBlockThreads>
struct TargetProbs {
  static constexpr const char* kName = "target_probs";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kTile = kSweepTile<kThreads>;
  using Block = Team<kThreads>;
  using Top = Shortlist<kThreads>;
  static constexpr int kSharedBytes = Top::kSharedBytes;
  static constexpr int kResidentBlocks = 2;  // so that one reads while the other selects

  Scores scores;
  Table<const float> temperature;
  Indices top_k;
  bool wide_top_k;
  Table<const float> top_p;
  Table<const float> min_p;
  Table<float> probs;
  int nodes;

  GPU_DEVICE void operator()() const {
    const ScoreRow row{&scores, gpu::block_x() / nodes, gpu::block_x() % nodes};
    const FloatRow<float> out{probs.data + probs.offset(row.request, row.node), probs.strides[2], row.end()};
    const bool greedy = temperature(row.request) == 0;
    const int k = wanted_top_k(row.request);
    const float p = top_p.present ? top_p(row.request) : 1;

    Top top;
    if (!greedy && (k > 0 || p < 1 || wanted_min_p(row.request) > 0))
      top.aim(row, k > 0 ? k : Top::kCapacity / 3);
    const Argmax best = survey(row, top);
    if (greedy) {
      clear(out);
      if (gpu::thread_id() == 0) out.data.store(best.token * out.stride, 1.0F);
      return;
    }

    Weights weights(best.score, temperature(row.request));
    // Each round cuts, or ends with the total of what is left. As a loop, it compiles each sweep only once.
    float total = 0;
    for (bool by_count = k > 0, by_mass = p < 1;; by_count = false) {
      if (!by_count) {
        if (!by_mass) weights.keep_share(wanted_min_p(row.request));
        total = total_of(row, top, weights);
        if (!by_mass) break;
        by_mass = false;
      }
      const Cut cut = by_count ? Cut::top_k(k) : Cut::top_p(p, total);
      weights.least = score_reaching(row, top, weights, cut);
    }
    write(row, top, weights, 1 / total, out);
  }

  // 0 if it is off. An int64 that does not fit in its low half is negative or past the vocabulary.
  GPU_DEVICE int wanted_top_k(int request) const {
    if (!top_k.present || (wide_top_k && top_k.data.load(top_k.offset(request) + 1) != 0)) return 0;
    const int k = top_k(request);
    return k > 0 && k < scores.vocab ? k : 0;
  }

  // It is read where it is needed, since a block of 512 has no register to spare.
  GPU_DEVICE float wanted_min_p(int request) const { return min_p.present ? min_p(request) : 0; }

  // Finds the maximum, and fills the shortlist if it is open.
  static GPU_DEVICE Argmax survey(const ScoreRow& row, Top& top) {
    Argmax mine;
    for (int tile = 0; tile < row.end(); tile += kTile) {
      const ScoreIndices tokens = indices_in_tile<kThreads>(tile);
      const ThreadScores values = row.load(tokens);
      mine.offer(tokens, values);
      if (top.is_open()) top.add(tokens, values);
    }
    return mine.of_team<Block>();
  }

  static GPU_DEVICE float total_of(const ScoreRow& row, const Top& top, const Weights& weights) {
    float sum = 0;
    top.sweep(top.holds_all_from(weights.least), row, [&](float score) { sum += weights(score); });
    return Block::reduce(sum, gpu::Sum{});
  }

  // The highest score at which the descending sum reaches the target. If none does, every token stays.
  static GPU_DEVICE float score_reaching(const ScoreRow& row, const Top& top, const Weights& weights,
                                         Cut cut) {
    for (bool listed = top.is_open();; listed = false) {
      const RadixCut found =
          radix_select<kThreads>(cut.target, gpu::shared_memory<uint32_t>(), [&](auto count) {
            top.sweep(listed, row, [&](float score) {
              const auto units = static_cast<uint32_t>(weights(score) * cut.per_weight + cut.per_token);
              if (units > 0 && score >= weights.least) count(ordered_key(score), units);
            });
          });
      if (found.equal > 0) return value_of_key(found.key);
      if (!listed || top.holds_all_from(weights.least)) return weights.least;
    }
  }

  // Any thread may write to the row afterwards.
  static GPU_DEVICE void clear(const FloatRow<float>& out) {
    for (ScoreIndices at = indices_in_tile<kThreads>(0); at.first < out.length; at.first += kTile)
      out.store(at, {});
    gpu::barrier();
  }

  // If all that survive are on the shortlist, the row is not read again.
  static GPU_DEVICE void write(const ScoreRow& row, const Top& top, const Weights& weights, float scale,
                               const FloatRow<float>& out) {
    if (top.holds_all_from(weights.least)) {
      clear(out);
      for (int entry = gpu::thread_id(); entry < top.size(); entry += kThreads) {
        const float weight = weights(top.score(entry));
        if (weight > 0) out.data.store(top.index_in_row(entry) * out.stride, weight * scale);
      }
      return;
    }
    for (ScoreIndices at = indices_in_tile<kThreads>(0); at.first < row.end(); at.first += kTile) {
      ThreadScores values = row.load(at);
      GPU_UNROLL
      for (float& value : values.at) value = weights(value) * scale;
      out.store(at, values);
    }
  }
};

template <int kThreads>
void launch_rows(const TargetProbsArgs& args, const Call& call) {
  const TargetProbs<kThreads> kernel{Scores(args),
                                     Table<const float>(args.temperature),
                                     Indices(args.top_k),
                                     args.top_k && args.top_k->dtype == DType::i64,
                                     Table<const float>(args.top_p),
                                     Table<const float>(args.min_p),
                                     Table<float>(call.outputs.at("probs")),
                                     static_cast<int>(args.nodes())};
  gpu::launch(kernel, {args.batch() * args.nodes()}, call.stream);
}

void run_target_probs(const Call& call) {
  constexpr int64_t kShortRow = 16384;
  const auto args = TargetProbsArgs::read(call.inputs, call.params);
  (args.vocab() <= kShortRow ? launch_rows<64> : launch_rows<512>)(args, call);
}

}  // namespace

Launcher target_probs_launcher() {
  return {"target_probs", R"({"supports": {"bias_dtype": "any", "min_p": "any"}})", run_target_probs};
}

}  // namespace attncheck::optimized
