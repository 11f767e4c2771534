// The parts of a worker's messages that only an emulated call has.
#pragma once

#include <string>

#include "core/case_file.h"
#include "core/emulation.h"

namespace attncheck {

std::string trial_text(const Trial& trial);
Trial trial_from(const std::string& text);

// A kernel's listing is large, so a worker sends it once, and the harness keeps it.
void add_work(const EmulatedWork& work, Case& message);
EmulatedWork work_in(const Case& message);

}  // namespace attncheck
