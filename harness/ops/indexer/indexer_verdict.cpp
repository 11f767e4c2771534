// docs/internals/bounds/indexer.md derives the intervals.
#include "harness/ops/indexer/indexer_verdict.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "harness/judge/code_verdict.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/indexer/choice_verdict.h"
#include "harness/ops/indexer/projection_arithmetic.h"
#include "harness/ops/indexer/quantized_row.h"
#include "reference/indexer/index_logits.h"
#include "reference/indexer/indexer.h"

namespace attncheck {
namespace {

using reference::row_of;

// An engine's block table is as wide as its longest context may get, and T times that is gigabytes of logits.
IndexerArgs without_spare_columns(IndexerArgs args) {
  int64_t longest = 0;
  for (const KeyWindow& window : args.windows()) longest = std::max(longest, window.end);
  Tensor& table = args.requests.paging.table;
  table = table.slice(1, 0, ceil_div(longest, args.page_size()));
  return args;
}

std::optional<reference::QueryNoise> room_for_noise(const IndexerArgs& args, const Tensors& actual) {
  if (args.is_keys_only() || actual.contains("q_codes")) return std::nullopt;
  return reference::QueryNoise::zeros(args.project);
}

class Chain {
 public:
  Chain(const IndexerArgs& args, const Contract& contract, const Tensors& actual)
      : args_(args),
        contract_(contract),
        actual_(actual),
        windows_(args.windows()),
        to_bf16_(contract.arithmetic_for(args.project.q_latent.dtype, DType::bf16).out),
        noise_(room_for_noise(args, actual)),
        projected_(reference::projection_stage(args, projection_arithmetic(args.project, contract),
                                               noise_ ? &*noise_ : nullptr)),
        q_(reference::Bounded::zeros(projected_.q.value.shape)),
        weights_(reference::Bounded::zeros(projected_.gate.value.shape)),
        q_units_(Tensor::full(DType::f64, projected_.gate.value.shape, 1)) {}

  Verdict judge() const {
    Verdict cache = judge_cache();
    if (cache.failed()) return cache;
    Verdict choice = judge_rows();
    return choice.outcome == Outcome::pass && cache.outcome == Outcome::weak ? cache : choice;
  }

 private:
  const Tensor* given(std::string_view name) const {
    const auto found = actual_.find(name);
    return found == actual_.end() ? nullptr : &found->second;
  }

  Verdict judge_cache() const {
    const KeyPages before = args_.keys_in(args_.cache);
    const KeyPages after = args_.keys_in(actual_.at("cache"));
    std::map<int64_t, bool> decided;  // of each request that stores a key
    for (const SlotMapping::Store& store : args_.mapping.stores()) {
      const Slot slot{store.slot / args_.page_size(), store.slot % args_.page_size()};
      QuantizedRow key(args_, projected_.k.value.select(0, store.token),
                       projected_.k.bound.select(0, store.token), to_bf16_);
      Verdict verdict = key.take_scale(after.scale(slot));
      if (!verdict.failed())
        verdict = key.take_codes(row_of(after.codes, after.codes.at(slot.page, slot.offset)));
      if (verdict.failed()) return located(place_of("cache", args_.page_size(), store, "hidden"), verdict);
      if (windows_[store.token].end == 0) continue;
      bool& some_key = decided[windows_[store.token].request];
      some_key = some_key || !key.is_undecided();
    }
    Verdict others = judge_other_slots("cache", before.codes, after.codes, args_.mapping);
    if (before.scale_bytes && after.scale_bytes)
      others =
          both(others, judge_other_slots("cache", *before.scale_bytes, *after.scale_bytes, args_.mapping));
    const auto open = std::ranges::find_if(decided, [](const auto& request) { return !request.second; });
    if (others.failed() || open == decided.end()) return others;
    return {Outcome::weak, FailureKind::none,
            fmt::format("zeros would pass for the keys that request {} stores; lower positions, or a product "
                        "with wk whose numbers differ more, would decide it",
                        open->first)};
  }

  Verdict judge_rows() const {
    if (args_.is_keys_only()) {
      Tensor unscored = Tensor::zeros(DType::f64, {1, 1});
      unscored.shape = {args_.tokens(), args_.requests.columns()};
      unscored.strides = {0, 0};
      return judge_choice(reference::topk_stage(args_, unscored), nullptr, actual_.at("indices"));
    }
    for (int64_t t = 0; t < args_.tokens(); ++t) {
      if (windows_[t].end == 0) continue;
      if (Verdict query = take_query(t); query.failed()) return query;
    }
    return judge_scoring();
  }

  // Judges what the kernel gave of one token, and records what the logits may have been made from: its codes
  // and the gates times their scales, or else the dequantized heads and the gates.
  Verdict take_query(int64_t t) const {
    const int64_t d = args_.project.head_dim();
    std::vector<double> quotients, roundings;
    for (int64_t h = 0; h < args_.project.heads(); ++h) {
      const auto part = [&](const Tensor& all) { return all.select(0, t).select(0, h); };
      QuantizedRow head(args_, part(projected_.q.value), part(projected_.q.bound), to_bf16_);
      if (Verdict codes = take_head(head, t, h); codes.failed()) return codes;
      if (Verdict weight = take_weight(head, t, h); weight.failed()) return weight;
      if (!noise_) continue;
      const double unit = std::max(head.scale().high, reference::kTiniest);
      std::vector<double> centres(d), radii(d);
      for (int64_t i = 0; i < d; ++i) {
        const Interval number = head.dequantized(i);
        centres[i] = number.centre();
        radii[i] = number.radius();
        quotients.push_back(number.centre() / unit);
        roundings.push_back(head.rounding(i));
      }
      q_.value.write_row(q_.value.at(t, h), centres.data());
      q_.bound.write_row(q_.bound.at(t, h), radii.data());
      q_units_.write(q_units_.at(t, h), unit);
      noise_->bias.write(noise_->bias.at(t, h), noise_->bias.real(t, h) + head.rounding_bias());
    }
    if (noise_) noise_->add_last_rounding(t, quotients, roundings);
    return {};
  }

  Verdict take_head(QuantizedRow& head, int64_t t, int64_t h) const {
    if (const Tensor* scales = given("q_scales")) {
      const Verdict verdict = head.take_scale(static_cast<float>(scales->real(t, h)));
      if (verdict.failed()) return in_output("q_scales", {t, h}, verdict);
    }
    if (const Tensor* codes = given("q_codes")) {
      const std::vector<double> values = row_of(*codes, codes->at(t, h));
      const Verdict verdict = head.take_codes(values);
      if (verdict.failed()) return in_output("q_codes", {t, h}, verdict);
      q_.value.write_row(q_.value.at(t, h), values.data());
    }
    return {};
  }

  Verdict take_weight(const QuantizedRow& head, int64_t t, int64_t h) const {
    const double exact = projected_.gate.value.real(t, h);
    Interval gate{exact - projected_.gate.bound.real(t, h), exact + projected_.gate.bound.real(t, h)};
    const Interval scale = head.scale();
    Interval weight = gate.times(scale);
    gate = gate.times({1, 1});
    if (const Tensor* weights = given("weights")) {
      const double value = weights->real(t, h);
      if (!weight.holds(value) && !(head.has_any_scale() && std::isfinite(value)))
        return wrong_element("weights", *weights, {t, h}, weight.centre(), weight.radius());
      weight = {value, value};
      if (scale.low > 0) {
        const Interval implied = weight.times({1, 1}).times({1 / scale.high, 1 / scale.low});
        gate = {std::max(gate.low, implied.low), std::min(gate.high, implied.high)};
      }
    }
    const Interval factor = noise_ ? gate : weight;
    weights_.value.write(weights_.value.at(t, h), factor.centre());
    weights_.bound.write(weights_.bound.at(t, h), std::abs(factor.radius()));
    return {};
  }

  Verdict judge_scoring() const {
    const reference::Arithmetic arithmetic = contract_.arithmetic_for(args_.code_type(), DType::f32);
    const reference::QueryError error{q_.bound, weights_.bound, q_units_, noise_ ? &*noise_ : nullptr};
    const IndexerArgs narrow = without_spare_columns(args_);
    const reference::Bounded logits = reference::index_logits(
        reference::logits_stage(narrow, q_.value, weights_.value, actual_.at("cache")), arithmetic, &error);
    // The bound's term for the product with the scale already covers a logit's last rounding.
    const TopkArgs scores = reference::topk_stage(args_, logits.value);
    const Tensor* own = given("logits");
    Verdict verdict = own == nullptr ? judge_choice(scores, &logits.bound, actual_.at("indices"))
                                     : judge_own_logits(own->slice(1, 0, narrow.requests.columns()), logits,
                                                        arithmetic.out);
    if (verdict.failed()) return verdict;
    const std::optional<int64_t> open = request_with_any_choice(scores, logits.bound);
    if (!open) return verdict;
    verdict.outcome = Outcome::weak;
    verdict.detail = fmt::format(
        "any choice would pass for request {}, because its keys' scores differ by less than their bounds; {} "
        "would decide it",
        *open,
        given("q_codes") == nullptr || given("weights") == nullptr
            ? "the outputs q_codes and weights, or keys that differ more,"
            : "keys that differ more, or a contract with finer arithmetic,");
    return verdict;
  }

  Verdict judge_own_logits(const Tensor& own, const reference::Bounded& logits,
                           const reference::Rounding& rounding) const {
    Verdict verdict = judge_within("logits", own, logits.value, logits.bound, rounding);
    if (verdict.failed()) return verdict;
    Verdict choice = judge_choice(reference::topk_stage(args_, own), nullptr, actual_.at("indices"));
    if (choice.failed()) return choice;
    verdict.outcome = Outcome::pass;  // the logits only serve the choice, so it is that which must be decided
    verdict.detail = "judged from the kernel's logits, so no key was undecided";
    return verdict;
  }

  const IndexerArgs& args_;
  const Contract& contract_;
  const Tensors& actual_;
  std::vector<KeyWindow> windows_;
  reference::Rounding to_bf16_;
  std::optional<reference::QueryNoise> noise_;  // unless the kernel gives its codes
  reference::Projections projected_;
  reference::Bounded q_;        // [T,H,d]
  reference::Bounded weights_;  // [T,H]
  Tensor q_units_;              // [T,H]: the most that q_ may be, as a multiple of the kernel's codes
};

}  // namespace

Verdict judge_indexer(const IndexerArgs& args, const Contract& contract, const Tensors& actual) {
  IndexerArgs declared = args;
  declared.scaling = declared_scaling(args.scaling, contract);
  return Chain(declared, contract, actual).judge();
}

}  // namespace attncheck
