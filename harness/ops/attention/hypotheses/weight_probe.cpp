#include "harness/ops/attention/hypotheses/weight_probe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "harness/diagnose/index_maps.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

// In all calls of one probe. The second counts stored numbers, and pairs of a row and a key.
constexpr int64_t kMostProbeCalls = 300;
constexpr int64_t kMostProbeWork = 10'000'000;
constexpr int64_t kMostProbedRows = 512;

// The shapes, tables and features stay, since one of them triggers the bug. A softcap of 1 lets a key show
// that was masked before the cap was applied.
Case with_plain_logits(Case c, const Contract& contract, double q_factor) {
  constexpr double kNoSink = -60;
  for (auto& [name, input] : c.inputs) {
    const std::string& own = name;
    const auto plain = [&](double x, int64_t /*i*/) {
      if (!std::isfinite(x)) return x;
      if (is_descale(own)) return 1.0;
      if (own == "sinks") return kNoSink;
      if (own == "bias") return x > reference::kHidingBias ? 0 : x;
      return own.starts_with('q') ? q_factor * x : 0;
    };
    const bool is_in_logits =
        is_descale(name) ||
        contains({"q", "q_nope", "q_rope", "alibi_slopes", "sinks", "bias", "lses"}, name);
    input = is_in_logits ? mapped(input, plain) : input.clone();
  }
  const auto softcap = c.params.find("softcap");
  if (q_factor == 0 && softcap != c.params.end() && as_real(softcap->second) > 0 &&
      contract.supports.allows("softcap", 1.0))
    softcap->second = 1.0;
  return c;
}

class WeightProbe {
 public:
  WeightProbe(HypothesisTester& tester, const StoreOf& store_of, double q_factor)
      : tester_(tester),
        probe_(with_plain_logits(tester.c(), tester.contract(), q_factor)),
        w_{store_of(probe_)} {}

  std::optional<Weighing> run() {
    if (!find_rows()) return std::nullopt;
    const int64_t width = w_.store.tensors[0].shape[3];
    int64_t work = w_.store.problem.tokens * w_.store.problem.heads * std::ssize(own_places());
    for (const Tensor& tensor : w_.store.tensors) work += tensor.numel();
    if (work * (1 + std::ssize(own_places()) / width) <= kMostProbeWork) form_groups();
    const int64_t calls = 2 + ceil_div(std::ssize(w_.groups), width);
    if (w_.groups.empty() || calls > kMostProbeCalls || calls * work > kMostProbeWork) {
      tester_.abstain();
      return std::nullopt;
    }
    if (!adds_nothing() || !keeps_channels_apart(width)) return std::nullopt;
    for (int64_t first = 0; first < std::ssize(w_.groups); first += width) {
      if (!weigh(first, std::min(width, std::ssize(w_.groups) - first))) return std::nullopt;
    }
    return std::move(w_);
  }

 private:
  const std::vector<ValueStore::Place>& own_places() const { return w_.store.requests[w_.head->request]; }

  bool find_rows() {
    const ErrorMap* map = tester_.verdict().map.get();
    if (map == nullptr || map->output != "out" || map->cells.empty()) return false;
    const int64_t worst = std::ranges::max_element(map->cells) - map->cells.begin();
    const reference::Problem& problem = w_.store.problem;
    const auto add = [&](int64_t row) {
      const int64_t place = w_.head->output_row(row);
      w_.rows.push_back(
          {row, place % problem.heads, problem.axes.row_name(place / problem.heads, place % problem.heads)});
    };
    for (const auto& part : problem.parts) {
      for (int64_t row = 0; row < part->rows; ++row) {
        if (part->output_row(row) != worst) continue;
        w_.head = part.get();
        add(row);
        for (int64_t other = 0; other < std::min(part->rows, kMostProbedRows); ++other) {
          if (other != row) add(other);
        }
        w_.kv_head = w_.rows[0].head / (problem.heads / w_.store.tensors[0].shape[2]);
        return true;
      }
    }
    return false;
  }

  int64_t new_group(KeyGroup::Kind kind, int64_t index) {
    w_.groups.push_back({kind, index});
    members_.emplace_back();
    return std::ssize(w_.groups) - 1;
  }

  // Each stored value joins the first group that has a claim to it.
  void form_groups() {
    using enum KeyGroup::Kind;
    std::map<std::byte*, int64_t> group_of;
    std::map<std::pair<KeyGroup::Kind, int64_t>, int64_t> known;
    const auto join = [&](const ValueStore::Place& place, int64_t head, KeyGroup::Kind kind, int64_t index) {
      if (place.page < 0) return int64_t{-1};
      std::byte* row = w_.store.tensors[place.tensor].at(place.page, place.offset, head);
      if (group_of.contains(row)) return group_of.at(row);
      if (!known.contains({kind, index})) known[{kind, index}] = new_group(kind, index);
      const int64_t group = group_of[row] = known.at({kind, index});
      members_[group].push_back(row);
      return group;
    };
    const int64_t heads = w_.store.tensors[0].shape[2];
    for (int64_t j = 0; j < std::ssize(own_places()); ++j) {
      w_.group_of_key.push_back(join(own_places()[j], w_.kv_head, own, j));
      for (int64_t head = 0; head < heads; ++head) join(own_places()[j], head, other_head, head);
    }
    for (int64_t b = 0; b < std::ssize(w_.store.requests); ++b) {
      for (const ValueStore::Place& place : w_.store.requests[b]) join(place, w_.kv_head, other_request, b);
    }
    for (size_t n = 0; n < w_.store.tensors.size(); ++n) {
      const Shape& shape = w_.store.tensors[n].shape;
      for (int64_t i = 0; i < shape[0] * shape[1] * heads; ++i)
        join({n, i / heads / shape[1], i / heads % shape[1]}, i % heads, unused, 0);
    }
  }

  std::optional<Tensors> call() const {
    const std::optional<Tensors> outputs = tester_.rerunner().outputs_of(probe_);
    if (!outputs) return std::nullopt;
    return tester_.rerunner().operation().defined_outputs(probe_, tester_.contract(), *outputs);
  }

  double read(const Tensor& output, const ProbedRow& row, int64_t channel) const {
    const int64_t token = w_.head->output_row(row.index) / w_.store.problem.heads;
    return output.rank() == 2 ? output.real(token, row.head) : output.real(token, row.head, channel);
  }

  // What a kernel adds to its output would read as a weight of every key.
  bool adds_nothing() {
    for (const Tensor& tensor : w_.store.tensors) tensor.fill(0);
    const std::optional<Tensors> outputs = call();
    return outputs && std::ranges::all_of(w_.rows, [&](const ProbedRow& row) {
             return read(outputs->at("out"), row, 0) == 0;
           });
  }

  // With the same value in every key, each row must be a multiple of that value.
  bool keeps_channels_apart(int64_t width) {
    const auto code = [](int64_t channel) { return static_cast<double>(1 + channel % 7); };
    for (const Tensor& tensor : w_.store.tensors) {
      for (int64_t c = 0; c < width; ++c) tensor.slice(3, c, c + 1).fill(code(c));
    }
    const std::optional<Tensors> outputs = call();
    if (!outputs) return false;
    const double unit = tester_.contract().conventions.lse_base == LseBase::two ? std::numbers::ln2 : 1;
    for (ProbedRow& row : w_.rows) {
      row.lse = outputs->contains("lse") ? unit * read(outputs->at("lse"), row, 0) : kNaN;
      const double total = read(outputs->at("out"), row, 0);
      for (int64_t c = 0; c < width; ++c) {
        if (!(std::abs(read(outputs->at("out"), row, c) / code(c) - total) <= std::abs(total) / 16))
          return false;
      }
    }
    return true;
  }

  bool weigh(int64_t first, int64_t count) {
    const Tensor& any = w_.store.tensors[0];
    for (const Tensor& tensor : w_.store.tensors) tensor.fill(0);
    for (int64_t c = 0; c < count; ++c) {
      for (std::byte* row : members_[first + c]) any.write(row + c * size_of(any.dtype), 1);
    }
    const std::optional<Tensors> outputs = call();
    if (!outputs) return false;
    for (ProbedRow& row : w_.rows) {
      for (int64_t c = 0; c < count; ++c) row.weights.push_back(read(outputs->at("out"), row, c));
    }
    return true;
  }

  HypothesisTester& tester_;
  Case probe_;
  Weighing w_;
  std::vector<std::vector<std::byte*>> members_;  // of each group: the rows of V
};

}  // namespace

std::optional<Weighing> weigh_keys(HypothesisTester& tester, const StoreOf& store_of, double q_factor) {
  if (!tester.rerunner().has_kernel()) return std::nullopt;
  return WeightProbe(tester, store_of, q_factor).run();
}

}  // namespace attncheck
