// Hypotheses under which the kernel is right, and its contract wrong.
#pragma once

#include <functional>
#include <string>

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/diagnose/rounder.h"

namespace attncheck {

// A rounding that the contract does not declare.
struct UndeclaredRounding {
  std::string words;   // "the weights are rounded to bf16"
  std::string fields;  // of `arithmetic`, as JSON without its braces
  std::string shown_by = "a model that does so reproduces the kernel's error";
};

// Fits if the outputs pass once the rounding is declared. That alone shows nothing, since a looser contract
// excuses small bugs too. `evidence` then says, in bits, how well an experiment confirms that very rounding.
// With `input`, the case's `dtype`, the advice is for the case's types alone.
void consider_rounding(HypothesisTester& tester, const UndeclaredRounding& rounding,
                       const std::function<double()>& evidence, std::optional<DType> input = {});

// The field `truncated`, with these names added to the contract's own.
std::string truncated_field(const HypothesisTester& tester, const Names& names);

struct NamedFormat {
  std::string value;  // in a contract
  std::string words;
  Format format;
  bool follows_input = false;
};

// The type in which a kernel holds such operands. FP8 is widened to bf16.
inline DType working_type(DType input) { return is_fp8(input) ? DType::bf16 : input; }

// The 16-bit formats. The working type comes first, and so is preferred where it equals another.
std::vector<NamedFormat> narrow_formats(DType input);

// The kernel has another convention.
void convention_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
