// All that the harness knows of an operation. operations.cpp is the table.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/arguments.h"
#include "core/case_file.h"
#include "harness/contract.h"
#include "harness/placement.h"
#include "harness/verdict.h"

namespace attncheck {

class Draw;
class Inquiry;

enum class Size : uint8_t { quick, full };
inline const Names kSizeNames{"quick", "full"};

struct Signature {
  Params params;  // with defaults filled in
  std::vector<Output> outputs;
  Traits traits;
  Names row_tensors;  // those that a contract's alignment applies to
  std::string summary;
  Names caches;           // paged along axis 0
  Names tables;           // that name those pages
  Names slots;            // that name slots of those pages
  int64_t page_size = 1;  // if there are `slots`
  Names scores;           // inputs in which an infinity is data, not poison
};

// A case before its tensors are made.
struct Recipe {
  std::function<Case(const Contract&)> build;
  std::function<std::vector<Recipe>()> shrinks;
  Traits traits;  // those that the tensors do not show
};

struct GeneratorSettings {
  Contract contract;  // narrowed by --set
  Size size = Size::quick;
  int64_t index = 0;  // lets a generator spread rare kinds of case evenly over a run
};

// One request of a batch as a case of its own, whose outputs are some rows of the whole.
struct Isolated {
  Case alone;
  int64_t first_row = 0;
};

struct Operation {
  std::string name;
  Contract::Schema schema;

  // Both reject bad input. The first reads no values but lengths that decide a shape, so it is quick.
  std::vector<Output> (*outputs)(const Case&, const Contract&) = nullptr;  // in the contract's conventions
  Signature (*validate)(const Case&, const Contract&) = nullptr;
  Tensors (*reference)(const Case&) = nullptr;
  Verdict (*judge)(const Case&, const Contract&, const Tensors& actual) = nullptr;
  Recipe (*generator)(Draw&, const GeneratorSettings&) = nullptr;  // void if the draw has a conflict

  // The parts of the outputs that are specified, with tokens on axis 0: what must repeat bit for bit.
  Tensors (*specified)(const Case&, const Contract&, const Tensors& actual) =
      [](const Case&, const Contract&, const Tensors& actual) { return actual; };

  // The rest may be absent.
  std::string (*unsupported)(const Case&, const Contract&) = nullptr;    // by a convention; else empty
  void (*to_kernel)(Case& call, Placement&, const Contract&) = nullptr;  // translates inputs and parameters
  Case (*vary)(Case) = nullptr;                                          // same shapes, other parameters
  std::optional<Isolated> (*isolate)(const Case&, int64_t pick) = nullptr;
  void (*hypotheses)(Inquiry&) = nullptr;  // proposes what a wrong kernel may have computed

  Contract contract(std::string_view json) const { return Contract::parse(json, schema); }
};

const std::vector<Operation>& operations();
const Operation& operation_named(std::string_view name);

}  // namespace attncheck
