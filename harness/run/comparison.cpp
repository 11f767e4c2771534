#include "harness/run/comparison.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "harness/check/case_check.h"

namespace attncheck {
namespace {

struct Attempt {
  ComparedCase::Side side;
  Tensors outputs;  // their specified parts
};

// The first call is made once more at the end, and its shorter time counts: the other may have compiled.
Attempt attempt(Backend& backend, const Operation& operation, const Case& c, const Contract& contract,
                const RunOptions& options) {
  const KernelFn kernel = excusing_races(backend.kernel_fn(), options.known_failures, backend.name());
  CaseCheck check(c, contract);
  const std::optional<Call> first = check.first_call();
  std::optional<Seconds> time;
  const Verdict verdict = check.run([&](const Call& call) {
    CallResult result = kernel(call);
    time = time.value_or(result.time);
    return result;
  });
  const Case& record = check.record();
  if (record.actual.empty() || check.info().non_finite) return {{verdict, {}}, {}};  // NaN promises no bits
  if (const CallResult again = kernel(*first); again.verdict.outcome == Outcome::pass)
    time = std::min(*time, again.time);
  return {{verdict, *time}, operation.defined_outputs(record, contract, record.actual)};
}

ChangedOutput change_in(const std::string& name, const Tensor& before, const Tensor& after) {
  ChangedOutput change{name, 0, after.numel(), ""};
  if (before.shape != after.shape || before.dtype != after.dtype) {
    change.changed = std::max(before.numel(), after.numel());
    change.elements = change.changed;
    change.first =
        fmt::format("{} had shape {} and has {}", name, to_string(before.shape), to_string(after.shape));
    return change;
  }
  const Tensor a = before.reshaped({before.numel()});
  const Tensor b = after.reshaped({after.numel()});
  for (int64_t i = 0; i < change.elements; ++i) {
    if (std::memcmp(a.at(i), b.at(i), size_of(a.dtype)) == 0 || ++change.changed > 1) continue;
    change.first = fmt::format("{}{} was {:.9g} and is {:.9g}", name, to_string(unravel(i, after.shape)),
                               a.real(i), b.real(i));
  }
  return change;
}

bool is_source_emulator(const std::string& backend) {
  const std::string name = backend.substr(0, backend.find(':'));
  return name == "emu-cuda" || name == "emu-hip";
}

}  // namespace

// Our source emulators have no PTX, and are worth comparing with one that has.
Comparison::Comparison(const std::string& old_backend, const RunOptions& options)
    : before_(old_backend, is_source_emulator(old_backend) ? Emulation() : options.emulation),
      after_(options.backend, options.emulation),
      options_(options) {}

void Comparison::start(const CaseSource& source) {
  source_ = &source;
  old_contract_.reset();
  if (const auto own = before_.contract(source.operation->name))
    old_contract_ = options_.contract.empty() ? source.operation->contract(*own) : source.contract;
  for (Backend* backend : {&before_, &after_})
    backend->set_timeout(options_.timeout.value_or(usual_timeout(*backend, source.size)));
  const std::lock_guard lock(mutex_);
  operations_.push_back({source.operation->name, old_contract_.has_value(), {}});
}

void Comparison::add(int64_t index, const AnySpec& spec) {
  if (!old_contract_) return;
  const Operation& operation = *source_->operation;
  const Case c = CaseCheck(source_->build(spec), source_->contract).record();
  const Attempt before = attempt(before_, operation, c, *old_contract_, options_);
  const Attempt after = attempt(after_, operation, c, source_->contract, options_);
  ComparedCase compared{
      index, before.side, after.side, !before.outputs.empty() && !after.outputs.empty(), {}};
  for (const auto& [name, tensor] : after.outputs) {
    if (!before.outputs.contains(name)) continue;
    ChangedOutput change = change_in(name, before.outputs.at(name), tensor);
    if (change.changed > 0) compared.changes.push_back(std::move(change));
  }
  const std::lock_guard lock(mutex_);
  std::vector<ComparedCase>& cases = operations_.back().cases;
  cases.insert(std::find_if(cases.begin(), cases.end(),
                            [&](const ComparedCase& other) { return other.index > index; }),
               compared);
}

std::vector<ComparedOperation> Comparison::operations() const {
  const std::lock_guard lock(mutex_);
  return operations_;
}

bool Comparison::compared_any() const {
  return std::any_of(operations_.begin(), operations_.end(), [](const ComparedOperation& operation) {
    return std::any_of(operation.cases.begin(), operation.cases.end(),
                       [](const ComparedCase& c) { return c.before.verdict.outcome != Outcome::skip; });
  });
}

}  // namespace attncheck
