#include "harness/check/case_check.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace attncheck {
namespace {

bool is_aligned(const Layout& layout, const Shape& shape, int64_t alignment) {
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
    if (shape[axis] > 1 && layout.strides[axis] % alignment != 0) return false;
  }
  return layout.offset % alignment == 0 && layout.strides.back() == 1;
}

bool holds_nan(const Tensor& tensor) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i) {
    if (std::isnan(flat.real(i))) return true;
  }
  return false;
}

// A real number as large as the huge poison may be data, in FP8 above all, so only a whole row of them
// counts.
bool holds(const Tensor& tensor, Poison poison) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  const bool real = is_real(tensor.dtype);
  if (real && poison == Poison::nan) return flat.first_non_finite(flat.data) >= 0;
  const int64_t row = real && tensor.rank() > 0 ? tensor.shape.back() : 1;
  const double value = poison_value(tensor.dtype, poison);
  const auto is_poison = [&](int64_t i) {
    return poison == Poison::nan ? flat.integer(i) < 0 : flat.real(i) == value;
  };
  for (int64_t first = 0; first < flat.numel(); first += row) {
    int64_t run = 0;
    while (run < row && is_poison(first + run)) ++run;
    if (run == row) return true;
  }
  return false;
}

// Compares `second` with the rows of `first` from `first_row` on. The text counts `rows_before` more.
std::string difference(const Tensors& first, int64_t first_row, const Tensors& second,
                       int64_t rows_before = 0) {
  for (const auto& [name, part] : second) {
    const Tensor whole = first.at(name).slice(0, first_row, first_row + part.shape[0]).compact();
    const int64_t flat = first_difference(whole, part);
    if (flat < 0) continue;
    Shape index = unravel(flat, part.shape);
    index[0] += rows_before + first_row;
    return fmt::format("{}{} is {:.9g}, then {:.9g}", name, to_string(index),
                       whole.reshaped({part.numel()}).real(flat), part.reshaped({part.numel()}).real(flat));
  }
  return "";
}

// A case that was drawn for one contract still tests a kernel whose contract takes less poison.
// Returns whether there was any.
bool replace_excess_poison(Case& c, const Contract& contract) {
  const auto excess_poison = contract.operation->excess_poison;
  if (excess_poison == nullptr || excess_poison(c, contract).empty()) return false;
  for (auto& input : c.inputs) input.second = input.second.clone();  // the elements are shared
  for (const auto& [part, numbers] : excess_poison(c, contract)) part.copy_from(numbers);
  return true;
}

}  // namespace

CaseCheck::CaseCheck(Case c, Contract contract)
    : operation_(contract.operation),
      case_(std::move(c)),
      contract_(std::move(contract)),
      info_(operation_->validate(case_, contract_)),
      placement_(Placement::parse(case_.placement)) {
  contract_ = contract_.for_case(info_.setting_values);
  const Tensors tensors = shapes_of(case_, info_);
  std::string contract_json = contract_.to_json();
  // A layout drawn for an output does not carry over to a convention that gives it another shape.
  if (!case_.contract.empty() && case_.contract != contract_json) {
    for (const Output& drawn : operation_->outputs(case_, operation_->contract(case_.contract))) {
      if (drawn.shape != tensors.at(drawn.name).shape && placement_.layouts.erase(drawn.name) > 0)
        case_.placement = placement_.to_json();
    }
  }
  const auto& far = placement_.far_pages;
  const auto same = [](const Names& a, const Names& b) {
    return std::is_permutation(a.begin(), a.end(), b.begin(), b.end());
  };
  if (far && (far->caches.empty() || !same(far->caches, info_.caches) || !same(far->tables, info_.tables))) {
    reject("far_pages must name this case's paged caches, [{}], and its page tables, [{}]",
           join(info_.caches), join(info_.tables));
  }
  if (far && (!same(far->slots, info_.slots) || far->page_size != info_.page_size)) {
    reject("far_pages must name this case's lists of slots, [{}], and a page_size of {}", join(info_.slots),
           info_.page_size);
  }
  if (far && far->first < info_.fixed_pages)
    reject("far_pages.first is {}, but the reserved slot's page, {}, must not move", far->first,
           info_.fixed_pages - 1);
  placement_.check(tensors);
  case_.params = info_.params;
  case_.contract = std::move(contract_json);

  plan_calls();
  if (const std::string reason = unsupported(); !reason.empty()) verdict_ = Verdict::skipped(reason);
}

// An extra call is made only if the contract covers it too. NaN promises no bits, so it gets none.
void CaseCheck::plan_calls() {
  steps_ = {Step::main};
  if (info_.non_finite || !contract_.supports.allows("calls", name_of(placement_.calls))) return;
  if (placement_.calls == Calls::twice) steps_.push_back(Step::repeat);
  if (placement_.calls == Calls::after_other && operation_->warm_up_case != nullptr &&
      adopt_extra(operation_->warm_up_case(case_), 0))
    steps_.insert(steps_.begin(), Step::warm_up);
  if (placement_.calls == Calls::alone && operation_->single_request != nullptr) {
    const std::optional<SingleRequest> single = operation_->single_request(case_, placement_.seed);
    if (single && adopt_extra(single->alone, single->first_row)) steps_.push_back(Step::alone);
  }
  if (placement_.calls == Calls::chunked && contract_.chunk_invariant) plan_chunks();
}

// The pieces are held to their request alone, so that this promise does not imply batch invariance.
void CaseCheck::plan_chunks() {
  Chunks chunks = operation_->chunks(case_, placement_.seed);
  std::vector<Extra> pieces;
  for (SingleRequest& piece : chunks.pieces) {
    if (std::optional<Extra> extra = extra_of(std::move(piece.alone), piece.first_row))
      pieces.push_back(std::move(*extra));
  }
  if (pieces.empty()) return;
  if (chunks.whole) {
    if (!adopt_extra(chunks.whole->alone, chunks.whole->first_row)) return;
    steps_.push_back(Step::alone);
  }
  pieces_ = std::move(pieces);
  steps_.insert(steps_.end(), pieces_.size(), Step::piece);
}

// Nothing if the contract does not cover the case.
std::optional<CaseCheck::Extra> CaseCheck::extra_of(Case c, int64_t first_row) const {
  CaseInfo info = operation_->validate(c, contract_);
  if (contract_.supports.first_outside(info.setting_values)) return std::nullopt;
  if (operation_->unsupported != nullptr && !operation_->unsupported(c, contract_).empty())
    return std::nullopt;
  return Extra{std::move(c), std::move(info), first_row};
}

bool CaseCheck::adopt_extra(Case c, int64_t first_row) {
  std::optional<Extra> extra = extra_of(std::move(c), first_row);
  if (extra) extra_ = std::move(*extra);
  return extra.has_value();
}

// Null if the step calls the kernel on the case itself.
const CaseCheck::Extra* CaseCheck::extra_for(size_t step) const {
  if (steps_[step] == Step::piece) return &pieces_[step + pieces_.size() - steps_.size()];
  return steps_[step] == Step::warm_up || steps_[step] == Step::alone ? &extra_ : nullptr;
}

SettingValues CaseCheck::setting_values() const {
  bool strided = false;
  bool far = false;
  for (const auto& [name, tensor] : shapes_of(case_, info_)) {
    strided = strided || placement_.layout_of(name, tensor).strides != compact_strides(tensor.shape);
    far = far || (placement_.reach(name, tensor) > INT32_MAX && tensor.numel() <= INT32_MAX);
  }
  SettingValues all = info_.setting_values;
  all.emplace_back("strided", strided);
  all.emplace_back("far_offsets", far);
  all.emplace_back("calls", name_of(steps_.size() > 1 ? placement_.calls : Calls::once));
  return all;
}

std::string CaseCheck::summary() const {
  std::string text = info_.summary;
  for (const auto& [name, value] : setting_values()) {
    if ((name == "strided" || name == "far_offsets") && value == Value(true)) text += "; " + name;
  }
  if (steps_.size() > 1) text += "; calls " + name_of(placement_.calls);
  return text;
}

// An operation lists its main output first. That may have rows which only pad a batch without queries. If it
// is a cache, the slots say how much is stored.
bool CaseCheck::is_empty() const {
  const auto is_zero_throughout = [&](std::string_view setting) {
    const SettingValues& values = info_.setting_values;
    const auto zeros = std::ranges::count(values, SettingValues::value_type(setting, int64_t{0}));
    return zeros > 0 && zeros == std::ranges::count(values, setting, &SettingValues::value_type::first);
  };
  if (is_zero_throughout("batch") || is_zero_throughout("lq")) return true;
  const Output& main = info_.outputs.front();
  if (!case_.inputs.contains(main.name)) return std::ranges::count(main.shape, 0) > 0;
  return !info_.slots.empty() && case_.inputs.at(info_.slots.front()).numel() == 0;
}

bool CaseCheck::allows(Poison poison) const { return contract_.supports.allows("poison", name_of(poison)); }

std::string CaseCheck::unsupported() const {
  SettingValues needed = setting_values();
  // A contract that asks for strides, far offsets or more calls is not broken by a case too small to show
  // them.
  std::erase_if(needed, [](const auto& setting) {
    return setting.first == "calls" ||
           ((setting.first == "strided" || setting.first == "far_offsets") && setting.second == Value(false));
  });
  if (const auto outside = contract_.supports.first_outside(needed))
    return "the contract does not support " + *outside;
  const Tensors tensors = shapes_of(case_, info_);
  for (const std::string& name : info_.row_tensors) {
    const Tensor& tensor = tensors.at(name);
    if (contract_.alignment > 1 &&
        !is_aligned(placement_.layout_of(name, tensor), tensor.shape, contract_.alignment)) {
      return fmt::format("the contract needs the rows of {} aligned to {} elements", name,
                         contract_.alignment);
    }
  }
  // NaN that the operation reads is not poison.
  const std::optional<Case> finite = info_.non_finite ? operation_->with_finite_values(case_) : std::nullopt;
  for (const auto& [name, tensor] : finite ? finite->inputs : case_.inputs) {
    const bool has_unused = contains(info_.row_tensors, name) || contains(info_.tables, name);
    for (const Poison poison : {Poison::nan, Poison::huge}) {
      if (!contains(contract_.finite_unused, name) && (!has_unused || allows(poison))) continue;
      if (poison == Poison::nan && contains(info_.scores, name) ? holds_nan(tensor) : holds(tensor, poison))
        return fmt::format("the contract needs ordinary values in the unused parts of {}", name);
    }
  }
  if (operation_->unmet_precondition != nullptr) {
    if (std::string reason = operation_->unmet_precondition(case_, contract_); !reason.empty()) return reason;
  }
  return against_conventions();
}

std::string CaseCheck::against_conventions() const {
  if (info_.non_finite && !contract_.indices_in_range)
    return R"(the case has NaN or infinite values, which need "promises": {"indices_in_range": true})";
  return operation_->unsupported == nullptr ? "" : operation_->unsupported(case_, contract_);
}

// An extra case's tensors are no larger than the main one's, so the same strides fit.
Call CaseCheck::call_for(size_t step) const {
  const Extra* extra = extra_for(step);
  const CaseInfo& info = extra != nullptr ? extra->info : info_;
  Case given{
      .op = case_.op, .params = info.params, .inputs = extra != nullptr ? extra->c.inputs : case_.inputs};
  Placement placement = placement_;
  for (auto& [name, tensor] : given.inputs) {  // a kernel is passed [] as [1]
    if (tensor.rank() > 0) continue;
    tensor = tensor.reshaped({1});
    placement.layouts.erase(name);
  }
  if (operation_->to_kernel != nullptr) operation_->to_kernel(given, placement, contract_);
  Tensors outputs;
  for (const Output& output : info.outputs) {
    if (output.optional && contains(contract_.omits, output.name)) continue;
    if (const auto input = given.inputs.find(output.name); input != given.inputs.end()) {
      outputs[output.name] = input->second.clone();
    } else {
      fill_unwritten(outputs[output.name] = Tensor::zeros(output.dtype, output.shape));
    }
  }
  placement.seed ^= static_cast<int64_t>(step);  // which changes only the low kCallSeedBits
  if (!contract_.finite_unused.empty() || !allows(placement.poison))
    placement.poison = Poison::stale;  // also between rows
  return {case_.op,           std::move(given.params), std::move(given.inputs),
          std::move(outputs), std::move(placement),    &case_,
          info.aliases};
}

std::optional<Call> CaseCheck::first_call() const {
  return verdict_.outcome == Outcome::skip ? std::nullopt : std::optional(call_for(0));
}

const Verdict& CaseCheck::run(const KernelFn& kernel) {
  case_.actual.clear();
  const bool had_poison = replace_excess_poison(case_, contract_);
  if (!extra_.c.inputs.empty()) replace_excess_poison(extra_.c, contract_);
  for (Extra& piece : pieces_) replace_excess_poison(piece.c, contract_);
  for (size_t i = 0; i < steps_.size() && !verdict_.failed() && verdict_.outcome != Outcome::skip; ++i) {
    const CallResult result = kernel(call_for(i));
    if (result.verdict.outcome != Outcome::pass) {
      verdict_ = result.verdict;
    } else if (steps_[i] == Step::piece) {
      verdict_ = assess_piece(*extra_for(i), result.outputs);
    } else if (steps_[i] != Step::warm_up) {
      verdict_ = assess(steps_[i], result.outputs);
    }
  }
  if (had_poison && verdict_.outcome == Outcome::pass) {
    verdict_.detail += fmt::format("{}masked keys held numbers in place of the case's poison, which needs {}",
                                   verdict_.detail.empty() ? "" : "; ", R"("poisoned_keys": "masked")");
  }
  return verdict_;
}

Verdict CaseCheck::assess(Step step, const Tensors& outputs) {
  if (!pieces_.empty())
    whole_ = operation_->defined_outputs(step == Step::alone ? extra_.c : case_, contract_, outputs);
  if (step == Step::main) {
    case_.actual = outputs;
    return operation_->judge(case_, contract_, outputs);
  }
  const bool alone = step == Step::alone;
  const Case& second = alone ? extra_.c : case_;
  const std::string differs =
      difference(operation_->defined_outputs(case_, contract_, case_.actual), alone ? extra_.first_row : 0,
                 operation_->defined_outputs(second, contract_, outputs));
  if (differs.empty()) return verdict_;
  if (alone && contract_.batch_invariant) {
    return Verdict::failure(FailureKind::batch_dependent,
                            differs + " with the request alone; the contract promises batch invariance");
  }
  if (!alone && contract_.repeatable) {
    return Verdict::failure(FailureKind::unrepeatable,
                            differs + " in a second call; the contract promises the same bits");
  }
  if (alone) return judge_part(second, outputs, "with one request run alone");
  Verdict verdict = operation_->judge(second, contract_, outputs);
  verdict.call = WhichCall::repeat;
  verdict.detail += "; in a second call";
  return verdict.failed() ? verdict : verdict_;
}

// A piece that is outright wrong has another cause than its rounding, so that failure comes first.
Verdict CaseCheck::assess_piece(const Extra& piece, const Tensors& outputs) const {
  const std::string differs = difference(
      whole_, piece.first_row, operation_->defined_outputs(piece.c, contract_, outputs), extra_.first_row);
  if (differs.empty()) return verdict_;
  const int64_t first = extra_.first_row + piece.first_row;
  const int64_t rows = piece.info.outputs.front().shape[0];
  const std::string how =
      rows == 1 ? fmt::format("with token {} in a call of its own", first)
                : fmt::format("with tokens {} to {} in a call of their own", first, first + rows - 1);
  if (Verdict verdict = judge_part(piece.c, outputs, how); verdict.failed()) return verdict;
  return Verdict::failure(FailureKind::chunk_dependent,
                          fmt::format("{} {}; the contract promises chunk invariance", differs, how));
}

// The failure of a call on a part of the case, or else the verdict so far.
Verdict CaseCheck::judge_part(const Case& part, const Tensors& outputs, const std::string& how) const {
  Verdict verdict = operation_->judge(part, contract_, outputs);
  if (!verdict.failed()) return verdict_;
  verdict.call = WhichCall::alone;
  verdict.part = std::make_shared<const Case>(part);
  verdict.detail += "; " + how;
  return verdict;
}

Verdict CaseCheck::judge(const Tensors& actual) const {
  expect_outputs(actual, info_.outputs);
  const std::string reason = against_conventions();
  return reason.empty() ? operation_->judge(case_, contract_, actual) : Verdict::skipped(reason);
}

void expect_outputs(const Tensors& given, const std::vector<Output>& outputs) {
  const std::string prefix = "actual.";
  Names names;
  for (const Output& output : outputs) names.push_back(prefix + output.name);
  for (const auto& tensor : given) expect_known("output", prefix + tensor.first, names);
  for (const Output& output : outputs) {
    const auto found = given.find(output.name);
    if (found == given.end() && output.optional) continue;
    if (found == given.end()) reject("the file has no '{}{}'", prefix, output.name);
    const Tensor& tensor = found->second;
    if (tensor.shape != output.shape) {
      reject("{}{} has shape {}, but must be {}", prefix, output.name, to_string(tensor.shape),
             to_string(output.shape));
    }
    if (tensor.dtype != output.dtype) {
      reject("{}{} is {}, but the case's types and parameters make it {}", prefix, output.name,
             name_of(tensor.dtype), name_of(output.dtype));
    }
  }
}

}  // namespace attncheck
