// Names for the kinds of processor on which one kernel may give different bits.
#pragma once

#include <string>

#include "attncheck/backend.h"

namespace attncheck {

// By its maker and its vector instructions, which libraries choose their code by.
std::string host_processor_name();

// The first visible GPU, as its driver names it. Empty if there is no driver to ask.
std::string gpu_name(attncheck_device device);

}  // namespace attncheck
