// What a wrong `index_project` or `indexer` may have computed.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/diagnose/rounder.h"

namespace attncheck {

// An engine that casts a whole model to 16 bits takes the norm's fp32 parameters along.
inline void projection_hypotheses(HypothesisTester& tester) {
  if (tester.c().inputs.at("k_norm_weight").dtype != DType::f32) return;
  const Rounder round = Rounder::to(kBF16);
  tester.as_if(
      {cause::kPrecision, "lower precision than declared: the norm's weight and bias are rounded to bf16"},
      [&](Case& c, Contract& /*contract*/) {
        for (const char* name : {"k_norm_weight", "k_norm_bias"})
          c.inputs[name] = mapped(c.inputs.at(name), [&](double x, int64_t /*i*/) { return round(x); });
      });
}

}  // namespace attncheck
