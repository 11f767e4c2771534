// What a kernel used, recovered without a guess at its bug. These hold for any operation, which adds its own
// through `probes`. A claim that they make has the same words in every case that shows it.
#pragma once

namespace attncheck {

class HypothesisTester;

// The outputs are right for an input that is read at other indices, only in part, or with other values.
void misread_inputs(HypothesisTester& tester);

// With a code in place of each input element, an output that copies says where its elements came from.
void traced_copies(HypothesisTester& tester);

// How the wrong elements of an output relate to the right ones.
void output_patterns(HypothesisTester& tester);

// The case passes once an argument has no effect, or is the same in every row, and only then.
void neutral_arguments(HypothesisTester& tester);

// For an operation that scores keys: the case passes once all pages of `name` are alike.
void alike_pages(HypothesisTester& tester, const char* name);

}  // namespace attncheck
