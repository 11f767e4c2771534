// Roundings of an operation's inputs and outputs. Those inside a softmax have models of their own.
#include <algorithm>
#include <array>

#include "core/error.h"
#include "harness/diagnose/contracts.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/diagnose/output_sample.h"

namespace attncheck {
namespace {

void truncated_output(HypothesisTester& tester) {
  consider_rounding(tester, {"the output is truncated", truncated_field(tester, {"out"})}, [&] {
    const OutputSample sample(tester);
    return sample.evidence([&](int64_t row, int64_t column) {
      const Rounder stored = Rounder::to(format_of(tester.c().actual.at(tester.verdict().output).dtype));
      return stored.as_if_truncated(sample.exact(row, column));
    });
  });
}

// The model is the reference, on matrices that are rounded first.
double evidence_of_rounded_matrices(const HypothesisTester& tester, const Rounder& round) {
  Case rounded = tester.c();
  for (auto& [name, tensor] : rounded.inputs) {
    if (is_real(tensor.dtype) && !is_fp8(tensor.dtype) && tensor.rank() == 2 && !name.ends_with("scale"))
      tensor = mapped(tensor, [&](double x, int64_t /*i*/) { return std::isfinite(x) ? round(x) : x; });
  }
  const Tensors outputs = tester.rerunner().operation().reference(rounded);
  const auto found = outputs.find(tester.verdict().output);
  if (found == outputs.end()) return 0;
  const Tensor flat = found->second.reshaped({found->second.numel()});
  return OutputSample(tester).evidence(
      [&](int64_t row, int64_t column) { return flat.real(row * found->second.shape.back() + column); });
}

void rounded_factors(HypothesisTester& tester) {
  for (const auto& named : {std::pair{"tf32", kTf32}, {"bf16", kBF16}}) {
    for (const bool truncates : {false, true}) {
      const std::string words = fmt::format("the factors of a product are {} to {}",
                                            truncates ? "truncated" : "rounded", named.first);
      const std::string fields = fmt::format(R"("weights": "{}"{})", named.first,
                                             truncates ? ", " + truncated_field(tester, {"weights"}) : "");
      consider_rounding(tester, {words, fields}, [&] {
        return evidence_of_rounded_matrices(tester, Rounder::to(named.second, truncates));
      });
    }
  }
}

// Every scale is a power of two, and most quotients lie half way between two FP8 codes. A block's scale is
// its largest magnitude over `top`, the largest code.
Case with_exact_ties(const HypothesisTester& tester, double top) {
  const std::array<double, 8> numbers{top, 17, -19, 18, -22, -17, 19, 22};
  Case c = tester.c();
  const Names caches = tester.rerunner().operation().validate(c, tester.contract()).caches;
  for (auto& [name, tensor] : c.inputs) {
    if (!is_real(tensor.dtype) || is_fp8(tensor.dtype) || contains(caches, name)) continue;
    const bool is_scale = name.ends_with("scale");
    tensor = mapped(tensor, [&](double x, int64_t i) {
      return !std::isfinite(x) ? x : is_scale ? 1 : numbers[i % numbers.size()];
    });
  }
  return c;
}

// A reciprocal moves only quotients that lie at a tie, and so does a wrong rule for ties. The reciprocal of a
// power of two is exact, so there the first error vanishes and the second stays.
void reciprocal_scale(HypothesisTester& tester) {
  consider_rounding(tester,
                    {"values are multiplied by 1/scale", R"("scaling": "reciprocal")",
                     "only ties are wrong, and they are right where the scale is a power of two"},
                    [&] {
                      const auto passes = [&](double top) {
                        return tester.rerunner().passes(with_exact_ties(tester, top));
                      };
                      return passes(largest(kE4M3FN)) && passes(largest(kE4M3FNUZ)) ? kConfirmingBits : 0;
                    });
}

}  // namespace

void rounding_hypotheses(HypothesisTester& tester) {
  if (contains(tester.rerunner().operation().schema.fields, "lse_base")) return;
  truncated_output(tester);
  rounded_factors(tester);
  reciprocal_scale(tester);
}

}  // namespace attncheck
