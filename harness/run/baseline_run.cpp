#include "harness/run/baseline_run.h"

#include <algorithm>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/baseline/recipe.h"
#include "harness/diagnose/diagnose.h"
#include "harness/run/kept_files.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using baseline::StoredCase;

CaseCheck check_of(const CaseSource& source, const StoredCase& stored) {
  return {baseline::case_from_recipe(source.operation->name, Json::parse(stored.recipe)), source.contract};
}

// An emulator schedules by the seed, so with another seed it shows a kernel whose bits depend on timing.
bool repeats(const CaseCheck& check, const StoredCase& stored, const KernelFn& kernel) {
  Call again = *check.first_call();
  again.placement.seed ^= 1;
  const CallResult result = kernel(again);
  return result.verdict.outcome == Outcome::pass &&
         baseline::changes_between(stored.result.outputs, baseline::defined_outputs(check, result.outputs))
             .empty();
}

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
    reject("there is no baseline {}; a run that updates it stores one", options_.baseline.string());
  old_ = baseline::read_baseline(options_.baseline);
  expect_comparable(old_, options_, selection, device);
  live_.change([&](RunReport& report) { report.inputs["baseline"] = old_.checksum; });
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

BaselineRecord BaselineRun::record_of(const CaseCheck& check, const StoredCase* old, int64_t index) const {
  BaselineRecord stored{{.index = index, .is_stored = true}, {}};
  CaseResult& result = stored.record.result;
  result.verdict = check.verdict();
  result.setting_values = check.setting_values();
  if (result.verdict.map) result.verdict.map = result.verdict.map->coarse();
  result.smallest_verdict = result.verdict;
  result.summary = result.smallest_summary = check.summary();
  if (old == nullptr || check.record().actual.empty() || result.verdict.failed()) return stored;
  Drift drift{
      baseline::changes_between(old->result.outputs, baseline::defined_outputs(check, check.record().actual)),
      old->result.share,
      old->result.error,
      {old->result.error}};
  if (drift.changes.empty()) drift.old_share = result.verdict.share;  // by today's bounds
  if (!drift.changes.empty()) drift.error = baseline::row_error(check);
  if (old_.device != fresh_.device) drift.changes.clear();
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
  if (check->verdict().failed()) keep_failure(*check, record.record, kernel);
  return record;
}

// Nothing, for a case that has no place in a baseline: one that is skipped, or a known failure.
std::optional<BaselineRecord> BaselineRun::store(const CaseSource& source, StoredCase& fresh,
                                                 const KernelFn& kernel) {
  const std::optional<Json> recipe = baseline::draw_recipe(source, fresh.index);
  if (!recipe) return std::nullopt;
  fresh.recipe = to_text(*recipe);
  CaseCheck check = check_of(source, fresh);
  const Verdict& verdict = check.run(kernel);
  const CaseResult result{verdict, "", check.setting_values()};
  const auto excuses = [&](const KnownFailure& known) {
    return known.op == source.operation->name && known.excuses(result);
  };
  if (verdict.outcome == Outcome::skip || std::ranges::any_of(live_.report().known_failures, excuses))
    return std::nullopt;

  const std::vector<StoredCase>& old = old_.operations.at(source.operation->name);
  const auto same = std::ranges::lower_bound(old, fresh.index, {}, &StoredCase::index);
  BaselineRecord record =
      record_of(check, same != old.end() && same->recipe == fresh.recipe ? &*same : nullptr, fresh.index);
  if (verdict.failed()) {
    keep_failure(check, record.record, kernel);
    return record;
  }
  fresh.summary = check.summary();
  fresh.result = {baseline::stored_form(baseline::defined_outputs(check, check.record().actual)),
                  verdict.share, record.drift ? record.drift->error.size : baseline::row_error(check).size};
  fresh.repeatable = record.repeatable = repeats(check, fresh, kernel);
  return record;
}

// The first few, so that a user can run an old build on them.
void BaselineRun::keep_changed_cases(const CaseSource& source) {
  const std::vector<StoredCase>& old = old_.operations.at(source.operation->name);
  live_.change([&](RunReport& report) {
    int kept = 0;
    for (BaselineRecord& stored : report.operations.back().baseline->cases) {
      if (!(options_.gate == Gate::bits ? stored.changed() : stored.grew()) || ++kept > kShownChanges)
        continue;
      const int64_t index = stored.record.index;
      stored.record.saved =
          save(check_of(source, *std::ranges::find(old, index, &StoredCase::index)).record(), index);
    }
  });
}

void BaselineRun::run(const CaseSource& source, std::span<const KernelFn> kernels) {
  const bool is_update = options_.update_baseline;
  if (is_update && live_.report().result() == RunResult::fail) return;
  const std::vector<StoredCase>& old = old_.operations[source.operation->name];
  std::vector<StoredCase> cases;
  if (is_update) {
    for (const CaseRecord& record : live_.report().operations.back().cases) cases.push_back({record.index});
  } else {
    for (size_t i = options_.shard; i < old.size(); i += options_.shards) cases.push_back(old[i]);
  }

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
  live_.change([&](RunReport& report) { report.operations.back().baseline = result; });
  if (!is_update && !result.failure().empty()) keep_changed_cases(source);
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
