// A team for each request. An acceptance needs one probability, so every thread decides it for itself; only
// the final token takes the team, and one row of the vocabulary.
#include <cmath>

#include "optimized/speculative/draw.h"
#include "optimized/speculative/tree_walk.h"

namespace attncheck::optimized {
namespace {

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
      bool holds_rejected = false;  // so that only a few threads look through the children again
      const int child = tree.find_sibling(request, first_child, [&](int token) {
        const float p = target(request, node, token);
        accumulated += p;
        holds_rejected = holds_rejected || draws_on<Members>(token);
        return coin < accumulated / threshold_acc || p >= threshold_single;
      });
      if (child >= 0) return TreeWalk::Move{tree.candidates(request, child), child};

      const auto weight_of = [&](int x, bool after_rejection) {
        const bool rejected =
            after_rejection && holds_rejected &&
            tree.find_sibling(request, first_child, [x](int token) { return token == x; }) >= 0;
        return rejected ? 0.0F : target(request, node, x);
      };
      return TreeWalk::Move{draw_final_token<Members>(vocab, coins.to_finish(request), weight_of), -1};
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
                    : draw_token<Members>(vocab, coins.to_draft(request, position),
                                          [&](int x) { return draft(request, position, x); });
      const float q = draft.present ? draft(request, position, drafted) : 1;
      if (!(coins.to_accept(request, position) * q < target(request, position, drafted))) break;
      if (Members::rank() == 0) tokens.data.store(tokens.offset(request, position), drafted);
    }

    const int last =
        draw_final_token<Members>(vocab, coins.to_finish(request), [&](int x, bool after_rejection) {
          const float p = target(request, position, x);
          if (!after_rejection || position == steps) return p;
          return gpu::max(p - (draft.present  ? draft(request, position, x)
                               : x == drafted ? 1.0F
                                              : 0.0F),
                          0.0F);
        });
    for (int place = position + Members::rank(); place <= steps; place += Members::kSize)
      tokens.data.store(tokens.offset(request, place), place == position ? last : -1);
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
Launcher verify_chain_launcher() { return {"verify_chain", R"({"impossible_drafts": "any"})", run_chain}; }

}  // namespace attncheck::optimized
