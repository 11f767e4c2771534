// The cases of one operation in a run.
#pragma once

#include <cstdint>
#include <string>

#include "harness/types/operation.h"

namespace rc {
template <typename T>
class Shrinkable;
}  // namespace rc

namespace attncheck {

// Case `index` depends on the seed, the operation and the index alone.
struct CaseSource {
  const Operation* operation = nullptr;
  Contract contract;        // the kernel's own
  AllowedSettings allowed;  // what it supports, narrowed by --set
  Size size = Size::quick;
  uint64_t seed = 0;

  rc::Shrinkable<AnySpec> draw(int64_t index) const;  // the case's spec, with its shrinks
  Case build(const AnySpec& spec) const;
  Case generate(int64_t index) const;  // draws and builds

  std::string file_name(int64_t index) const;  // under which that case is saved
  void expect_cases() const;                   // rejects settings whose limits conflict
};

}  // namespace attncheck
