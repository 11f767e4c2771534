#include "harness/ops/attention/hypotheses/rounded_row.h"

#include <numbers>
#include <utility>

namespace attncheck {
namespace {

double log_sum(double a, double b) {
  const double top = std::max(a, b);
  return top == -kInfinity ? top : top + std::log1p(std::exp(-std::abs(a - b)));
}

double factor_of_query(const reference::Head& head, const OperandScheme& scheme) {
  if (scheme.query.step == 0) return 1;
  const double unit = scheme.in_base_2 ? std::numbers::log2e : 1;
  switch (scheme.query_factor) {
    case QueryFactor::scale: return unit * head.scale / head.key_scale;
    case QueryFactor::scale_and_k_descale: return unit * head.scale;
    case QueryFactor::root: return std::sqrt(std::abs(head.scale / head.key_scale));
    default: return 1;
  }
}

}  // namespace

RoundedRow::RoundedRow(const reference::Head& head, int64_t row) : head_(&head), sink_(head.sink(row)) {
  Numbers query(head.head_dim);
  head.query(row, query.data());
  query_.assign(query.begin(), query.end());
  const auto [begin, end] = head.range(row);
  Numbers biases(std::max<int64_t>(end - begin, 0));
  head.bias(row, begin, biases);
  Numbers key(head.head_dim);
  Numbers value(head.head_dim_v);
  SeenKeys seen;
  for (int64_t j = begin; j < end; ++j) {
    if (biases[j - begin] == -kInfinity) continue;
    head.key(j, key.data());
    head.value(j, value.data());
    seen.places.push_back(j);
    seen.biases.push_back(biases[j - begin]);
    seen.keys.insert(seen.keys.end(), key.begin(), key.end());
    seen.values.insert(seen.values.end(), value.begin(), value.end());
  }
  seen_ = std::make_shared<const SeenKeys>(std::move(seen));
}

RoundedRow RoundedRow::with_zero_query() const {
  RoundedRow other = *this;
  std::ranges::fill(other.query_, 0.0F);
  other.last_.reset();
  return other;
}

const RoundedRow::Operands& RoundedRow::operands(const OperandScheme& scheme) const {
  if (last_ && last_->scheme == scheme) return *last_;
  const reference::Head& head = *head_;
  const double query_factor = factor_of_query(head, scheme);
  const bool descales_keys = scheme.descales_first && scheme.keys.step > 0;
  const bool takes_root = scheme.query_factor == QueryFactor::root && scheme.keys.step > 0;
  const double key_factor = (descales_keys ? head.key_scale : 1) * (takes_root ? query_factor : 1);
  const double value_factor = scheme.descales_first && scheme.values.step > 0 ? head.value_scale : 1;

  const auto changes = [&](const Rounder& round) { return round.step > 0 || scheme.flush_below > 0; };
  Operands made{scheme, Numbers(keys()), {}, head.value_scale / value_factor};
  if (changes(scheme.values))
    made.values = rounded_products(seen_->values, value_factor, scheme.values, scheme.flush_below);
  const std::vector<float> query = rounded_products(query_, query_factor, scheme.query, scheme.flush_below);
  const Numbers q(query.begin(), query.end());
  std::vector<float> rounded_keys;
  if (changes(scheme.keys))
    rounded_keys = rounded_products(seen_->keys, key_factor, scheme.keys, scheme.flush_below);
  const std::vector<float>& k = changes(scheme.keys) ? rounded_keys : seen_->keys;
  const Rounder& round = scheme.logits;
  const double rest = head.scale / (query_factor * key_factor);
  for (int64_t i = 0; i < keys(); ++i) {
    double x = round(rest * scheme.dots(scheme.dot_accumulator.dot(q, &k[i * head.head_dim])));
    if (head.softcap > 0) x = head.softcap * std::tanh(x / head.softcap);
    made.logits[i] = x + seen_->biases[i];
    if (scheme.dots.step > 0) made.logits[i] = round(round(x) + round(seen_->biases[i]));
  }
  return last_.emplace(std::move(made));
}

// The seen keys `within`, cut wherever their places pass origin + size, origin + 2 size, and so on.
std::vector<KeyRange> RoundedRow::runs(KeyRange within, int64_t origin, int64_t size) const {
  const std::vector<int64_t>& places = seen_->places;
  std::vector<KeyRange> found;
  for (int64_t i = within.begin; i < within.end;) {
    const int64_t begin = i;
    const int64_t limit = origin + round_up(places[i] - origin + 1, size);
    while (i < within.end && places[i] < limit) ++i;
    found.push_back({begin, i});
  }
  return found;
}

// An online softmax, without the values' descale. A `known_lse` normalizes the weights from the start.
RoundedState RoundedRow::attend_split(const Scheme& scheme, KeyRange split, int64_t origin,
                                      double known_lse) const {
  const Operands& given = operands(scheme);
  std::vector<KeyRange> tiles = runs(split, origin, scheme.tile);
  if (scheme.backwards) std::ranges::reverse(tiles);
  const int64_t block = scheme.accumulator.rounder.step > 0 ? scheme.accumulator.block : kAllKeys;
  Numbers sums(width());
  Numbers emptied(width());
  Numbers weights;
  double top = known_lse;
  double total = 0;
  for (const KeyRange& tile : tiles) {
    const double highest =
        *std::max_element(given.logits.begin() + tile.begin, given.logits.begin() + tile.end);
    if (highest > top) {
      const double shrink = std::exp(top - highest);
      top = highest;
      total *= shrink;
      for (double& sum : emptied) sum *= shrink;
      for (double& sum : sums)
        sum = scheme.rounds_rescaled ? scheme.accumulator.rounder(sum * shrink) : sum * shrink;
    }
    for (const KeyRange& run : runs(tile, origin, block)) {
      weights.clear();
      for (int64_t i = run.begin; i < run.end; ++i) {
        const double weight = std::exp(given.logits[i] - top);
        const double stored =
            flushed_to_zero(weight * scheme.weight_scale, scheme.weights.step > 0 ? scheme.flush_below : 0);
        weights.push_back(scheme.weights(stored) / scheme.weight_scale);
        total += scheme.sums_rounded_weights ? weights.back() : weight;
      }
      scheme.accumulator.add(sums, weights, values_of(given) + run.begin * width());
    }
    for (int64_t c = 0; scheme.empties && c < width(); ++c) emptied[c] += std::exchange(sums[c], 0.0);
  }
  for (int64_t c = 0; c < width(); ++c) sums[c] = (sums[c] + emptied[c]) / total;
  return {std::move(sums), top + std::log(total)};
}

RoundedState RoundedRow::attend(const Scheme& scheme) const {
  const Operands& given = operands(scheme);
  double known_lse = -kInfinity;
  if (scheme.normalizes_first) {
    known_lse = sink_;
    for (const double logit : given.logits) known_lse = log_sum(known_lse, logit);
  }
  std::vector<KeyRange> splits = runs({0, keys()}, 0, scheme.split);
  if (scheme.splits_once && !splits.empty()) {
    splits.resize(std::min<size_t>(splits.size(), seen_->places[0] < scheme.split ? 2 : 1));
    splits.back().end = keys();
  }
  const double early_scale = scheme.descales_last ? 1 : given.value_scale;
  const double late_scale = scheme.descales_last ? given.value_scale : 1;
  RoundedState merged{Numbers(width()), sink_};
  for (const KeyRange& split : splits) {
    const int64_t origin = seen_->places[split.begin] / scheme.split * scheme.split;
    const RoundedState part = attend_split(scheme, split, origin, known_lse);
    const double lse = log_sum(merged.lse, part.lse);
    const double kept = std::exp(merged.lse - lse);
    const double added = std::exp(part.lse - lse) * late_scale;
    for (int64_t c = 0; c < width(); ++c)
      merged.out[c] = kept * merged.out[c] + added * scheme.partials(early_scale * part.out[c]);
    merged.lse = lse;
  }
  return merged;
}

double RoundedRow::heavy_keys() const {
  const Numbers& logits = operands({}).logits;
  if (logits.empty()) return 0;
  const double top = std::ranges::max(logits);
  double squares = 0;
  double fourths = 0;
  for (const double logit : logits) {
    squares += std::exp(2 * (logit - top));
    fourths += std::exp(4 * (logit - top));
  }
  return squares * squares / fourths;
}

void RoundedRow::for_each_split(const Scheme& scheme, int64_t least,
                                const std::function<void(int64_t, const Numbers&)>& visit) const {
  if (keys() == 0) return;
  const Operands& given = operands(scheme);
  const double top = std::max(sink_, std::ranges::max(given.logits));
  const int64_t first = seen_->places[0];
  const int64_t stride = width() + 1;  // the last channel sums the weights
  Numbers before((end() - first + 1) * stride);
  const auto sums_before = [&](int64_t place) {
    return &before[(std::clamp(place, first, end()) - first) * stride];
  };
  for (int64_t place = first, i = 0; place < end(); ++place) {
    double* next = sums_before(place + 1);
    std::copy_n(sums_before(place), stride, next);
    if (seen_->places[i] != place) continue;
    const double weight = std::exp(given.logits[i] - top);
    for (int64_t c = 0; c < width(); ++c) next[c] += weight * values_of(given)[i * width() + c];
    next[width()] += weight;
    ++i;
  }
  const double total = sums_before(end())[width()] + std::exp(sink_ - top);
  const Rounder round = scheme.partials;
  Numbers out(width());
  for (int64_t size = least; size < end(); ++size) {
    std::ranges::fill(out, 0.0);
    for (int64_t begin = first / size * size; begin < end(); begin += size) {
      const double* low = sums_before(begin);
      const double* high = sums_before(begin + size);
      const double mass = high[width()] - low[width()];
      if (mass <= 0) continue;
      const double factor = given.value_scale / mass;
      const double share = mass / total;
      for (size_t c = 0; c < out.size(); ++c) out[c] += share * round(factor * (high[c] - low[c]));
    }
    visit(size, out);
  }
}

}  // namespace attncheck
