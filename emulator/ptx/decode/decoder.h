// Turns a kernel's text into a program. The functions that it calls are inlined.
#pragma once

#include <memory>
#include <span>

#include "emulator/ptx/decode/program.h"
#include "emulator/ptx/module.h"

namespace attncheck::emulator::ptx {

// Decodes a kernel once, and keeps the program in the module. Throws CannotRun.
const Program& program_of(const Module& module, const Kernel& kernel);

// With those of the edits that are this kernel's. The module keeps the latest. Throws CannotRun.
std::shared_ptr<const Program> edited_program(const Module& module, const Kernel& kernel,
                                              std::span<const CodeEdit> edits);

}  // namespace attncheck::emulator::ptx
