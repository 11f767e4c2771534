// The small changes that can be made to one statement of PTX. Each imitates a slip in a kernel's source.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/kernel_code.h"
#include "core/text.h"

namespace attncheck {

enum class ChangeKind : uint8_t { comparison, constant, predicate, operands, offset, barrier, rounding };
inline const Names kChangeKindNames{"comparison", "constant", "predicate", "operands",
                                    "offset",     "barrier",  "rounding"};
inline const std::string& name_of(ChangeKind kind) { return kChangeKindNames[static_cast<size_t>(kind)]; }

struct Change {
  ChangeKind kind;
  std::string name;   // tells it from the statement's other changes, in every instance of the kernel
  std::string words;  // "< becomes <="
  std::string text;   // the statements that replace it
};

std::vector<Change> changes_of(const KernelListing& listing, int32_t statement);

}  // namespace attncheck
