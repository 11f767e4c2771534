#pragma once

#include "core/attention/merge_states.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

// A merge is attention whose keys are the states: the logit of each is its LSE, and its value its output.
Problem merge_states_problem(const MergeStatesArgs& args);

}  // namespace attncheck::reference
