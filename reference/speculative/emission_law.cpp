#include "reference/speculative/emission_law.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "reference/speculative/slack.h"

namespace attncheck::reference {
namespace {

// Calls visit(coin, length) for the intervals into which ascending `boundaries` cut [0,1).
void integrate(std::vector<double> boundaries, const std::function<void(double, double)>& visit) {
  boundaries.push_back(1);
  double from = 0;
  for (const double boundary : boundaries) {
    const double to = std::min(boundary, 1.0);
    if (to <= from) continue;
    const double middle = (from + to) / 2;
    visit(middle < to ? middle : from, to - from);
    from = to;
  }
}

void add_final_token(StepLaw& law, const WeightedSampler& lottery, double rejected) {
  std::vector<double> boundaries(law.drawn.size());
  for (int64_t x = 0; x < std::ssize(boundaries); ++x) boundaries[x] = lottery.through(x) / lottery.total();
  integrate(std::move(boundaries),
            [&](double coin, double length) { law.drawn[lottery.draw(coin)] += rejected * length; });
  law.rounding += 2 * draw_slack(lottery) / lottery.total();
}

}  // namespace

std::vector<double> StepLaw::emitted() const {
  std::vector<double> all = drawn;
  for (const Acceptance& acceptance : accepted) all[acceptance.token] += acceptance.probability;
  return all;
}

StepLaw law_of_target(std::vector<double> p) {
  const double sum = std::accumulate(p.begin(), p.end(), 0.0);
  for (double& value : p) value /= sum;
  std::vector<double> none(p.size());
  return {std::move(p), {}, std::move(none), kCoinGrid};
}

void for_each_reached(const Law& law, const StepVisitor& visit) {
  std::map<int64_t, double> level{{0, 1.0}};  // the nodes at this depth, and the chance of reaching each
  for (int64_t depth = 0; !level.empty(); ++depth) {
    std::map<int64_t, double> deeper;
    for (const auto& [node, reach] : level) {
      const StepLaw here = law(node, depth);
      visit(node, depth, reach, here);
      for (const auto& accepted : here.accepted) deeper[accepted.next] += reach * accepted.probability;
    }
    level = std::move(deeper);
  }
}

Law tree_law(const VerifySamplingArgs& args, int64_t request, bool distinct_only) {
  return [&args, request, distinct_only](int64_t node, int64_t depth) {
    std::vector<int64_t> tried;
    std::set<int64_t> tokens;
    for (const int64_t child : args.tree.children(request, node)) {
      const bool is_new = tokens.insert(args.tree.candidates.integer(request, child)).second;
      if (depth < args.tree.steps && (is_new || !distinct_only)) tried.push_back(child);
    }
    const TreeRule rule(args, request, node, tried);
    StepLaw law = law_of_target(rule.p);
    std::vector<double> boundaries;
    for (const TreeRule::Child& child : rule.children) {
      if (child.boundary < 2) law.rounding += 2 * boundary_slack(args, rule, std::ssize(boundaries));
      boundaries.push_back(child.boundary);
    }
    double rejected = 0;
    integrate(boundaries, [&](double coin, double length) {
      const TreeRule::Child* child = rule.accepted(coin);
      if (child == nullptr) {
        rejected += length;
      } else if (!law.accepted.empty() && law.accepted.back().next == child->node) {
        law.accepted.back().probability += length;
      } else {
        law.accepted.push_back({child->token, child->node, length});
      }
    });
    add_final_token(law, rule.after_rejection(), rejected);
    return law;
  };
}

Law chain_law(const VerifyChainArgs& args, int64_t request, bool drafting) {
  return [&args, request, drafting](int64_t position, int64_t /*depth*/) {
    const ChainRule rule(args, request, position);
    StepLaw law = law_of_target(rule.p);
    const bool has_draft = position < args.drafts(request);
    double rejected = has_draft ? 0 : 1;
    const auto try_draft = [&](int64_t draft, double chance) {
      integrate({rule.q[draft] > 0 ? rule.p[draft] / rule.q[draft] : 0}, [&](double coin, double length) {
        if (rule.accepts(draft, coin)) {
          law.accepted.push_back({draft, position + 1, chance * length});
        } else {
          rejected += chance * length;
        }
      });
    };
    if (has_draft && drafting) {
      const WeightedSampler drafts(rule.q);
      for (int64_t x = 0; x < args.vocab(); ++x) {
        if (rule.q[x] > 0) try_draft(x, rule.q[x] / drafts.total());
      }
      law.rounding += 2 * draw_slack(drafts) / drafts.total() + kCoinGrid;
    } else if (has_draft) {
      try_draft(args.draft_tokens->integer(request, position), 1);
    }
    law.rounding += 8 * kEps;  // of u * q against p
    add_final_token(law, rule.after_rejection(), rejected);
    return law;
  };
}

}  // namespace attncheck::reference
