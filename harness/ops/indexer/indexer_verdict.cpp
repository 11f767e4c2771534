// docs/internals/bounds/indexer.md derives the intervals.
#include "harness/ops/indexer/indexer_verdict.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/judge/code_verdict.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/indexer/choice_verdict.h"
#include "harness/types/placement.h"
#include "reference/indexer/index_logits.h"
#include "reference/indexer/indexer.h"

namespace attncheck {
namespace {

using reference::kEps;
using reference::row_of;

// For a quotient by the scale, or a product with its reciprocal; and for the products that make a weight.
constexpr double kScalarError = 8 * kEps;

struct Interval {
  double low = 0;
  double high = 0;

  bool holds(double value) const { return low <= value && value <= high; }
  double centre() const { return (low + high) / 2; }
  double radius() const { return (high - low) / 2; }
  double magnitude() const { return std::max(-low, high); }

  // With a positive factor, in fp32.
  Interval times(Interval factor) const {
    const double least = std::min(low * factor.low, low * factor.high);
    const double most = std::max(high * factor.low, high * factor.high);
    return {least - kScalarError * std::abs(least) - reference::kTiniest,
            most + kScalarError * std::abs(most) + reference::kTiniest};
  }
};

// A key, or a head of q, as it may be just before it becomes codes.
class QuantizedRow {
 public:
  QuantizedRow(const IndexerArgs& args, const Tensor& value, const Tensor& bound,
               const reference::Rounding& to_bf16)
      : args_(args), format_(format_of(args.code_type())) {
    for (int64_t i = 0; i < value.shape[0]; ++i) {
      const double x = value.real(i);
      // Unquantized, the rounding to bf16 is what makes the code.
      const double error =
          bound.real(i) + (args.is_quantized() ? to_bf16.at(std::abs(x) + bound.real(i)) : 0);
      numbers_.push_back({x - error, x + error});
    }
    if (args.is_quantized()) find_scale();
  }

  Interval scale() const { return scale_; }

  Verdict take_scale(float given) {
    int exponent = 0;
    const bool pow2 = std::frexp(given, &exponent) == 0.5F;
    if (scale_.holds(given) && (pow2 || !args_.scaling.pow2)) {
      scale_ = {given, given};
      return {};
    }
    const bool unwritten = is_unwritten(reinterpret_cast<const std::byte*>(&given), DType::f32);
    return Verdict::failure(
        kind_of_wrong_number(given, unwritten),
        fmt::format("the scale {}, expected {}from {:.6g} to {:.6g}",
                    unwritten ? "was never written" : fmt::format("is {:.6g}", given),
                    args_.scaling.pow2 ? "a power of two " : "", scale_.low, scale_.high));
  }

  // Rounding is monotonic, so a code lies between those of its interval's ends.
  Verdict judge_codes(const std::vector<double>& codes) const {
    for (size_t i = 0; i < codes.size(); ++i) {
      const Interval quotient = numbers_[i].times({1 / scale_.high, 1 / scale_.low});
      if (quotient.holds(codes[i]) && std::abs(codes[i]) <= top()) continue;
      const Interval allowed{code_of(quotient.low), code_of(quotient.high)};
      if (allowed.holds(codes[i])) continue;
      return Verdict::failure(
          kind_of_wrong_number(codes[i]),
          fmt::format("number {} is {:g}, expected from {:g} to {:g} for {:.5g} ± {:.2g} at a "
                      "scale of {:.5g}",
                      i, codes[i], allowed.low, allowed.high, numbers_[i].centre(), numbers_[i].radius(),
                      scale_.centre()));
    }
    return {};
  }

  // What code i times the scale may be: half a step of the format further, at the coarsest scale.
  Interval dequantized(int64_t i) const {
    const Interval x = numbers_[i].times({1, 1});
    const double relative = std::ldexp(1.0, -format_.mantissa_bits - 1);
    const reference::Rounding rounding{relative, std::ldexp(relative, 1 - format_.bias)};
    const double error = std::min(rounding.at(x.magnitude() / scale_.low) * scale_.high,
                                  std::max(relative * x.magnitude(), rounding.absolute * scale_.high));
    return {x.low - error, x.high + error};
  }

 private:
  void find_scale() {
    Interval amax;
    for (const Interval& x : numbers_)
      amax = {std::max({amax.low, x.low, -x.high}), std::max(amax.high, x.magnitude())};
    amax = amax.times({1, 1});  // which covers the rounding of its ends to fp32
    const auto scales_of = [&](double end) {
      const auto narrow = static_cast<float>(std::min<double>(end, FLT_MAX));
      return std::minmax({reference::scale_of(narrow, args_.scaling, false),
                          reference::scale_of(narrow, args_.scaling, true)});
    };
    scale_ = {scales_of(amax.low).first, scales_of(amax.high).second};
  }

  double top() const { return args_.is_quantized() ? args_.scaling.top : kInfinity; }
  double code_of(double x) const { return decode(format_, encode(format_, std::clamp(x, -top(), top()))); }

  const IndexerArgs& args_;
  Format format_;
  std::vector<Interval> numbers_;
  Interval scale_{1, 1};
};

// An engine's block table is as wide as its longest context may get, and T times that is gigabytes of logits.
IndexerArgs without_spare_columns(IndexerArgs args) {
  int64_t longest = 0;
  for (const KeyWindow& window : args.windows()) longest = std::max(longest, window.end);
  Tensor& table = args.requests.paging.table;
  table = table.slice(1, 0, ceil_div(longest, args.page_size()));
  return args;
}

class Chain {
 public:
  Chain(const IndexerArgs& args, const Contract& contract, const Tensors& actual)
      : args_(args),
        contract_(contract),
        actual_(actual),
        projection_(contract.arithmetic_for(args.project.q_latent.dtype, DType::bf16)),
        projected_(reference::projection_stage(args, contract.arithmetic.weights == Precision::automatic
                                                         ? reference::Rounding{}
                                                         : projection_.weights)),
        q_(reference::Bounded::zeros(projected_.q.value.shape)),
        weights_(reference::Bounded::zeros(projected_.gate.value.shape)) {}

  Verdict judge() const {
    if (Verdict cache = judge_cache(); cache.failed()) return cache;
    if (args_.is_keys_only()) {
      Tensor unscored = Tensor::zeros(DType::f64, {1, 1});
      unscored.shape = {args_.tokens(), args_.requests.columns()};
      unscored.strides = {0, 0};
      return judge_indices(unscored, nullptr);
    }
    const std::vector<KeyWindow> windows = args_.windows();
    for (int64_t t = 0; t < args_.tokens(); ++t) {
      for (int64_t h = 0; windows[t].end > 0 && h < args_.project.heads(); ++h) {
        if (Verdict query = take_query(t, h); query.failed()) return query;
      }
    }
    return judge_scoring();
  }

 private:
  const Tensor* given(std::string_view name) const {
    const auto found = actual_.find(name);
    return found == actual_.end() ? nullptr : &found->second;
  }

  Verdict judge_cache() const {
    const KeyPages before = args_.keys_in(args_.cache);
    const KeyPages after = args_.keys_in(actual_.at("cache"));
    for (const SlotMapping::Store& store : args_.mapping.stores()) {
      const Slot slot{store.slot / args_.page_size(), store.slot % args_.page_size()};
      QuantizedRow key(args_, projected_.k.value.select(0, store.token),
                       projected_.k.bound.select(0, store.token), projection_.out);
      Verdict verdict = key.take_scale(after.scale(slot));
      if (!verdict.failed())
        verdict = key.judge_codes(row_of(after.codes, after.codes.at(slot.page, slot.offset)));
      if (verdict.failed()) return located(place_of("cache", args_.page_size(), store, "hidden"), verdict);
    }
    Verdict codes = judge_other_slots("cache", before.codes, after.codes, args_.mapping);
    if (!before.scale_bytes || !after.scale_bytes) return codes;
    return both(codes, judge_other_slots("cache", *before.scale_bytes, *after.scale_bytes, args_.mapping));
  }

  // Judges what the kernel gave of one head, and records what the logits may have been made from: its codes
  // and the gate times its scale, or else the dequantized head and the gate.
  Verdict take_query(int64_t t, int64_t h) const {
    const auto part = [&](const Tensor& all) { return all.select(0, t).select(0, h); };
    const auto record = [&](const reference::Bounded& to, Interval x, auto... i) {
      to.value.write(to.value.at(t, h, i...), x.centre());
      to.bound.write(to.bound.at(t, h, i...), x.radius());
    };
    QuantizedRow head(args_, part(projected_.q.value), part(projected_.q.bound), projection_.out);
    if (const Tensor* scales = given("q_scales")) {
      const Verdict verdict = head.take_scale(static_cast<float>(scales->real(t, h)));
      if (verdict.failed()) return in_output("q_scales", {t, h}, verdict);
    }
    const Tensor* codes = given("q_codes");
    if (codes != nullptr) {
      const std::vector<double> values = row_of(*codes, codes->at(t, h));
      const Verdict verdict = head.judge_codes(values);
      if (verdict.failed()) return in_output("q_codes", {t, h}, verdict);
      q_.value.write_row(q_.value.at(t, h), values.data());
    } else {
      for (int64_t i = 0; i < args_.project.head_dim(); ++i) record(q_, head.dequantized(i), i);
    }
    const double exact = projected_.gate.value.real(t, h);
    const Interval gate{exact - projected_.gate.bound.real(t, h), exact + projected_.gate.bound.real(t, h)};
    Interval weight = gate.times(head.scale());
    if (const Tensor* weights = given("weights")) {
      const double value = weights->real(t, h);
      if (!weight.holds(value))
        return wrong_element("weights", *weights, {t, h}, weight.centre(), weight.radius());
      weight = {value, value};
    }
    record(weights_, codes != nullptr ? weight : gate.times({1, 1}));
    return {};
  }

  Verdict judge_scoring() const {
    const reference::Arithmetic arithmetic = contract_.arithmetic_for(args_.code_type(), DType::f32);
    const reference::QueryError error{q_.bound, weights_.bound};
    const IndexerArgs narrow = without_spare_columns(args_);
    const reference::Bounded logits = reference::index_logits(
        reference::logits_stage(narrow, q_.value, weights_.value, actual_.at("cache")), arithmetic, &error);
    const Tensor* own = given("logits");
    if (own == nullptr) {
      // The bound's term for the product with the scale already covers a logit's last rounding.
      Verdict verdict = judge_indices(logits.value, &logits.bound);
      if (verdict.outcome == Outcome::weak && (given("q_codes") == nullptr || given("weights") == nullptr))
        verdict.detail += "; q_codes and weights would narrow the logits' intervals";
      return verdict;
    }
    Verdict verdict = judge_within("logits", own->slice(1, 0, narrow.requests.columns()), logits.value,
                                   logits.bound, arithmetic.out);
    if (verdict.failed()) return verdict;
    if (Verdict choice = judge_indices(*own, nullptr); choice.failed()) return choice;
    if (verdict.outcome == Outcome::pass)
      verdict.detail = "judged from the kernel's logits, so no key was undecided";
    return verdict;
  }

  Verdict judge_indices(const Tensor& logits, const Tensor* radius) const {
    return judge_choice(reference::topk_stage(args_, logits), radius, actual_.at("indices"));
  }

  const IndexerArgs& args_;
  const Contract& contract_;
  const Tensors& actual_;
  reference::Arithmetic projection_;
  reference::Projections projected_;
  reference::Bounded q_;        // [T,H,d]
  reference::Bounded weights_;  // [T,H]
};

}  // namespace

Verdict judge_indexer(const IndexerArgs& args, const Contract& contract, const Tensors& actual) {
  return Chain(args, contract, actual).judge();
}

}  // namespace attncheck
