#pragma once

#include <cstring>
#include <string_view>

#include "core/error.h"
#include "harness/check/case_check.h"
#include "harness/ops/registry.h"

namespace attncheck::testing {

// Takes bytes as far as `judge` would, and says whether they were accepted. Anything but BadInput is a bug.
inline bool exercise_case_reader(std::string_view data) {
  const Bytes bytes{allocate_bytes(std::ssize(data)), std::ssize(data)};
  if (!data.empty()) std::memcpy(bytes.data.get(), data.data(), data.size());
  try {
    const Case c = parse_case(bytes);
    const Operation& operation = operation_named(c.op);
    const CaseCheck check(c, operation.contract(c.contract));
    const bool is_small = checked_bytes(DType::u8, check.info().outputs.at(0).shape) < 4096;
    if (is_small && c.actual.empty()) operation.reference(c);
    if (is_small && !c.actual.empty()) check.judge(c.actual);
    return true;
  } catch (const BadInput&) {
    return false;
  }
}

}  // namespace attncheck::testing
