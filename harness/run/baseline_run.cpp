#include "harness/run/baseline_run.h"

#include <algorithm>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/baseline/recipe.h"
#include "harness/diagnose/diagnose.h"
#include "harness/run/error_gate.h"
#include "harness/run/kept_files.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using baseline::StoredCase;

CaseCheck check_of(const CaseSource& source, const StoredCase& stored) {
  return {baseline::case_from_recipe(source.operation->name, Json::parse(stored.recipe)), source.contract};
}

// An emulator schedules by the seed, so with another seed it shows a kernel whose bits depend on timing.
CaseCheck with_other_seed(const CaseCheck& check) {
  Case c = check.record();
  Placement placement = check.placement();
  placement.seed ^= 1;
  c.placement = placement.to_json();
  return {c, check.contract()};
}

Tensors outputs_of(const CaseCheck& check) { return baseline::defined_outputs(check, check.record().actual); }

void expect_comparable(const baseline::Baseline& old, const RunOptions& options, const Selection& selection,
                       const std::string& device) {
  const std::string file = options.baseline.string();
  Names stored_ops;
  bool has_any = false;
  for (const auto& [op, cases] : old.operations) {
    stored_ops.push_back(op);
    const bool is_run =
        std::ranges::count(selection.sources, op, [](const CaseSource& s) { return s.operation->name; }) > 0;
    has_any = has_any || is_run;
    if (!is_run && options.ops.empty() && std::ranges::count(selection.left_out, op, &LeftOut::op) == 0)
      reject("{} has cases of {}, which the backend lacks; name the operations that you want", file, op);
    if (is_run && options.gate == Gate::bits && !std::ranges::all_of(cases, &StoredCase::repeatable))
      reject("{} is of a kernel that was not repeatable, so it needs the gate 'error'", file);
  }
  if (!has_any) reject("{} has only cases of {}, which this run does not check", file, join(stored_ops));
  if (options.gate == Gate::bits && old.device != device) {
    reject(
        "{} holds the bits of '{}', and this is '{}'; keep a baseline for each device, or use the gate "
        "'error'",
        file, old.device, device);
  }
}

}  // namespace

BaselineRun::BaselineRun(LiveReport& live, const Selection& selection, const std::string& device)
    : live_(live),
      options_(live.report().options),
      file_(absolute(options_.baseline)),
      folder_(absolute(options_.out)),
      old_{device, {}, {}},
      fresh_{device, {}, {}} {
  if (options_.update_baseline) {
    if (options_.shards > 1) reject("one shard cannot update a baseline; update it in a run without shards");
    expect_writable(options_.baseline);
    if (exists(weakly_canonical(file_))) old_ = baseline::read_baseline(options_.baseline);
    baseline::expect_same_device(old_, device, options_.baseline);
    return;
  }
  if (!exists(file_))
    reject(
        "there is no baseline {}; store one with --update-baseline, update_baseline=True or pytest "
        "--attncheck-update-baseline",
        options_.baseline.string());
  old_ = baseline::read_baseline(options_.baseline);
  expect_comparable(old_, options_, selection, device);
  Names unchecked;
  for (const LeftOut& left_out : selection.left_out) {
    if (old_.operations.contains(left_out.op)) unchecked.push_back(left_out.op);
  }
  live_.change([&](RunReport& report) {
    report.inputs["baseline"] = old_.checksum;
    if (!unchecked.empty())
      report.notes.push_back("NOT checked: the baseline's cases of " + join(unchecked) +
                             ", which this run leaves out");
  });
}

std::filesystem::path BaselineRun::save(const Case& c, int64_t index) const {
  const std::string name = fmt::format("{}-baseline-{}.safetensors", c.op, index);
  return options_.out / save_reproducer(c, folder_ / name).filename();
}

// A stored case has no simpler forms, so it is not shrunk.
void BaselineRun::keep_failure(const CaseCheck& check, CaseRecord& record, const KernelFn& kernel) {
  Case c = check.record();
  c.expected = check.contract().operation->reference(c);
  record.saved = save(c, record.index);
  if (options_.shrink_time > Seconds(0) && !has_diagnosis_.exchange(true))
    record.result.diagnosis = diagnose(check, check.verdict(), kernel);
}

std::string BaselineRun::known_reason(const CaseCheck& check) const {
  const CaseResult result{check.verdict(), "", check.setting_values()};
  for (const KnownFailure& known : live_.report().known_failures) {
    if (known.op == check.record().op && known.excuses(result)) return known.reason;
  }
  return "";
}

BaselineRecord BaselineRun::record_of(const CaseCheck& check, const StoredCase* old, int64_t index) const {
  BaselineRecord stored{{.index = index, .is_stored = true}, {}};
  CaseResult& result = stored.record.result;
  result.verdict = check.verdict();
  result.setting_values = check.setting_values();
  if (result.verdict.map) result.verdict.map = result.verdict.map->coarse();
  result.smallest_verdict = result.verdict;
  result.summary = result.smallest_summary = check.summary();
  if (old == nullptr || check.record().actual.empty() || result.verdict.failed()) return stored;
  Drift drift{baseline::changes_between(old->result.outputs, outputs_of(check)), old->result.share,
              old->result.errors};
  if (drift.changes.empty()) drift.old_share = result.verdict.share;  // by today's bounds
  if (!drift.changes.empty()) drift.errors = baseline::row_errors(check);
  if (old_.device != fresh_.device)
    std::erase_if(drift.changes, [](const auto& change) { return !change.is_gone; });
  stored.drift = drift;
  return stored;
}

BaselineRecord BaselineRun::check_stored(const CaseSource& source, const StoredCase& stored,
                                         const KernelFn& kernel) {
  std::optional<CaseCheck> check;
  try {
    check.emplace(check_of(source, stored));
  } catch (const BadInput& misfit) {  // the contract now gives an output another shape, say
    return {{.index = stored.index,
             .result = {Verdict::skipped(misfit.what()), stored.summary},
             .is_stored = true},
            {}};
  }
  check->run(kernel);
  BaselineRecord record = record_of(*check, &stored, stored.index);
  record.record.known = known_reason(*check);
  if (record.is_broken()) keep_failure(*check, record.record, kernel);
  return record;
}

// `fresh` is the file's case of its index, or else only an index. Nothing, for a case that has no place in a
// baseline: one that is skipped, or a known failure.
std::optional<BaselineRecord> BaselineRun::store(const CaseSource& source, StoredCase& fresh,
                                                 const KernelFn& kernel) {
  const StoredCase old = fresh;
  const bool is_drawn = fresh.index < std::ssize(live_.report().operations.back().cases);
  const std::optional<Json> recipe = is_drawn ? baseline::draw_recipe(source, fresh.index) : std::nullopt;
  const bool is_same = !old.recipe.empty() && (!recipe || *recipe == Json::parse(old.recipe));
  if (!is_same && !recipe) return std::nullopt;
  if (!is_same) fresh.recipe = to_text(*recipe);
  std::optional<CaseCheck> first;
  try {
    first.emplace(check_of(source, fresh));
  } catch (const BadInput&) {  // an old case that the contract no longer fits
    return std::nullopt;
  }
  CaseCheck second = with_other_seed(*first);
  for (CaseCheck* check : {&*first, &second}) {
    if (check->run(kernel).outcome == Outcome::skip || !known_reason(*check).empty()) return std::nullopt;
    if (!check->verdict().failed()) continue;
    BaselineRecord record = record_of(*check, nullptr, fresh.index);
    keep_failure(*check, record.record, kernel);
    return record;
  }
  BaselineRecord record = record_of(*first, is_same ? &old : nullptr, fresh.index);
  fresh.summary = first->summary();
  const Tensors outputs = outputs_of(*first);
  if (!is_same || record.changed() || outputs.size() != old.result.outputs.size()) {
    fresh.result = {baseline::stored_form(outputs), first->verdict().share};
    const baseline::RowErrors errors = record.changed() ? record.drift->errors : baseline::row_errors(*first);
    std::ranges::transform(errors, fresh.result.errors.begin(), &baseline::RowError::size);
  }
  fresh.repeatable = record.repeatable =
      baseline::changes_between(fresh.result.outputs, outputs_of(second)).empty();
  return record;
}

// An update keeps the file's cases beyond those of the run, so that a short run does not thin the baseline.
std::vector<StoredCase> BaselineRun::cases_to_run(const std::vector<StoredCase>& old) const {
  std::vector<StoredCase> cases;
  if (!options_.update_baseline) {
    for (size_t i = options_.shard; i < old.size(); i += options_.shards) cases.push_back(old[i]);
    return cases;
  }
  const int64_t drawn = std::ssize(live_.report().operations.back().cases);
  for (int64_t index = 0; index < drawn; ++index) cases.push_back({index});
  for (const StoredCase& stored : old)
    (stored.index < drawn ? cases[stored.index] : cases.emplace_back()) = stored;
  return cases;
}

// The first one, or under the error gate the worst, so that a user can run an old build on it.
void BaselineRun::keep_changed_case(const CaseSource& source) {
  live_.change([&](RunReport& report) {
    std::vector<BaselineRecord>& cases = report.operations.back().baseline->cases;
    auto first = std::ranges::find_if(cases, &BaselineRecord::changed);
    const std::vector<Growth> growths = error_gate(cases).growths;
    if (options_.gate == Gate::error && !growths.empty())
      first = cases.begin() + (std::ranges::max(growths, {}, &Growth::factor).stored - cases.data());
    if (first == cases.end()) return;
    const int64_t index = first->record.index;
    const StoredCase& stored =
        *std::ranges::find(old_.operations.at(source.operation->name), index, &StoredCase::index);
    first->record.saved = save(check_of(source, stored).record(), index);
  });
}

void BaselineRun::run(const CaseSource& source, std::span<const KernelFn> kernels) {
  const bool is_update = options_.update_baseline;
  if (is_update && live_.report().result() == RunResult::fail) return;
  const std::vector<StoredCase>& old = old_.operations[source.operation->name];
  std::vector<StoredCase> cases = cases_to_run(old);

  std::vector<std::optional<BaselineRecord>> records(cases.size());
  std::atomic<size_t> taken = 0;
  const auto work = [&](int64_t job) {
    try {
      for (size_t i = taken++; i < cases.size(); i = taken++)
        records[i] =
            is_update ? store(source, cases[i], kernels[job]) : check_stored(source, cases[i], kernels[job]);
    } catch (...) {
      taken = cases.size();
      throw;
    }
  };
  if (kernels.size() == 1) {
    work(0);
  } else {
    parallel_for(std::ssize(kernels), work, static_cast<int>(kernels.size()));
  }

  BaselineReport result{options_.gate,
                        is_update,
                        !is_update && old.empty(),
                        old_.device == fresh_.device ? "" : old_.device,
                        {}};
  for (size_t i = 0; i < cases.size(); ++i) {
    if (!records[i]) continue;
    result.cases.push_back(*records[i]);
    if (is_update) fresh_.operations[source.operation->name].push_back(std::move(cases[i]));
  }
  const auto is_kept = [](const BaselineRecord& c) { return c.drift || c.is_broken(); };
  if (is_update)
    result.dropped = std::max<int64_t>(std::ssize(old) - std::ranges::count_if(result.cases, is_kept), 0);
  live_.change([&](RunReport& report) { report.operations.back().baseline = result; });
  if (!is_update && !result.failure().empty()) keep_changed_case(source);
}

void BaselineRun::finish() {
  if (!options_.update_baseline) return;
  live_.change([&](RunReport& report) {  // which no signal cuts short
    const std::string file = options_.baseline.string();
    report.baseline_update = report.result() != RunResult::pass
                                 ? fmt::format("{} is not updated, since the run did not pass", file)
                             : baseline::update_baseline(file_, fresh_)
                                 ? fmt::format("wrote {}", file)
                                 : fmt::format("{} is already up to date", file);
  });
}

}  // namespace attncheck
