// What the probed weights show: with q = 0 how often each key counts, and with a small q each key's logit.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/error.h"
#include "harness/diagnose/index_maps.h"
#include "harness/diagnose/patterns.h"
#include "harness/ops/attention/hypotheses/weight_probe.h"

namespace attncheck {
namespace {

using Keys = std::vector<int64_t>;

constexpr double kCountSlack = 0.1;  // of a weight: two roundings to bf16, and one to FP8
constexpr double kMostRepeats = 4;   // a key that weighs more is a split with the wrong weight

constexpr const char* kUneven =
    "tiles or splits are weighed by factors of their own, as after a wrong merge or rescaling";

// How a row's counts differ from the right ones.
struct Tally {
  const ProbedRow* row;
  Keys visible;
  Keys dropped;
  Keys repeated;
  Keys unmasked;                  // hidden, yet counted in full
  Keys capped;                    // hidden, yet weighed as with a logit of minus the softcap
  Keys uneven;                    // weighed by no whole number
  std::vector<KeyGroup> foreign;  // weighed, though no key of the request
  double valueless = 0;           // keys that are in the denominator alone
  double total = 0;               // the denominator, in keys

  bool is_right() const {
    return dropped.empty() && repeated.empty() && unmasked.empty() && capped.empty() && uneven.empty() &&
           foreign.empty() && valueless == 0;
  }
};

// Of a request's keys. Those outside the row's range have -inf.
std::vector<double> biases_of(const Weighing& w, const ProbedRow& row) {
  std::vector<double> biases(w.group_of_key.size(), -kInfinity);
  const auto [begin, end] = w.head->range(row.index);
  if (end > begin) w.head->bias(row.index, begin, std::span(biases).subspan(begin, end - begin));
  return biases;
}

Tally tally_of(const Weighing& w, const ProbedRow& row) {
  Tally t{&row};
  std::vector<double> wanted(w.groups.size());
  const std::vector<double> biases = biases_of(w, row);
  for (int64_t j = 0; j < std::ssize(biases); ++j) {
    if (biases[j] <= reference::kHidingBias) continue;
    t.visible.push_back(j);
    ++wanted[w.group_of_key[j]];
  }
  if (t.visible.empty() && std::ranges::any_of(biases, [](double b) { return b > -kInfinity; })) return t;

  // The weight of one key is the least that a visible key has, or else an even share.
  const double sum = std::accumulate(row.weights.begin(), row.weights.end(), 0.0);
  double unit = kInfinity;
  for (size_t g = 0; g < wanted.size(); ++g) {
    if (wanted[g] > 0 && row.weights[g] > 0) unit = std::min(unit, row.weights[g] / wanted[g]);
  }
  const bool has_own = unit < kInfinity;
  if (!has_own) unit = sum > 0 ? std::ranges::max(row.weights) : 1;
  for (size_t g = 0; g < wanted.size(); ++g) {
    const double count = row.weights[g] / unit;
    const double whole = std::round(count);
    const int64_t j = w.groups[g].index;
    if (std::abs(count - wanted[g]) <= kCountSlack * std::max(wanted[g], 0.1)) continue;
    if (w.groups[g].kind != KeyGroup::Kind::own) {
      t.foreign.push_back(w.groups[g]);
    } else if (wanted[g] == 0 && w.head->softcap > 0 &&
               std::abs(std::log(count) + w.head->softcap) < kCountSlack) {
      t.capped.push_back(j);
    } else if (!(std::abs(count - whole) <= kCountSlack * whole) ||
               whole > kMostRepeats * std::max(wanted[g], 1.0)) {
      t.uneven.push_back(j);
    } else {
      (whole < wanted[g] ? t.dropped : wanted[g] > 0 ? t.repeated : t.unmasked).push_back(j);
    }
  }
  t.total = 1 / unit;
  if (has_own && sum < 1 - 0x1p-6) t.valueless = (1 - sum) / unit;
  return t;
}

// "keys 3 to 7 and 2 more"
std::string keys_text(const Keys& keys) {
  int64_t run = 1;
  while (run < std::ssize(keys) && keys[run] == keys[0] + run) ++run;
  return (run == 1 ? fmt::format("key {}", keys[0]) : fmt::format("keys {} to {}", keys[0], keys[run - 1])) +
         (run < std::ssize(keys) ? fmt::format(" and {} more", std::ssize(keys) - run) : "");
}

class KeyCounts {
 public:
  KeyCounts(HypothesisTester& tester, const Weighing& weighing)
      : tester_(tester), w_(weighing), keys_(std::ssize(weighing.group_of_key)) {
    for (const ProbedRow& row : w_.rows) {
      if (Tally tally = tally_of(w_, row); !tally.is_right()) wrong_.push_back(std::move(tally));
    }
  }

  // The worst row of the failure must be among those that the probe finds wrong.
  bool are_wrong() const { return !wrong_.empty() && wrong_[0].row == w_.rows.data(); }
  bool are_right() const { return wrong_.empty(); }

  void state_patterns() const {
    const Tally& t = wrong_[0];
    if (!t.uneven.empty()) {
      claim(cause::kUnevenWeights, kUneven, "weighs " + keys_text(t.uneven) + " more than others",
            Evidence::fitted);
    } else if (!t.foreign.empty()) {
      foreign_keys();
    } else if (!t.capped.empty()) {
      claim(cause::kSoftcap, kCappedMask, "sees " + keys_text(t.capped));
    } else if (!t.dropped.empty() && !t.repeated.empty()) {
      claim(cause::kWrongKeys, kOtherKeys,
            fmt::format("reads {} in place of {}", keys_text(t.repeated), keys_text(t.dropped)));
    } else if (!t.unmasked.empty()) {
      unmasked_keys();
    } else if (!t.dropped.empty()) {
      dropped_keys();
    } else if (!t.repeated.empty()) {
      claim(cause::kKeysRepeated, "keys count more than once", "repeats " + keys_text(t.repeated));
      claim(cause::kUnevenWeights, kUneven, "weighs " + keys_text(t.repeated) + " more than others",
            Evidence::fitted);
    } else {
      valueless_keys();
    }
  }

 private:
  static constexpr const char* kOtherKeys = "keys are read from the wrong slots";
  static constexpr const char* kOtherMask = "rows see other keys than the mask says";
  static constexpr const char* kCappedMask =
      "the softcap is applied after the mask, so that hidden keys get a weight";

  void claim(cause::Name cause, const std::string& words, const std::string& of_row,
             Evidence evidence = Evidence::partial) const {
    tester_.accept({cause, words, wrong_[0].row->name + " " + of_row, evidence}, Strength::strong);
  }

  bool in_every_row(const std::function<bool(const Tally&)>& test) const {
    return std::ranges::all_of(wrong_, test);
  }

  bool has_window() const {
    const Params& params = tester_.c().params;
    return std::ranges::any_of(Names{"window_left", "window_right"}, [&](const std::string& name) {
      return params.contains(name) && as_integer(params.at(name)) >= 0;
    });
  }
  bool is_causal() const {  // an operation with requests and no such parameter always is
    const Case& c = tester_.c();
    return c.params.contains("causal") ? c.params.at("causal") == Value(true)
                                       : c.inputs.contains("cu_seqlens_q");
  }
  bool has_mask() const {
    return tester_.c().inputs.contains("custom_mask") || tester_.c().inputs.contains("bias");
  }

  std::vector<std::pair<std::string, int64_t>> tiles() const {
    std::vector<std::pair<std::string, int64_t>> all;
    if (w_.store.page_size > 1) all.emplace_back("page", w_.store.page_size);
    for (int64_t size = 2048; size > 1; size /= 2) all.emplace_back(fmt::format("tile of {}", size), size);
    return all;
  }

  void foreign_keys() const {
    using enum KeyGroup::Kind;
    const Tally& t = wrong_[0];
    const KeyGroup& first = t.foreign[0];
    const auto are_all = [&](KeyGroup::Kind kind) {
      return std::ranges::all_of(t.foreign, [&](const KeyGroup& group) { return group.kind == kind; });
    };
    const std::string source = first.kind == other_head ? fmt::format("KV head {}", first.index)
                               : first.kind == unused
                                   ? "unused slots"
                                   : fmt::format("those of {} {}", w_.store.problem.unit, first.index);
    if (t.dropped.empty()) {
      const std::string of_row = fmt::format("weighs {} besides its own keys", source);
      if (!are_all(other_head))
        claim(cause::kExtraKeys, "slots outside a row's keys join its softmax", of_row);
    } else if (are_all(other_head)) {
      claim(cause::kKvHead, "a query head reads the wrong KV head",
            fmt::format("reads {}, not {}", source, w_.kv_head));
    } else {
      const std::string of_row = fmt::format("reads {} in place of {}", source, keys_text(t.dropped));
      if (are_all(other_request))
        claim(cause::kWrongKeys, fmt::format("one {} reads the keys of another", w_.store.problem.unit),
              of_row);
      claim(cause::kWrongKeys, kOtherKeys, of_row);
    }
  }

  void unmasked_keys() const {
    const Tally& t = wrong_[0];
    const std::string of_row = "also sees " + keys_text(t.unmasked) +
                               (t.dropped.empty() ? "" : ", and misses " + keys_text(t.dropped));
    // With no visible key to compare them with, any equal logits give the same weights.
    if (t.visible.empty() && w_.head->softcap > 0) claim(cause::kSoftcap, kCappedMask, of_row);
    if (has_mask()) claim(cause::kMask, kOtherMask, of_row, Evidence::exact);
    const auto is_ahead = [](const Tally& each) {
      return each.dropped.empty() &&
             (each.unmasked.empty() || each.visible.empty() || each.unmasked[0] > each.visible.back());
    };
    const auto is_shifted = [](const Tally& each) { return !each.dropped.empty(); };
    if (has_mask()) return;
    if (is_causal() && in_every_row(is_ahead)) {
      for (const auto& [name, size] : tiles()) {
        const int64_t tile = size;
        const auto fills_tile = [&](const Tally& each) {
          return !each.unmasked.empty() &&
                 each.unmasked.back() == std::min(round_up(each.unmasked[0], tile), keys_) - 1;
        };
        if (in_every_row(fills_tile))
          claim(cause::kCausalOffset, "the causal mask is applied only to a whole " + name, of_row);
      }
      claim(cause::kCausalOffset, "queries see keys that come after them", of_row);
    } else if (has_window()) {
      claim(cause::kWindow, "queries see keys outside their window", of_row);
    } else if (in_every_row(is_shifted)) {
      claim(cause::kWrongKeys, kOtherKeys, of_row);
    }
  }

  void dropped_keys() const {
    const Tally& t = wrong_[0];
    const std::string of_row = fmt::format("misses {} of its {}", keys_text(t.dropped), keys_);
    const auto rule = [&](const std::string& words, const std::function<bool(int64_t)>& is_dropped) {
      const auto follows = [&](const Tally& each) {
        Keys chosen;
        std::ranges::copy_if(each.visible, std::back_inserter(chosen), is_dropped);
        return chosen == each.dropped;
      };
      if (in_every_row(follows)) claim(cause::kKeysDropped, words, of_row);
    };
    const auto is_start = [](const Tally& each) {
      return !each.dropped.empty() && each.visible[0] > 0 &&
             std::ranges::mismatch(each.dropped, each.visible).in1 == each.dropped.end();
    };
    if (has_window() && !has_mask() && in_every_row(is_start))
      claim(cause::kWindow, "the oldest keys of the window are left out", of_row, Evidence::exact);
    for (const int64_t end : tiles_below(keys_))
      rule(fmt::format("keys from {} on are left out", end), [&](int64_t j) { return j >= end; });
    for (const auto& [name, size] : tiles()) {
      const int64_t tile = size;
      rule(fmt::format("the last, partial {} is left out", name),
           [&](int64_t j) { return j >= keys_ / tile * tile; });
      rule(fmt::format("the last {} is left out", name),
           [&](int64_t j) { return j / tile == (keys_ - 1) / tile; });
      rule(fmt::format("the first {} is left out", name), [&](int64_t j) { return j < tile; });
      rule(fmt::format("the last key of each {} is left out", name),
           [&](int64_t j) { return j % tile == tile - 1; });
      rule(fmt::format("the first key of each {} is left out", name),
           [&](int64_t j) { return j % tile == 0; });
    }
    const auto is_end = [](const Tally& each) {
      return !each.dropped.empty() && each.dropped.back() == each.visible.back();
    };
    const bool is_all = t.dropped == t.visible;  // zeros have other causes too
    // A key that another query weighs has been loaded, so a mask hides it from this one.
    const auto weighs_it = [&](const ProbedRow& row) {
      return row.head == t.row->head && row.weights[w_.group_of_key[t.dropped[0]]] > 0;
    };
    if (std::ranges::any_of(w_.rows, weighs_it) && !is_all && !has_window()) {
      if (has_mask()) {
        claim(cause::kMask, kOtherMask, of_row, Evidence::exact);
      } else if (is_causal() && in_every_row(is_end)) {
        claim(cause::kCausalOffset, "the causal mask ends too early for some queries", of_row,
              Evidence::exact);
      }
    }
    if (in_every_row(is_end) && !is_all) claim(cause::kKeysDropped, "a row's last keys are left out", of_row);
    claim(cause::kKeysDropped, "keys are left out", of_row,
          is_all ? Evidence::circumstantial : Evidence::partial);
  }

  // An output that is merely too small looks the same. So the LSE must show them too, or they must fill a
  // tile.
  void valueless_keys() const {
    const Tally& t = wrong_[0];
    const std::string of_row =
        fmt::format("has the weight of {:.3g} more keys in its denominator", t.valueless);
    for (const auto& [name, size] : tiles()) {
      const auto padding = static_cast<double>(round_up(keys_, size) - keys_);
      for (const double weight : std::set{1.0, std::exp(-w_.head->softcap)}) {
        if (std::abs(t.valueless - weight * padding) > std::max(t.total / 128, 0.05)) continue;
        claim(cause::kExtraKeys, fmt::format("the padding of the last {} joins the softmax", name), of_row);
      }
    }
    if (std::abs(t.row->lse - std::log(t.total)) < 0x1p-7)
      claim(cause::kExtraKeys, "keys without a value join the softmax", of_row, Evidence::fitted);
  }

  HypothesisTester& tester_;
  const Weighing& w_;
  int64_t keys_;
  std::vector<Tally> wrong_;
};

// The scores of a row's keys, visible or not, after the softcap.
std::vector<double> scores_of(const Weighing& w, const ProbedRow& row) {
  const reference::Head& head = *w.head;
  std::vector<double> q(head.head_dim);
  std::vector<double> k(head.head_dim);
  std::vector<double> scores;
  head.query(row.index, q.data());
  for (int64_t j = 0; j < std::ssize(w.group_of_key); ++j) {
    head.key(j, k.data());
    const double x = head.scale * std::inner_product(q.begin(), q.end(), k.begin(), 0.0);
    scores.push_back(head.softcap > 0 ? head.softcap * std::tanh(x / head.softcap) : x);
  }
  return scores;
}

// The logarithm of a weight is its logit, but for a constant of the row.
void state_logit_patterns(HypothesisTester& tester, const Weighing& w) {
  constexpr double kSlack = 0.03;   // two roundings to bf16, and some to spare
  constexpr int64_t kLeastRun = 8;  // keys in a tile or split, on average
  const ProbedRow& row = w.rows[0];
  const std::vector<double> scores = scores_of(w, row);
  const std::vector<double> biases = biases_of(w, row);
  const auto steps_under = [&](const std::function<int64_t(int64_t)>& from) {
    Keys steps;  // where the error of the logits changes
    std::optional<double> before;
    for (int64_t j = 0; j < std::ssize(scores); ++j) {
      const int64_t other = from(j);
      if (biases[j] <= reference::kHidingBias || other < 0 || other >= std::ssize(scores)) continue;
      const double error = std::log(row.weights[w.group_of_key[j]]) - scores[other];
      if (before && !(std::abs(error - *before) <= kSlack)) steps.push_back(j);
      before = error;
    }
    return steps;
  };
  const Keys steps = steps_under([](int64_t j) { return j; });
  if (steps.empty()) return;
  for (const IndexMap& map : IndexMaps(tester).of_axis(std::ssize(scores))) {
    if (scores.size() < 4 || !steps_under(map.from).empty() || map.words == "0" || map.words == "last")
      continue;
    tester.accept({cause::kWrongKeys, fmt::format("key i is scored with the K of key {}", map.words),
                   "its V is right", Evidence::partial},
                  Strength::strong);
  }
  const auto is_apart = [](int64_t a, int64_t b) { return b - a < kLeastRun; };
  if (steps[0] < kLeastRun || std::ranges::adjacent_find(steps, is_apart) != steps.end()) return;
  tester.accept({cause::kUnevenWeights, kUneven,
                 fmt::format("in {}, the factor changes at key {}", row.name, steps[0]), Evidence::fitted},
                Strength::fair);
}

// A power of two that brings the worst row's scores within 2 of 0, so that no weight vanishes.
double moderate_factor(const HypothesisTester& tester, const Weighing& w) {
  const Tensor& q = tester.c().inputs.at("q");
  const int64_t token = w.head->output_row(w.rows[0].index) / w.store.problem.heads;
  std::vector<double> query(w.head->head_dim);
  std::vector<double> k(w.head->head_dim);
  q.read_row(q.at(token, w.rows[0].head), query.data());
  double largest = 0;
  for (int64_t j = 0; j < std::ssize(w.group_of_key); ++j) {
    w.head->key(j, k.data());
    largest = std::max(
        largest, std::abs(w.head->scale * std::inner_product(query.begin(), query.end(), k.begin(), 0.0)));
  }
  return largest > 2 ? std::exp2(std::floor(std::log2(2 / largest))) : 1;
}

}  // namespace

void probe_keys(HypothesisTester& tester, const StoreOf& store_of) {
  const std::optional<Weighing> counted = weigh_keys(tester, store_of, 0);
  if (!counted) return;
  const KeyCounts counts(tester, *counted);
  if (counts.are_wrong()) counts.state_patterns();
  if (!counts.are_right()) return;
  tester.rule_out(cause::kKeysDropped);
  tester.rule_out(cause::kKeysRepeated);
  if (!counted->store.is_apart) return;
  // Without an LSE, equal keys would also hide a wrong scale.
  if (tester.c().actual.contains("lse")) {
    for (const char* name : {"k_cache", "k"}) alike_pages(tester, name);
  }
  if (is_fp8(tester.c().inputs.at("q").dtype)) return;  // its weights may be too coarse
  if (const std::optional<Weighing> scored = weigh_keys(tester, store_of, moderate_factor(tester, *counted)))
    state_logit_patterns(tester, *scored);
}

}  // namespace attncheck
