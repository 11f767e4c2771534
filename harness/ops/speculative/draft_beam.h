// EAGLE's drafting of one request, which is where `build_tree`'s inputs come from. Each step gives the K best
// nodes of the last step K children each; at the end, the best of all these candidates are selected.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

namespace attncheck {

class DraftBeam {
 public:
  struct Candidate {
    int64_t token = 0;
    double score = 0;     // a log-probability: given its parent when proposed, and then of its whole path
    int64_t parent = -1;  // the root is -1
  };

  // The K children of a candidate, or of the root.
  using Propose = std::function<std::vector<Candidate>(const DraftBeam&, int64_t parent)>;

  DraftBeam(int64_t topk, int64_t steps, const Propose& propose) {
    std::vector<int64_t> frontier{-1};
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t first = std::ssize(candidates_);
      for (const int64_t parent : frontier) {
        parent_list_.push_back(parent);
        const double score = parent < 0 ? 0 : candidates_[parent].score;
        for (const Candidate& child : propose(*this, parent))
          candidates_.push_back({child.token, score + child.score, parent});
      }
      frontier = best(first, topk);
    }
  }

  static int64_t capacity(int64_t topk, int64_t steps) { return 1 + topk + (steps - 1) * topk * topk; }

  const Candidate& operator[](int64_t id) const { return candidates_[id]; }
  const std::vector<int64_t>& parent_list() const { return parent_list_; }

  // No candidate beats its parent, so the parents of those selected are selected too.
  std::vector<int64_t> selected_index(int64_t nodes) const {
    std::vector<int64_t> ids = best(0, nodes - 1);
    std::sort(ids.begin(), ids.end());
    return ids;
  }

 private:
  // Of the candidates from `first` on. The earlier wins a tie.
  std::vector<int64_t> best(int64_t first, int64_t count) const {
    std::vector<int64_t> ids(candidates_.size() - first);
    std::iota(ids.begin(), ids.end(), first);
    std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int64_t a, int64_t b) {
      return std::pair(-candidates_[a].score, a) < std::pair(-candidates_[b].score, b);
    });
    ids.resize(count);
    return ids;
  }

  std::vector<Candidate> candidates_;
  std::vector<int64_t> parent_list_;
};

}  // namespace attncheck
