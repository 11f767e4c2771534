// All that the harness knows of an operation. ops/registry.cpp lists them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/arguments.h"
#include "core/case_file.h"
#include "harness/types/contract.h"
#include "harness/types/placement.h"
#include "harness/types/verdict.h"

namespace attncheck {

class Draw;
class HypothesisTester;

enum class Size : uint8_t { quick, full };
inline const Names kSizeNames{"quick", "full"};

struct CaseInfo {
  Params params;  // with defaults filled in
  std::vector<Output> outputs;
  SettingValues setting_values;
  Names row_tensors;  // those that a contract's alignment applies to
  std::string summary;
  Names caches;           // paged along axis 0
  Names tables;           // that name those pages
  Names slots;            // that name slots of those pages
  int64_t page_size = 1;  // if there are `slots`
  Names scores;           // inputs in which an infinity is data, not poison
};

// A case before its tensors are made.
struct AnySpec {
  std::function<Case(const Contract&)> build;
  std::function<std::vector<AnySpec>()> shrinks;
  SettingValues setting_values;  // those that the tensors do not show
};

struct DrawContext {
  Contract contract;  // narrowed by --set
  Size size = Size::quick;
  int64_t index = 0;  // lets a generator spread rare kinds of case evenly over a run
};

// One request of a batch as a case of its own, whose outputs are some rows of the whole.
struct SingleRequest {
  Case alone;
  int64_t first_row = 0;
};

struct Operation {
  std::string name;
  Contract::Schema schema;

  // Both reject bad input. The first reads no values but lengths that decide a shape, so it is quick.
  std::vector<Output> (*outputs)(const Case&, const Contract&) = nullptr;  // in the contract's conventions
  CaseInfo (*validate)(const Case&, const Contract&) = nullptr;
  Tensors (*reference)(const Case&) = nullptr;
  Verdict (*judge)(const Case&, const Contract&, const Tensors& actual) = nullptr;
  AnySpec (*generator)(Draw&, const DrawContext&) = nullptr;  // void if the draw has a conflict

  // The parts of the outputs that are specified, with tokens on axis 0: what must repeat bit for bit.
  Tensors (*defined_outputs)(const Case&, const Contract&, const Tensors& actual) =
      [](const Case&, const Contract&, const Tensors& actual) { return actual; };

  // The rest may be absent.
  std::string (*unsupported)(const Case&, const Contract&) = nullptr;    // by a convention; else empty
  void (*to_kernel)(Case& call, Placement&, const Contract&) = nullptr;  // translates inputs and parameters
  Case (*warm_up_case)(Case) = nullptr;                                  // same shapes, other parameters
  std::optional<SingleRequest> (*single_request)(const Case&, int64_t pick) = nullptr;
  void (*hypotheses)(HypothesisTester&) = nullptr;  // proposes what a wrong kernel may have computed

  Contract contract(std::string_view json) const;
};

// Inputs, and outputs without elements.
Tensors shapes_of(const Case& c, const CaseInfo& info);

}  // namespace attncheck
