// A team for each request. An acceptance needs one probability, so every thread decides it for itself; only
// the final token takes the team, and one row of the vocabulary.
#include <cmath>

#include "optimized/speculative/draw.h"
#include "optimized/speculative/tree_walk.h"

namespace attncheck::optimized {
namespace {

// One of 64 bits for the token's span, so that a draw looks through the rejected children only near one.
GPU_DEVICE uint64_t span_bit(int token) {
  return uint64_t{1} << static_cast<uint32_t>(token) / kDrawSpan % 64;
}

struct VerifySampling {
  static constexpr const char* kName = "verify_sampling";

  TreeWalk tree;
  Table<const float> target;
  CoinSource coins;
  int vocab;
  float threshold_single;
  float threshold_acc;

  template <class Members>
  GPU_DEVICE void run(int request) const {
    tree.run<Members>(request, [&](int node, int first_child) {
      const float coin = first_child < 0 ? 0 : coins.to_accept(request, node);
      float accumulated = 0;
      uint64_t rejected_spans = 0;
      const int child = tree.find_sibling(request, first_child, [&](int token) {
        const float p = target(request, node, token);
        accumulated += p;
        rejected_spans |= span_bit(token);
        return coin < accumulated / threshold_acc || p >= threshold_single;
      });
      if (child >= 0) return TreeWalk::Move{tree.candidates(request, child), child};

      const auto weights_of = [&](ScoreIndices tokens, bool after_rejection) {
        ThreadScores weights = load_probs(target, request, node, vocab, tokens);
        if (after_rejection && tokens.first < vocab && (rejected_spans & span_bit(tokens.first)) != 0) {
          tree.find_sibling(request, first_child, [&](int rejected) {
            GPU_UNROLL
            for (int i = 0; i < kThreadScores; ++i) weights.at[i] = tokens[i] == rejected ? 0 : weights.at[i];
            return false;
          });
        }
        return weights;
      };
      const auto draw = [&](auto weights) {
        return draw_token<Members>(vocab, coins.to_finish(request), weights);
      };
      return TreeWalk::Move{draw_final_token(draw, weights_of), -1};
    });
  }
};

// So that p >= threshold is decided exactly, and a tiny threshold does not become 0.
float rounded_up(double value) {
  const auto nearest = static_cast<float>(value);
  return nearest < value ? std::nextafter(nearest, gpu::kInf) : nearest;
}

void run_tree(const Call& call) {
  const auto args = VerifySamplingArgs::read(call.inputs, call.params);
  const VerifySampling work{TreeWalk(args.tree, call),
                            Table<const float>(args.target_probs),
                            CoinSource(args),
                            static_cast<int>(args.vocab()),
                            rounded_up(args.threshold_single),
                            static_cast<float>(gpu::max(args.threshold_acc, 1e-9))};
  launch_teams(work, args.batch(), args.vocab(), call.stream);
}

}  // namespace

Launcher verify_sampling_launcher() { return {"verify_sampling", "{}", run_tree}; }

}  // namespace attncheck::optimized
