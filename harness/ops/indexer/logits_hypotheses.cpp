#include "harness/ops/indexer/logits_hypotheses.h"

#include <algorithm>

#include "core/error.h"
#include "harness/diagnose/contracts.h"
#include "harness/diagnose/narrow_sum.h"
#include "harness/diagnose/output_sample.h"
#include "harness/diagnose/patterns.h"
#include "harness/ops/indexer/index_logits.h"

namespace attncheck {
namespace {

// How a kernel may compute one head's dot product.
struct DotScheme {
  double flush_below = 0;
  Accumulator accumulator;
  Rounder product;
  bool scales_first = false;  // the key's scale is part of the product that is rounded
};

class RoundedLogits {
 public:
  explicit RoundedLogits(const HypothesisTester& tester)
      : tester_(tester),
        args_(IndexLogitsArgs::read(tester.c().inputs, tester.c().params)),
        queries_(args_.queries()),
        windows_(args_.windows()) {}

  DType input() const { return number_type(args_); }
  bool is_mxfp4() const { return args_.is_mxfp4(); }

  // For the best of the schemes.
  double evidence(const std::vector<DotScheme>& schemes) {
    if (!sample_) sample_.emplace(tester_);
    double bits = 0;
    for (const DotScheme& scheme : schemes) {
      if (tester_.rerunner().is_out_of_time()) break;
      bits = std::max(bits, sample_->evidence([&](int64_t t, int64_t j) { return logit(scheme, t, j); }));
    }
    return bits - std::log2(static_cast<double>(schemes.size()));
  }

 private:
  double logit(const DotScheme& scheme, int64_t token, int64_t key) const {
    Numbers numbers(args_.head_dim());
    const auto read = [&](const KeyPages& rows, Slot row) {
      rows.read(row, numbers.data());
      for (double& x : numbers) x = flushed_to_zero(x, scheme.flush_below);
    };
    const Slot slot = args_.locate(windows_[token].request, key);
    read(args_.keys, slot);
    const std::vector<float> k(numbers.begin(), numbers.end());
    const double scale = args_.keys.scale(slot);
    const double inner = scheme.scales_first ? scale : 1;
    double sum = 0;
    for (int64_t h = 0; h < args_.heads(); ++h) {
      read(queries_, {token, h});
      const double dot = std::max(scheme.accumulator.dot(numbers, k.data()), 0.0);
      sum += args_.weights.real(token, h) * scheme.product(inner * dot);
    }
    return scheme.scales_first ? sum : scale * sum;
  }

  const HypothesisTester& tester_;
  IndexLogitsArgs args_;
  KeyPages queries_;
  std::vector<KeyWindow> windows_;
  std::optional<OutputSample> sample_;
};

// As if each row of the keys, or of the queries, had been changed so.
void misread_rows(HypothesisTester& tester, const Hypothesis& hypothesis, bool of_queries,
                  void (*change)(const KeyPages&, Slot)) {
  tester.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    for (auto& input : other.inputs) input.second = input.second.clone();
    const auto args = IndexLogitsArgs::read(other.inputs, other.params);
    const KeyPages rows = of_queries ? args.queries() : args.keys;
    for (int64_t page = 0; page < rows.codes.shape[0]; ++page) {
      for (int64_t offset = 0; offset < rows.page_size(); ++offset) change(rows, {page, offset});
    }
  });
}

void swap_codes(const KeyPages& rows, Slot slot) {
  std::byte* pairs = rows.codes.at(slot.page, slot.offset);
  std::transform(pairs, pairs + rows.codes.shape[2], pairs,
                 [](std::byte pair) { return pair << 4 | pair >> 4; });
}

void repeat_first_scale(const KeyPages& rows, Slot slot) {
  std::byte* scales = rows.scale_bytes->at(slot.page, slot.offset);
  std::fill_n(scales, rows.scale_bytes->shape[2], std::byte{*scales});
}

void reverse_scales(const KeyPages& rows, Slot slot) {
  std::byte* scales = rows.scale_bytes->at(slot.page, slot.offset);
  std::reverse(scales, scales + rows.scale_bytes->shape[2]);
}

// Swapping the codes of q has the same effect as swapping those of the keys.
void misread_mxfp4(HypothesisTester& tester) {
  misread_rows(tester, {cause::kWrongIndex, "the two codes in a byte are swapped, in q or in the keys"},
               false, swap_codes);
  for (const bool of_queries : {false, true}) {
    const char* row = of_queries ? "a head of q" : "a key";
    misread_rows(tester,
                 {cause::kDescale, fmt::format("the first scale of {} serves for all of its blocks", row)},
                 of_queries, repeat_first_scale);
    misread_rows(tester, {cause::kDescale, fmt::format("the scales of {} are read in reverse order", row)},
                 of_queries, reverse_scales);
  }
}

}  // namespace

void index_logits_hypotheses(HypothesisTester& tester) {
  RoundedLogits logits(tester);
  if (logits.is_mxfp4()) misread_mxfp4(tester);
  const auto by_dtype = logits.is_mxfp4() ? std::nullopt : std::optional(logits.input());
  const auto consider = [&](const UndeclaredRounding& rounding, const std::vector<DotScheme>& schemes) {
    consider_rounding(tester, rounding, [&] { return logits.evidence(schemes); }, by_dtype);
  };
  consider({"subnormal operands are flushed to zero", R"("flushes_subnormals": true)"},
           {{.flush_below = std::ldexp(1.0, 1 - (logits.input() == DType::f16 ? kF16 : kBF16).bias)}});
  for (const NamedFormat& named : narrow_formats(logits.input())) {
    for (const bool truncates : {false, true}) {
      const Rounder product = Rounder::to(named.format, truncates);
      consider({fmt::format("each head's dot product is {} to {}", truncates ? "truncated" : "rounded",
                            named.words),
                fmt::format(R"("partials": "{}"{})", named.value,
                            truncates ? ", " + truncated_field(tester, {"partials"}) : "")},
               {{.product = product}, {.product = product, .scales_first = true}});
    }
  }
  std::vector<DotScheme> narrow;
  for (const Accumulator& unit : matrix_units(kFp8AccumulatorRounder))
    narrow.push_back({.accumulator = unit});
  consider({fmt::format("the matrix unit's accumulator has {} bits", kFp8AccumulatorBits),
            fmt::format(R"("accumulator_bits": {})", kFp8AccumulatorBits)},
           narrow);
}

void index_logits_probes(HypothesisTester& tester) {
  for (const char* name : {"k", "cache"}) alike_pages(tester, name);
}

}  // namespace attncheck
