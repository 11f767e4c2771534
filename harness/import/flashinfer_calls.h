// What the arguments of FlashInfer's attention calls mean, as of its release 0.7.8.
#pragma once

#include <optional>
#include <string>

#include "core/case_file.h"
#include "harness/import/dumped_call.h"

namespace attncheck::importing {

struct Converted {
  Case c;
  std::string doubt;  // as CaseFolder::write takes it
};

enum class WrapperKind : uint8_t { decode, paged_prefill, ragged_prefill, mla };
std::optional<WrapperKind> wrapper_named(std::string_view class_name);

// Whether run() was called just as the wrapper's deprecated forward() calls it. That function is not dumped,
// and replaces the plan's scale, mask and other settings by its own arguments.
bool may_come_from_forward(WrapperKind kind, const DumpedCall& run);

// `init` is null if the dump lacks the wrapper's __init__.
Converted convert_run(WrapperKind kind, DumpedCall* init, DumpedCall& plan, DumpedCall& run);

// The functions that need no plan. Null for a name that is not one of them.
using FunctionConverter = Converted (*)(DumpedCall&);
FunctionConverter converter_named(std::string_view function);

}  // namespace attncheck::importing
