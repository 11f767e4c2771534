#include "harness/run/comparison.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/json.h"
#include "harness/report/report.h"

namespace attncheck {
namespace {

constexpr size_t kShownCases = 3;

struct Attempt {
  ComparedCase::Side side;
  Tensors outputs;  // their specified parts
};

// The first call is made once more at the end, and its shorter time counts: the other may have compiled.
Attempt attempt(Backend& backend, const Operation& operation, const Case& c, const Contract& contract) {
  CaseCheck check(c, contract);
  const std::optional<Case> first = check.next();
  std::optional<Seconds> time;
  const Verdict verdict = check.run([&](const Case& call) {
    CallResult call_result = backend.execute(call);
    time = time.value_or(backend.kernel_time());
    return call_result;
  });
  const Case& record = check.record();
  if (record.actual.empty()) return {{verdict, {}}, {}};
  if (backend.execute(*first).verdict.outcome == Outcome::pass) time = std::min(*time, backend.kernel_time());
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

using Cases = std::vector<ComparedCase>;

template <class Test>
Cases those(Cases cases, Test test) {
  std::erase_if(cases, [&](const ComparedCase& c) { return !test(c); });
  return cases;
}

bool is_right(const Verdict& verdict) {
  return verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak;
}

std::string listed(std::string_view label, const Cases& cases) {
  constexpr size_t kShown = 12;
  Names indices;
  for (size_t i = 0; i < std::min(kShown, cases.size()); ++i)
    indices.push_back(std::to_string(cases[i].index));
  if (cases.empty()) return "";
  return detail_line(label, fmt::format("{}: {}{}", count_of(std::ssize(cases), "case"), join(indices),
                                        cases.size() > kShown ? " ..." : ""));
}

std::string bits_text(const Cases& compared) {
  const Cases changed = those(compared, [](const ComparedCase& c) { return !c.changes.empty(); });
  if (changed.empty()) return detail_line("bits", "the same in every case");
  std::map<std::string, int64_t> cases_by_output;
  for (const ComparedCase& c : changed) {
    for (const ChangedOutput& change : c.changes) ++cases_by_output[change.name];
  }
  Names outputs;
  for (const auto& [name, count] : cases_by_output) outputs.push_back(fmt::format("{} in {}", name, count));
  std::string text = detail_line(
      "bits", fmt::format("changed in {}: {}", count_of(std::ssize(changed), "case"), join(outputs)));
  for (size_t i = 0; i < std::min(kShownCases, changed.size()); ++i) {
    const ChangedOutput& change = changed[i].changes[0];
    text += detail_line("", fmt::format("case {}: {}; {} of {}", changed[i].index, change.first,
                                        change.changed, count_of(change.elements, "element")));
  }
  return text;
}

std::string error_text(const Cases& compared) {
  double before = 0;
  double after = 0;
  int64_t rose = 0;
  int64_t fell = 0;
  for (const ComparedCase& c : compared) {
    before = std::max(before, c.before.verdict.share);
    after = std::max(after, c.after.verdict.share);
    rose += c.after.verdict.share > c.before.verdict.share ? 1 : 0;
    fell += c.after.verdict.share < c.before.verdict.share ? 1 : 0;
  }
  return detail_line(
      "error", fmt::format("at most {:.3g} of the bound, and was {:.3g}; it rose in {} and fell in {}", after,
                           before, count_of(rose, "case"), fell));
}

std::string time_text(const Cases& compared) {
  Seconds before{};
  Seconds after{};
  std::vector<double> ratios;
  for (const ComparedCase& c : compared) {
    before += c.before.time;
    after += c.after.time;
    ratios.push_back(c.after.time / std::max(c.before.time, Seconds(1e-9)));
  }
  std::sort(ratios.begin(), ratios.end());
  return detail_line("time",
                     fmt::format("{:.3f} ms, and was {:.3f} ms; the median case takes {:.2f} times as long",
                                 1e3 * after.count(), 1e3 * before.count(), ratios[ratios.size() / 2]));
}

Json json_of(const ComparedCase::Side& side) {
  return {{"outcome", name_of(side.verdict.outcome)},
          {"detail", side.verdict.detail},
          {"share", side.verdict.share},
          {"seconds", side.time.count()}};
}

Json json_of(const ComparedCase& c) {
  Json changes = Json::array();
  for (const auto& [name, changed, elements, first] : c.changes)
    changes.push_back({{"output", name}, {"changed", changed}, {"elements", elements}, {"first", first}});
  return {{"old", json_of(c.before)}, {"new", json_of(c.after)}, {"changes", c.compared ? changes : Json()}};
}

}  // namespace

Comparison::Comparison(const std::string& old_backend, const RunOptions& options)
    : before_(old_backend), after_(options.backend), options_(options) {}

void Comparison::start(const CaseSource& source) {
  source_ = &source;
  operations_.push_back({source.operation->name, {}});
  old_contract_.reset();
  if (const auto own = before_.contract(source.operation->name))
    old_contract_ = options_.contract.empty() ? source.operation->contract(*own) : source.contract;
  for (Backend* backend : {&before_, &after_})
    backend->set_timeout(options_.timeout.value_or(usual_timeout(*backend, source.size)));
}

void Comparison::add(int64_t index) {
  if (!old_contract_) return;
  const Operation& operation = *source_->operation;
  const Case c = CaseCheck(source_->generate(index), source_->contract).record();
  const Attempt before = attempt(before_, operation, c, *old_contract_);
  const Attempt after = attempt(after_, operation, c, source_->contract);
  ComparedCase compared{
      index, before.side, after.side, !before.outputs.empty() && !after.outputs.empty(), {}};
  for (const auto& [name, tensor] : after.outputs) {
    if (!before.outputs.contains(name)) continue;
    ChangedOutput change = change_in(name, before.outputs.at(name), tensor);
    if (change.changed > 0) compared.changes.push_back(std::move(change));
  }
  Cases& cases = operations_.back().cases;
  cases.insert(std::find_if(cases.begin(), cases.end(),
                            [&](const ComparedCase& other) { return other.index > index; }),
               compared);
}

std::string Comparison::text() const {
  const auto& [op, cases] = operations_.back();
  if (!old_contract_) return fmt::format("{}: {} does not have it\n", op, printable(before_.name()));
  const Cases compared = those(cases, [](const ComparedCase& c) { return c.compared; });
  std::string text = fmt::format("{} against {}: {} compared\n", op, printable(before_.name()),
                                 count_of(std::ssize(compared), "case"));
  if (!compared.empty()) text += bits_text(compared) + error_text(compared) + time_text(compared);
  return text +
         listed("broken",
                those(cases,
                      [](const auto& c) { return is_right(c.before.verdict) && c.after.verdict.failed(); })) +
         listed("fixed",
                those(cases,
                      [](const auto& c) { return c.before.verdict.failed() && is_right(c.after.verdict); })) +
         listed("skipped", those(cases, [](const auto& c) {
                  return c.before.verdict.outcome == Outcome::skip ||
                         c.after.verdict.outcome == Outcome::skip;
                }));
}

bool Comparison::compared_any() const {
  return std::any_of(operations_.begin(), operations_.end(), [](const ComparedOperation& operation) {
    return std::any_of(operation.cases.begin(), operation.cases.end(),
                       [](const ComparedCase& c) { return c.before.verdict.outcome != Outcome::skip; });
  });
}

std::string Comparison::added_to(const std::string& json_report) const {
  Json json = Json::parse(json_report);
  json["old_backend"] = before_.name();
  for (size_t op = 0; op < operations_.size(); ++op) {
    const Cases& cases = operations_[op].cases;
    for (size_t i = 0; i < cases.size(); ++i)
      json["operations"][op]["cases"][i]["comparison"] = json_of(cases[i]);
  }
  return to_text(json, 1) + "\n";
}

}  // namespace attncheck
