#include "harness/ops/indexer/logits_hypotheses.h"

#include "core/error.h"
#include "core/indexer/index_logits.h"
#include "harness/diagnose/contracts.h"
#include "harness/diagnose/narrow_sum.h"
#include "harness/diagnose/output_sample.h"
#include "harness/diagnose/patterns.h"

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
        windows_(args_.windows()) {}

  DType input() const { return args_.q.dtype; }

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
    const auto read = [&](const Tensor& tensor, const std::byte* row) {
      tensor.read_row(row, numbers.data());
      for (double& x : numbers) x = flushed_to_zero(x, scheme.flush_below);
    };
    const Slot slot = args_.locate(windows_[token].request, key);
    read(args_.keys.codes, args_.keys.codes.at(slot.page, slot.offset));
    const std::vector<float> k(numbers.begin(), numbers.end());
    const double scale = args_.keys.scale(slot);
    const double inner = scheme.scales_first ? scale : 1;
    double sum = 0;
    for (int64_t h = 0; h < args_.heads(); ++h) {
      read(args_.q, args_.q.at(token, h));
      const double dot = std::max(scheme.accumulator.dot(numbers, k.data()), 0.0);
      sum += args_.weights.real(token, h) * scheme.product(inner * dot);
    }
    return scheme.scales_first ? sum : scale * sum;
  }

  const HypothesisTester& tester_;
  IndexLogitsArgs args_;
  std::vector<KeyWindow> windows_;
  std::optional<OutputSample> sample_;
};

}  // namespace

void index_logits_hypotheses(HypothesisTester& tester) {
  RoundedLogits logits(tester);
  const auto consider = [&](const UndeclaredRounding& rounding, const std::vector<DotScheme>& schemes) {
    consider_rounding(tester, rounding, [&] { return logits.evidence(schemes); }, logits.input());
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
