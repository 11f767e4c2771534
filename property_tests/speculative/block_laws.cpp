// Block verification is lossless, and no shorter than the token rule. Nothing is sampled: one batch holds
// each sequence of drafts with each interval of each coin, and a request counts for the chance of those.
#include <algorithm>
#include <map>

#include "core/keyed_random.h"
#include "property_tests/speculative/acceptance_cases.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

using Sequence = std::vector<int64_t>;

constexpr int64_t kTinyVocab = 3;
constexpr int64_t kBlockSteps = 3;

// How a group of requests gets its n drafts.
struct DraftGroup {
  int64_t drafts;
  bool is_cut;     // by a draft of -1, and not by draft_lens
  bool has_bonus;  // which is drawn from the target
};

// Two language models. Their rows are in eighths, and depend on the whole prefix.
struct ModelPair {
  KeyedRandom random;
  bool is_one_hot;

  Numbers p(const Sequence& prefix) const { return row(random("p"), prefix, 8); }
  Numbers q(const Sequence& prefix) const { return row(random("q"), prefix, is_one_hot ? 1 : 8); }

  static Numbers row(KeyedRandom key, const Sequence& prefix, int parts) {
    for (const int64_t token : prefix) key = key[token];
    Numbers chances(kTinyVocab);
    for (int i = 0; i < parts; ++i) chances[key("part")[i].below(kTinyVocab)] += 1.0 / parts;
    return chances;
  }
};

// Calls visit(sequence, chance) for each way to continue `prefix` to this length.
void continue_to(size_t length, const Sequence& prefix, double chance,
                 const std::function<Numbers(const Sequence&)>& model,
                 const std::function<void(const Sequence&, double)>& visit) {
  if (prefix.size() == length) return visit(prefix, chance);
  const Numbers row = model(prefix);
  for (int64_t x = 0; x < kTinyVocab; ++x) {
    Sequence longer = prefix;
    longer.push_back(x);
    if (row[x] > 0) continue_to(length, longer, chance * row[x], model, visit);
  }
}

class Enumeration {
 public:
  // Each coin lies at the share `place` of its interval. Losslessness does not assume that these intervals
  // are the rule's: with other boundaries, some `place` would show a bias.
  Enumeration(const ModelPair& models, const std::vector<DraftGroup>& groups, std::string rule, double place)
      : models_(models), groups_(groups), rule_(std::move(rule)), place_(place) {
    for (size_t group = 0; group < groups.size(); ++group) {
      continue_to(
          groups[group].drafts, {}, 1, [&](const Sequence& prefix) { return models.q(prefix); },
          [&](const Sequence& drafts, double chance) { add_drafts(group, drafts, chance); });
    }
  }

  // Expects each group's tokens, continued by the target, to follow the target. Returns their mean lengths.
  Numbers expect_lossless(KernelUnderTest& subject) const {
    const Tensors out = subject.outputs(batch());
    const auto target = [&](const Sequence& prefix) { return models_.p(prefix); };
    std::map<std::pair<size_t, Sequence>, double> emitted;
    Numbers lengths(groups_.size());
    for (size_t b = 0; b < requests_.size(); ++b) {
      Sequence tokens(out.at("accept_length").integer(b) + 1);
      for (size_t s = 0; s < tokens.size(); ++s) tokens[s] = out.at("tokens").integer(b, s);
      emitted[{requests_[b].first, tokens}] += requests_[b].second;
      lengths[requests_[b].first] += requests_[b].second * out.at("accept_length").real(b);
    }
    std::map<std::pair<size_t, Sequence>, double> excess;
    for (const auto& entry : emitted) {
      continue_to(
          kBlockSteps + 1, entry.first.second, entry.second, target,
          [&](const Sequence& whole, double chance) { excess[{entry.first.first, whole}] += chance; });
    }
    for (size_t group = 0; group < groups_.size(); ++group) {
      continue_to(kBlockSteps + 1, {}, 1, target,
                  [&](const Sequence& whole, double chance) { excess[{group, whole}] -= chance; });
    }
    for (const auto& [key, gap] : excess) EXPECT_NEAR(gap, 0, 1e-12) << rule_ << ", group " << key.first;
    return lengths;
  }

 private:
  void add_drafts(size_t group, const Sequence& drafts, double chance) {
    Numbers p;
    Numbers q;
    std::vector<Numbers> cuts;  // of each coin, and then of the final one
    Numbers final_cuts;
    double ratio = 1;
    for (size_t i = 0; i <= drafts.size(); ++i) {
      const Sequence prefix(drafts.begin(), drafts.begin() + i);
      const bool is_last = i == drafts.size();
      const Numbers p_row = models_.p(prefix);
      const Numbers q_row = is_last ? Numbers(kTinyVocab) : models_.q(prefix);
      p.insert(p.end(), p_row.begin(), p_row.end());
      q.insert(q.end(), q_row.begin(), q_row.end());
      Numbers sums;
      double mass = 0;
      for (int64_t x = 0; x < kTinyVocab; ++x)
        sums.push_back(mass += std::max(ratio * p_row[x] - q_row[x], 0.0));
      for (const double sum : sums) final_cuts.push_back(mass > 0 ? sum / mass : 0);
      if (rule_ == "block" && i > 0) cuts.push_back({ratio == 1 ? 1 : mass / (mass + 1 - ratio)});
      if (is_last) break;
      const double next = std::min(ratio * p_row[drafts[i]] / q_row[drafts[i]], 1.0);
      if (rule_ == "block") {
        ratio = next;
      } else {
        cuts.push_back({next});
      }
    }
    cuts.push_back(final_cuts);
    const DraftGroup& how = groups_[group];
    const Numbers bonuses = how.has_bonus && !how.is_cut ? models_.p(drafts) : Numbers{1};
    if (how.has_bonus && !how.is_cut) p.resize(p.size() - kTinyVocab);
    for (size_t bonus = 0; bonus < bonuses.size(); ++bonus) {
      toss(cuts, {}, chance * bonuses[bonus], [&](const Numbers& coins, double weight) {
        requests_.emplace_back(group, weight);
        append("draft_tokens", {drafts.begin(), drafts.end()}, kBlockSteps, -1);
        append("target_probs", p, (kBlockSteps + 1) * kTinyVocab, kNaN);
        append("draft_probs", q, kBlockSteps * kTinyVocab, kNaN);
        append("coins", {coins.begin(), coins.end() - 1}, kBlockSteps, kNaN);
        columns_["final_coins"].push_back(coins.back());
        columns_["draft_lens"].push_back(static_cast<double>(how.is_cut ? kBlockSteps : how.drafts));
        columns_["bonus_tokens"].push_back(static_cast<double>(bonus));
      });
    }
  }

  void toss(const std::vector<Numbers>& cuts, const Numbers& coins, double chance,
            const std::function<void(const Numbers&, double)>& visit) const {
    if (chance == 0) return;
    if (coins.size() == cuts.size()) return visit(coins, chance);
    Numbers ends = cuts[coins.size()];
    ends.push_back(1);
    std::ranges::sort(ends);
    for (double from = 0; const double to : ends) {
      Numbers more = coins;
      more.push_back(from + place_ * (to - from));
      if (to - from > 1e-14) toss(cuts, more, chance * (to - from), visit);
      from = to;
    }
  }

  void append(const std::string& name, Numbers values, size_t size, double padding) {
    values.resize(size, padding);
    columns_[name].insert(columns_[name].end(), values.begin(), values.end());
  }

  Case batch() const {
    const int64_t size = std::ssize(requests_);
    Case c{"verify_chain", {{"rule", rule_}}};
    const auto add = [&](const char* name, DType dtype, const Shape& shape) {
      c.inputs[name] = tensor(dtype, shape, columns_.at(name));
    };
    add("draft_tokens", DType::i32, {size, kBlockSteps});
    add("target_probs", DType::f32, {size, kBlockSteps + 1, kTinyVocab});
    add("coins", DType::f32, {size, kBlockSteps});
    add("final_coins", DType::f32, {size});
    add("draft_lens", DType::i32, {size});
    if (!models_.is_one_hot) add("draft_probs", DType::f32, {size, kBlockSteps, kTinyVocab});
    if (groups_[0].has_bonus) add("bonus_tokens", DType::i32, {size});
    return c;
  }

  const ModelPair& models_;
  const std::vector<DraftGroup>& groups_;
  std::string rule_;
  double place_;
  std::vector<std::pair<size_t, double>> requests_;  // each one's group and chance
  std::map<std::string, Numbers> columns_;
};

TEST(LawsOfBlocks, TheyEmitTheTargetExactlyAndAcceptNoFewerDrafts) {
  KernelUnderTest subject("verify_chain");
  double gain = 0;
  for (int64_t i = 0; i < cases(6); ++i) {
    const ModelPair models{KeyedRandom(seed())[i], i % 3 == 2};
    std::vector<DraftGroup> groups;
    for (int64_t drafts = 0; drafts <= kBlockSteps; ++drafts) {
      groups.push_back({drafts, false, i % 2 == 1});
      if (drafts < kBlockSteps) groups.push_back({drafts, true, i % 2 == 1});
    }
    const Numbers by_tokens = Enumeration(models, groups, "token", 0.5).expect_lossless(subject);
    for (const double place : {0.02, 0.98}) {
      const Numbers by_blocks = Enumeration(models, groups, "block", place).expect_lossless(subject);
      for (size_t group = 0; group < groups.size(); ++group) {
        EXPECT_GE(by_blocks[group], by_tokens[group] - 1e-12);
        // With one draft or with fixed ones, no lossless rule does better than the token rule.
        if (models.is_one_hot || groups[group].drafts < 2) {
          EXPECT_NEAR(by_blocks[group], by_tokens[group], 1e-12);
        }
        gain = std::max(gain, by_blocks[group] - by_tokens[group]);
      }
    }
  }
  EXPECT_GT(gain, 0.01);
}

}  // namespace
}  // namespace attncheck::testing
