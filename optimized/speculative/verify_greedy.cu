// A team for each request. It takes the argmax only of the rows on its path: at most steps + 1 of the n.
#include "optimized/speculative/scores.h"
#include "optimized/speculative/team.h"
#include "optimized/speculative/tree_walk.h"

namespace attncheck::optimized {
namespace {

struct VerifyGreedy {
  static constexpr const char* kName = "verify_greedy";

  Scores scores;
  TreeWalk tree;

  template <class Members>
  GPU_DEVICE void run(int request) const {
    tree.run<Members>(request, [&](int node, int first_child) {
      Argmax mine;
      for (ScoreIndices at{Members::rank() * kQuad, Members::kSize * kQuad}; at.first < scores.vocab;
           at.first += kSweepTile<Members::kSize>) {
        mine.offer(at, scores.load(request, node, at));
      }
      const int best = mine.of_team<Members>().token;
      return TreeWalk::Move{
          best, tree.find_sibling(request, first_child, [&](int token) { return token == best; })};
    });
  }
};

void run_verify_greedy(const Call& call) {
  const auto args = VerifyGreedyArgs::read(call.inputs, call.params);
  launch_teams(VerifyGreedy{Scores(args.target), TreeWalk(args.tree, call)}, args.tree.batch(),
               args.target.vocab(), call.stream);
}

}  // namespace

Launcher verify_greedy_launcher() {
  return {"verify_greedy", R"({"supports": {"bias_dtype": "any"}})", run_verify_greedy};
}

}  // namespace attncheck::optimized
