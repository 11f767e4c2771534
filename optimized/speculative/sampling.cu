// A team for each request. An acceptance needs one probability, so every thread decides it for itself; only
// the final token takes the team, and one row of the vocabulary.
#include <cmath>

#include "optimized/speculative/draw.h"
#include "optimized/speculative/tree_walk.h"

namespace attncheck::optimized {
namespace {

GPU_DEVICE ThreadScores load_probs(const Table<const float>& probs, int request, int row, int vocab,
                                   ScoreIndices tokens, gpu::Site site = gpu::Site::current()) {
  return FloatRow<const float>{probs.data + probs.offset(request, row), probs.strides[2], vocab}.load(
      tokens, 0, site);
}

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
      return TreeWalk::Move{draw_final_token<Members>(vocab, coins.to_finish(request), weights_of), -1};
    });
  }
};

struct VerifyChain {
  static constexpr const char* kName = "verify_chain";

  Indices draft_tokens;
  Table<const float> target;
  Table<const float> draft;
  CoinSource coins;
  Table<int32_t> tokens;
  Table<int32_t> accept_length;
  int steps;
  int vocab;

  template <class Members>
  GPU_DEVICE void run(int request) const {
    int position = 0;
    int drafted = -1;
    for (; position < steps; ++position) {
      drafted = draft_tokens.present
                    ? draft_tokens(request, position)
                    : draw_token<Members>(vocab, coins.to_draft(request, position), [&](ScoreIndices at) {
                        return load_probs(draft, request, position, vocab, at);
                      });
      drafted = gpu::max(drafted, 0);  // a draw from NaN gives -1
      const float q = draft.present ? draft(request, position, drafted) : 1;
      if (!(coins.to_accept(request, position) * q < target(request, position, drafted))) break;
      if (Members::rank() == 0) tokens.data.store(tokens.offset(request, position), drafted);
    }

    const int last = draw_final_token<Members>(
        vocab, coins.to_finish(request), [&](ScoreIndices at, bool after_rejection) {
          ThreadScores weights = load_probs(target, request, position, vocab, at);
          if (!after_rejection || position == steps) return weights;
          ThreadScores q;
          if (draft.present) {
            q = load_probs(draft, request, position, vocab, at);
          } else {
            GPU_UNROLL
            for (int i = 0; i < kThreadScores; ++i) q.at[i] = at[i] == drafted ? 1 : 0;
          }
          GPU_UNROLL
          for (int i = 0; i < kThreadScores; ++i) weights.at[i] = gpu::max(weights.at[i] - q.at[i], 0.0F);
          return weights;
        });
    for (int column = position + Members::rank(); column <= steps; column += Members::kSize)
      tokens.data.store(tokens.offset(request, column), column == position ? last : -1);
    if (Members::rank() == 0) accept_length.data.store(accept_length.offset(request), position);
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

void run_chain(const Call& call) {
  const auto args = VerifyChainArgs::read(call.inputs, call.params);
  const VerifyChain work{Indices(args.draft_tokens),
                         Table<const float>(args.target_probs),
                         Table<const float>(args.draft_probs),
                         CoinSource(args),
                         Table<int32_t>(call.outputs.at("tokens")),
                         Table<int32_t>(call.outputs.at("accept_length")),
                         static_cast<int>(args.steps()),
                         static_cast<int>(args.vocab())};
  launch_teams(work, args.batch(), args.vocab(), call.stream);
}

}  // namespace

Launcher verify_sampling_launcher() { return {"verify_sampling", "{}", run_tree}; }
Launcher verify_chain_launcher() {
  return {"verify_chain", R"({"supports": {"impossible_drafts": "any"}})", run_chain};
}

}  // namespace attncheck::optimized
