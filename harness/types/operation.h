// All that the harness knows of an operation. ops/registry.cpp lists them.
#pragma once

#include <functional>
#include <memory>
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
struct SpecOrigin;

enum class Size : uint8_t { quick, full };
inline const Names kSizeNames{"quick", "full"};

// What the harness needs to know of one case.
struct CaseInfo {
  Params params;  // with defaults filled in
  std::vector<Output> outputs;
  SettingValues setting_values;
  std::string summary;
  Names row_tensors;      // those that a contract's alignment applies to
  Names caches;           // paged along axis 0
  Names tables;           // that name those pages
  Names slots;            // that name slots of those pages
  int64_t page_size = 1;  // if there are `slots`
  Names scores;           // inputs in which an infinity is data, not poison
  Names sharded_caches;   // with ranks along axis 0, and pages along axis 1
  int64_t fixed_pages =
      0;  // far_pages must leave so many in place, since a parameter names one of their slots
  Aliases aliases;
  bool non_finite = false;  // some values that the operation reads are NaN or infinite

  // How a generated case may be placed.
  Names permutable;        // tensors whose last axis may be strided too
  Names whole_pages;       // caches [pages,P,bytes] that may have gaps between their pages, but none inside
  std::vector<Names> far;  // groups that take turns to lie far: the caches by page, others by their stride
  int64_t most_far_rows = INT64_MAX;  // each far row costs a page of memory, so larger tensors stay near
};

// A case before its tensors are made.
struct AnySpec {
  std::function<Case(const Contract&)> build;
  std::function<std::vector<AnySpec>()> shrinks;
  SettingValues setting_values;              // those that the tensors do not show
  std::shared_ptr<const SpecOrigin> origin;  // how it was drawn, or the spec that it was shrunk from
};

struct DrawContext {
  Contract contract;  // narrowed by --set
  Size size = Size::quick;
  int64_t index = 0;                // lets a generator spread rare kinds of case evenly over a run
  int64_t most_trials = INT64_MAX;  // that one call of a sampler can afford
};

// One request of a batch as a case of its own, whose outputs are some rows of the whole.
struct SingleRequest {
  Case alone;
  int64_t first_row = 0;
};

// The case with only this row of the named inputs.
SingleRequest one_row(const Case& c, int64_t row, const Names& inputs);

// Some queries of a batch, cut into cases of their own that must give the same bits.
struct Chunks {
  std::optional<SingleRequest> whole;  // the request that is cut, alone; absent if the case itself is cut
  std::vector<SingleRequest> pieces;   // their first rows count in the whole
};

struct ExcessPoison {
  Tensor part;     // a view of an input
  Tensor numbers;  // what a kernel is given there instead
};

struct Operation {
  std::string name;
  Contract::Schema schema;

  // Both reject bad input. The first reads no values but lengths that decide a shape, so it is quick.
  std::vector<Output> (*outputs)(const Case&, const Contract&) = nullptr;  // in the contract's conventions
  CaseInfo (*validate)(const Case&, const Contract&) = nullptr;
  Tensors (*reference)(const Case&) = nullptr;
  Verdict (*judge)(const Case&, const Contract&, const Tensors& actual) = nullptr;
  AnySpec (*generator)(Draw&, const DrawContext&) = nullptr;  // empty if the draw has a conflict

  // The parts of the outputs that the operation defines, with tokens on axis 0: what must repeat bit for bit.
  Tensors (*defined_outputs)(const Case&, const Contract&, const Tensors& actual) =
      [](const Case&, const Contract&, const Tensors& actual) { return actual; };

  // The rest may be absent.

  // Why a convention of the contract cannot express the case, or empty.
  std::string (*unsupported)(const Case&, const Contract&) = nullptr;
  // Why the case's values break a precondition of the contract's kernel, or empty. Outputs are judged anyway.
  std::string (*unmet_precondition)(const Case&, const Contract&) = nullptr;
  // The parts of the inputs that no output depends on, and that hold poison which the contract rules out.
  std::vector<ExcessPoison> (*excess_poison)(const Case&, const Contract&) = nullptr;
  // Translates inputs and parameters into the contract's conventions.
  void (*to_kernel)(Case& call, Placement&, const Contract&) = nullptr;
  // The same shapes with other values, to call first: a kernel that keeps something from it goes wrong.
  Case (*warm_up_case)(Case) = nullptr;
  // One request of the batch as a case of its own. `pick` chooses which.
  std::optional<SingleRequest> (*single_request)(const Case&, int64_t pick) = nullptr;
  // One request, or a batch of independent rows, cut into calls. `seed` chooses where. There may be no
  // pieces.
  Chunks (*chunks)(const Case&, int64_t seed) = nullptr;
  // The case with ordinary numbers in place of the NaN and infinities that it reads; nothing if it has none.
  std::optional<Case> (*with_finite_values)(const Case&) = nullptr;
  // Proposes what a wrong kernel may have computed.
  void (*hypotheses)(HypothesisTester&) = nullptr;
  // Runs the kernel on other values, to recover what it read. It is called if no hypothesis settles the
  // cause.
  void (*probes)(HypothesisTester&) = nullptr;

  Contract contract(std::string_view json) const;
};

// With `lse` in the layout that the contract names.
std::vector<Output> in_convention(std::vector<Output> outputs, const Contract& contract);

// Inputs, and outputs without elements.
Tensors shapes_of(const Case& c, const CaseInfo& info);

}  // namespace attncheck
