// The roundings that a softmax's contract can declare, each with the ways in which kernels make it.
#include <utility>

#include "core/error.h"
#include "harness/diagnose/contracts.h"
#include "harness/ops/attention/hypotheses/scheme_fitter.h"

namespace attncheck {
namespace {

constexpr int64_t kUsualSpan = 128;  // DeepSeek's kernels empty their accumulator this often

// The tighter and the more usual come first, since the first of equals is named.
class SoftmaxRoundings {
 public:
  SoftmaxRoundings(const SoftmaxRows& rows, const RoundingContext& context)
      : rows_(rows), tester_(rows.tester()), context_(context) {}

  void propose() {
    flushing();
    truncation();
    operands({"tf32", "tf32", kTf32});
    for (const NamedFormat& named : narrow_formats(context_.input)) {
      operands(named);
      logits(named);
      if (!named.follows_input) sums(named);
      partials(named);
    }
    fp8_weights();
    matrix_unit();
  }

 private:
  using Experiment = std::function<double(SchemeFitter&, Scheme)>;

  void consider(const UndeclaredRounding& rounding, const Experiment& experiment) {
    consider_rounding(
        tester_, rounding, [&] { return evidence_on(on_failure(), experiment); }, context_.input);
  }

  // Where the kernel's weights cannot be reproduced, they hide the pattern of a rounded sum. With q = 0 they
  // are exact.
  void consider_sum(const UndeclaredRounding& rounding, const Experiment& experiment) {
    consider_rounding(
        tester_, rounding,
        [&] {
          const double bits = evidence_on(on_failure(), experiment);
          return bits >= kConfirmingBits ? bits : std::max(bits, evidence_on(on_zero_query(), experiment));
        },
        context_.input);
  }

  static double evidence_on(std::optional<SchemeFitter>& fitter, const Experiment& experiment) {
    return fitter ? experiment(*fitter, fitter->start()) : 0;
  }

  std::optional<SchemeFitter>& on_failure() {
    if (!std::exchange(has_sampled_, true)) {
      if (SchemeSearch search(rows_); !search.is_empty())
        on_failure_.emplace(std::move(search), rows_, context_);
    }
    return on_failure_;
  }

  std::optional<SchemeFitter>& on_zero_query() {
    if (on_failure() && !std::exchange(has_rerun_, true)) {
      if (std::optional<SchemeSearch> search = on_failure_->search().with_zero_query())
        on_zero_query_.emplace(std::move(*search), rows_, context_);
    }
    return on_zero_query_;
  }

  Rounder input_rounder(bool truncates) const {
    return Rounder::to(format_of(working_type(context_.input)), truncates);
  }

  void flushing() {
    consider({"subnormal operands are flushed to zero", R"("flushes_subnormals": true)"},
             [&](SchemeFitter& f, Scheme scheme) {
               scheme.flush_below = std::ldexp(1.0, 1 - (context_.input == DType::f16 ? kF16 : kBF16).bias);
               return f.evidence(f.with_weights(scheme), /*by_key=*/false);  // light keys are many
             });
  }

  void truncation() {
    Rounder allowed = rounder_of(rows_.arithmetic().weights);
    allowed.truncates = true;
    const std::vector<Rounder> chopped{input_rounder(/*truncates=*/true), allowed};
    consider_sum({"the output is truncated", truncated_field(tester_, {"out"})},
                 [&](SchemeFitter& f, Scheme scheme) {
                   scheme.truncates_out = true;
                   return f.evidence(f.with_weights(scheme), /*by_key=*/false);
                 });
    consider({"the weights are truncated", truncated_field(tester_, {"weights"})},
             [&](SchemeFitter& f, const Scheme& scheme) {
               return f.evidence(f.with_weights(scheme, chopped), /*by_key=*/true);
             });
    consider({"the weights and the output are truncated", truncated_field(tester_, {"weights", "out"})},
             [&](SchemeFitter& f, Scheme scheme) {
               const Scheme weights_alone = f.with_weights(scheme, chopped);
               scheme.truncates_out = true;
               return f.evidence(f.with_weights(scheme, chopped), /*by_key=*/false,
                                 {weights_alone, f.with_weights(scheme)});
             });
  }

  void operands(const NamedFormat& named) {
    const Rounder round = Rounder::to(named.format);
    const auto field = [&](const char* name) { return fmt::format(R"("{}": "{}")", name, named.value); };
    consider({"scale * q is rounded to " + named.words, field("query")},
             [&](SchemeFitter& f, const Scheme& scheme) {
               return f.evidence(f.with_weights(f.with_query(scheme, round)), /*by_key=*/true);
             });
    consider({"K and V are rounded to " + named.words, field("kv")},
             [&](SchemeFitter& f, const Scheme& scheme) {
               return f.evidence(f.with_weights(f.with_keys_and_values(scheme, round)), /*by_key=*/true);
             });
    consider({"the weights are rounded to " + named.words, field("weights")},
             [&](SchemeFitter& f, const Scheme& scheme) {
               return f.evidence(f.with_weights(scheme, {round}), /*by_key=*/true);
             });
    all_operands(named, /*with_weights=*/false, /*truncates=*/false);
    if (named.follows_input) return;
    all_operands(named, /*with_weights=*/true, /*truncates=*/false);
    if (named.value == "tf32") all_operands(named, /*with_weights=*/true, /*truncates=*/true);
  }

  // Each of the roundings must add to the others.
  void all_operands(const NamedFormat& named, bool with_weights, bool truncates) {
    Names names{"query", "kv"};
    if (with_weights) names.emplace_back("weights");
    Names fields;
    for (const std::string& name : names) fields.push_back(fmt::format(R"("{}": "{}")", name, named.value));
    if (truncates) fields.push_back(truncated_field(tester_, names));
    const std::string words =
        fmt::format("{} are {} to {}", with_weights ? "q, K, V and the weights" : "q, K and V",
                    truncates ? "truncated" : "rounded", named.words);
    consider({words, join(fields)}, [&](SchemeFitter& f, const Scheme& scheme) {
      const Rounder round = Rounder::to(named.format, truncates);
      const Scheme rounded = f.with_query(f.with_keys_and_values(scheme, round), round);
      const Scheme all = with_weights ? f.with_weights(rounded, {round}) : f.with_weights(rounded);
      Schemes parts(2, all);
      parts[0].query = {};
      parts[1].keys = parts[1].values = {};
      if (with_weights) parts.emplace_back(all).weights = {};
      return f.evidence(all, /*by_key=*/true, parts);
    });
  }

  // As `q @ k.T * scale` does in 16 bits. The two fields allow for two such roundings.
  void logits(const NamedFormat& named) {
    consider({"the logits are rounded to " + named.words,
              fmt::format(R"("query": "{0}", "kv": "{0}")", named.value)},
             [&](SchemeFitter& f, const Scheme& scheme) {
               const Rounder round = Rounder::to(named.format);
               Schemes all =
                   varied(varied({scheme}, &Scheme::dots, {round, {}}), &Scheme::logits, {round, {}});
               all.pop_back();
               Scheme scaled_first = scheme;
               scaled_first.dots = round;
               all.push_back(f.with_query(scaled_first, round));
               scaled_first.keys = round;
               all.push_back(f.with_query(scaled_first, round));
               const Scheme best = f.with_weights(f.best_of(all));
               Scheme operands_alone = best;
               operands_alone.dots = operands_alone.logits = {};
               return f.evidence(best, /*by_key=*/true, {operands_alone});
             });
  }

  void sums(const NamedFormat& named) {
    const Rounder round = Rounder::to(named.format);
    consider_sum({"the values are summed in an accumulator of " + named.words,
                  fmt::format(R"("value_accumulator": "{}")", named.value)},
                 [&](SchemeFitter& f, const Scheme& scheme) {
                   return f.evidence(f.with_value_accumulator(scheme, round), /*by_key=*/false);
                 });
    if (!context_.first_pass) return;
    consider_sum(
        {"each pass stores its output in " + named.words, fmt::format(R"("states": "{}")", named.value)},
        [&](SchemeFitter& f, const Scheme& scheme) {
          return f.evidence(f.with_states(scheme, round), /*by_key=*/false);
        });
  }

  void partials(const NamedFormat& named) {
    for (const bool truncates : {false, true}) {
      if (truncates && (named.follows_input || named.value != "bf16"))
        continue;  // only a conversion to bf16 is cheaper that way
      consider_sum({fmt::format("the output of each split is {} to {}", truncates ? "truncated" : "rounded",
                                named.words),
                    fmt::format(R"("partials": "{}"{})", named.value,
                                truncates ? ", " + truncated_field(tester_, {"partials"}) : "")},
                   [&](SchemeFitter& f, const Scheme& scheme) {
                     const Scheme best = f.with_partials(scheme, Rounder::to(named.format, truncates));
                     Scheme last_step_alone = f.base();
                     last_step_alone.truncates_out = true;
                     return f.evidence(best, /*by_key=*/false,
                                       truncates ? Schemes{last_step_alone} : Schemes{});
                   });
    }
  }

  void fp8_weights() {
    for (const DType dtype : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}) {
      const double top = largest(format_of(dtype));
      for (const double scale : {256.0, top, 1.0}) {
        if (scale > top || (dtype == DType::e5m2 && scale > 1)) continue;
        const std::string words =
            fmt::format("the weights are {}rounded to {}",
                        scale > 1 ? fmt::format("multiplied by {} and ", scale) : "", name_of(dtype));
        consider({words, fmt::format(R"("weights": "{}", "weight_scale": {})", name_of(dtype), scale)},
                 [&](SchemeFitter& f, Scheme scheme) {
                   scheme.weight_scale = scale;
                   return f.evidence(f.with_weights(scheme, {Rounder::to(format_of(dtype))}),
                                     /*by_key=*/true);
                 });
      }
    }
  }

  void matrix_unit() {
    const auto unit = [](const Rounder& round, int64_t span) {
      return [=](SchemeFitter& f, const Scheme& scheme) {
        return f.evidence(f.with_matrix_unit(scheme, round, span), /*by_key=*/false);
      };
    };
    if (const double step = rows_.arithmetic().narrow_step; step > 0) {
      consider_sum({"the matrix unit's narrow accumulator is never emptied", R"("accumulator_span": 0)"},
                   unit({step, 0, true}, 0));
      return;
    }
    const std::string words = fmt::format("the matrix unit's accumulator has {} bits", kFp8AccumulatorBits);
    const std::string bits = fmt::format(R"("accumulator_bits": {})", kFp8AccumulatorBits);
    consider_sum({fmt::format("{}, for up to {} additions", words, kUsualSpan),
                  fmt::format(R"({}, "accumulator_span": {})", bits, kUsualSpan)},
                 unit(kFp8AccumulatorRounder, kUsualSpan));
    consider_sum({words + ", and is never emptied", bits}, unit(kFp8AccumulatorRounder, 0));
  }

  const SoftmaxRows& rows_;
  HypothesisTester& tester_;
  const RoundingContext& context_;
  bool has_sampled_ = false;
  bool has_rerun_ = false;
  std::optional<SchemeFitter> on_failure_;
  std::optional<SchemeFitter> on_zero_query_;
};

}  // namespace

void softmax_roundings(const SoftmaxRows& rows, const RoundingContext& context) {
  if (!rows.wrong().empty()) SoftmaxRoundings(rows, context).propose();
}

}  // namespace attncheck
