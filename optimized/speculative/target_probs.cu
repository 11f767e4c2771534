// One block a row, and no sort. Each cut is a least score, found by a radix select: top-k counts tokens, and
// top-p weighs them in fixed point. Integer atomics and ordered sums give the same bits on every run.
#include "optimized/call.h"
#include "optimized/radix_select.h"
#include "optimized/speculative/scores.h"
#include "optimized/speculative/team.h"

namespace attncheck::optimized {
namespace {

template <int kBlockThreads>
struct TargetProbs {
  static constexpr const char* kName = "target_probs";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kSharedBytes = kRadixScratchBytes<kThreads>;
  using Block = Team<kThreads>;

  Scores scores;
  Table<const float> temperature;
  Indices top_k;
  bool wide_top_k;
  Table<const float> top_p;
  Table<float> probs;
  int nodes;

  // A row's softmax before it is normalized, without the scores below `least`.
  struct Weights {
    float most;
    float temperature;
    float least;

    GPU_DEVICE float operator()(float score) const {
      constexpr float kLog2E = 1.44269504F;
      // Halved first, so that the difference of two finite scores is finite.
      return score < least ? 0 : gpu::exp2((score / 2 - most / 2) / temperature * (2 * kLog2E));
    }
  };

  GPU_DEVICE int request() const { return gpu::block_x() / nodes; }
  GPU_DEVICE int node() const { return gpu::block_x() % nodes; }

  template <class Visit>
  GPU_DEVICE void sweep(Visit visit) const {
    const int b = request();
    const int m = node();
    for (int token = gpu::thread_id(); token < scores.vocab; token += kThreads)
      visit(token, scores(b, m, token));
  }

  template <class T, class Term>
  GPU_DEVICE T sum_of(Term term) const {
    T sum = 0;
    sweep([&](int /*token*/, float score) { sum += term(score); });
    return Block::reduce(sum, gpu::Sum{});
  }

  // The highest score at which the descending sum of `units` reaches the target.
  template <class Units>
  GPU_DEVICE float score_reaching(uint32_t target, Units units) const {
    const RadixCut cut = radix_select<kThreads>(target, gpu::shared_memory<uint32_t>(), [&](auto count) {
      sweep([&](int /*token*/, float score) {
        if (const uint32_t weight = units(score); weight > 0) count(ordered_key(score), weight);
      });
    });
    return value_of_key(cut.key);
  }

  // 0 if it is off. An int64 that does not fit in its low half is negative or past the vocabulary.
  GPU_DEVICE int wanted_top_k() const {
    if (!top_k.present || (wide_top_k && top_k.data.load(top_k.offset(request()) + 1) != 0)) return 0;
    const int k = top_k(request());
    return k > 0 && k < scores.vocab ? k : 0;
  }

  // The row's mass is 2^31 units, and each token is rounded to the nearest.
  GPU_DEVICE float nucleus_edge(const Weights& weights, float mass) const {
    const float scale = 0x1p31F / sum_of<float>(weights);
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): no weight is negative, and a tie may go either way
    const auto units = [&](float score) { return static_cast<uint32_t>(weights(score) * scale + 0.5F); };
    const double wanted = double{mass} * sum_of<uint32_t>(units);
    const auto whole = static_cast<uint32_t>(wanted);
    return score_reaching(whole < wanted ? whole + 1 : whole, units);
  }

  GPU_DEVICE void operator()() const {
    const gpu::Global<float> row = probs.data + probs.offset(request(), node());
    const int best = scores.argmax<Block>(request(), node());
    Weights weights{scores(request(), node(), best), temperature(request()), -gpu::kInf};
    if (weights.temperature == 0) {
      for (int token = gpu::thread_id(); token < scores.vocab; token += kThreads)
        row.store(token * probs.strides[2], token == best ? 1.0F : 0.0F);
      return;
    }
    if (const int k = wanted_top_k(); k > 0) weights.least = score_reaching(k, [](float) { return 1U; });
    if (top_p.present && top_p(request()) < 1) weights.least = nucleus_edge(weights, top_p(request()));
    const float total = sum_of<float>(weights);
    sweep([&](int token, float score) { row.store(token * probs.strides[2], weights(score) / total); });
  }
};

template <int kThreads>
void launch_rows(const TargetProbsArgs& args, const Call& call) {
  const TargetProbs<kThreads> kernel{Scores(args),
                                     Table<const float>(args.temperature),
                                     Indices(args.top_k),
                                     args.top_k && args.top_k->dtype == DType::i64,
                                     Table<const float>(args.top_p),
                                     Table<float>(call.outputs.at("probs")),
                                     static_cast<int>(args.nodes())};
  gpu::launch(kernel, {args.batch() * args.nodes()}, call.stream);
}

void run(const Call& call) {
  constexpr int64_t kShortRow = 16384;
  const auto args = TargetProbsArgs::read(call.inputs, call.params);
  (args.vocab() <= kShortRow ? launch_rows<64> : launch_rows<512>)(args, call);
}

}  // namespace

Launcher target_probs_launcher() { return {"target_probs", R"({"bias_dtype": "any"})", run}; }

}  // namespace attncheck::optimized
