// The inverse of json.cpp.
#include "harness/report/json_read.h"

#include "core/error.h"
#include "core/files.h"
#include "core/json.h"
#include "harness/ops/registry.h"
#include "harness/report/code_coverage.h"
#include "harness/report/heat.h"

namespace attncheck {
namespace {

constexpr int64_t kReportBytes = int64_t{512} << 20;  // about a million cases

// An object's fields, by their types.
class Fields {
 public:
  Fields(const Json& json, std::string_view what) : json_(json), what_(what) { expect_object(json, what); }

  bool has(const char* name) const { return json_.contains(name); }
  const Json& at(const char* name) const { return field(json_, name, what_); }
  Fields object(const char* name) const { return {at(name), name}; }
  std::string text(const char* name) const { return json_text(at(name), name); }
  std::string text_or_empty(const char* name) const { return has(name) ? text(name) : ""; }
  Names names(const char* name) const { return json_names(at(name), name); }
  bool flag(const char* name) const { return has(name) && json_flag(at(name), name); }
  int64_t count(const char* name, int64_t least = 0) const {
    return json_integer(at(name), name, least, int64_t{1} << 52);
  }
  double real(const char* name) const {
    return at(name).is_null() ? kInfinity : json_real(at(name), name, 0, kInfinity);
  }
  Seconds seconds(const char* name) const { return Seconds(real(name)); }

  template <class Enum>
  Enum choice(const char* name, const Names& known) const {
    return enum_named<Enum>(name, text(name), known);
  }

  // Empty if the list is absent.
  template <class Read>
  auto list(const char* name, const Read& read) const {
    std::vector<decltype(read(*this))> items;
    if (!has(name)) return items;
    if (!at(name).is_array()) reject("{} must be a list", name);
    for (const Json& item : at(name))
      items.push_back(
          in_context(fmt::format("{}[{}]", name, items.size()), [&] { return read({item, "it"}); }));
    return items;
  }

 private:
  const Json& json_;
  std::string_view what_;
};

std::shared_ptr<const ErrorMap> map_from(const Fields& f) {
  ErrorMap map{f.text("output"),   f.text("row_name"),     f.text("column_name"),     f.count("rows"),
               f.count("columns"), f.count("row_step", 1), f.count("column_step", 1), {}};
  for (const char digit : f.text("cells")) {
    if (digit < '0' || digit >= '0' + std::ssize(kHeat))
      reject("the map's cells must be digits below {}", kHeat.size());
    map.cells.push_back(kHeat[digit - '0'].first);
  }
  const int64_t cells = std::ssize(map.cells);
  const bool may_fit =
      cells == 0 ? map.rows == 0 || map.columns == 0 : std::max(map.cell_rows(), map.cell_columns()) <= cells;
  if (!may_fit || map.cell_rows() * map.cell_columns() != cells)
    reject("the map's cells do not fit its sizes");
  return cells == 0 ? nullptr : std::make_shared<const ErrorMap>(std::move(map));
}

Verdict verdict_from(const Fields& f) {
  return {.outcome = f.choice<Outcome>("outcome", kOutcomeNames),
          .detail = f.text("detail"),
          .share = f.real("share")};
}

void read_failure(const Fields& f, CaseRecord& record) {
  CaseResult& result = record.result;
  result.verdict.kind = f.choice<FailureKind>("kind", kFailureKindNames);
  result.verdict.refusal = f.flag("refusal");
  if (f.has("map")) result.verdict.map = map_from(f.object("map"));
  result.smallest_summary = f.text("case");
  result.smallest_verdict = Verdict::failure(result.verdict.kind, f.text("detail"));
  result.shrink_steps = f.count("shrink_steps");
  const Fields diagnosis = f.object("diagnosis");
  result.diagnosis = {diagnosis.text("cause"), diagnosis.text("likely"), diagnosis.text("unsure"),
                      diagnosis.text("passes"), diagnosis.text_or_empty("when")};
  result.diagnosis.where = diagnosis.list("where", [](const Fields& suspect) {
    return SuspectLine{suspect.text("line"), suspect.text("reason")};
  });
  record.saved = f.text("path");
  record.replay = f.text("replay");
  record.known = f.text_or_empty("known");
}

CaseRecord case_from(const Fields& f) {
  CaseRecord record{f.count("index"),
                    {verdict_from(f), f.text("case"), {}, f.names("features"), f.flag("empty")},
                    {},
                    f.seconds("seconds")};
  if (f.has("settings")) {
    for (const auto& item : f.at("settings").items())
      record.result.setting_values.emplace_back(item.key(), json_value(item.value(), item.key()));
  }
  if (f.has("varied_from")) record.varied_from = f.count("varied_from");
  record.levels = levels_from_hex(f.text_or_empty("levels"));
  record.drawn_levels = levels_from_hex(f.text_or_empty("drawn_levels"));
  Verdict& verdict = record.result.verdict;
  verdict.cannot_emulate = f.flag("cannot_emulate");
  if (f.has("power")) {
    verdict.method = Method::by_distribution;
    verdict.typical_bound = f.real("power");
  }
  if (verdict.failed() != f.has("failure")) reject("its outcome and its 'failure' disagree");
  if (verdict.failed()) read_failure(f.object("failure"), record);
  return record;
}

BaselineRecord stored_case_from(const Fields& f) {
  BaselineRecord stored{case_from(f), {}, !f.flag("varies")};
  stored.record.is_stored = true;
  if (!f.has("drift")) return stored;
  const Fields drift = f.object("drift");
  stored.drift = {drift.list("changes",
                             [](const Fields& c) {
                               return baseline::OutputChange{c.text("output"), c.text("text"),
                                                             c.flag("gone")};
                             }),
                  drift.real("old_share")};
  for (size_t i = 0; i < baseline::kMeasures.size(); ++i) {
    const char* measure = baseline::kMeasureNames[i].c_str();
    if (!drift.object("errors").has(measure)) continue;
    const Fields error = drift.object("errors").object(measure);
    stored.drift->old_errors[i] = error.real("old");
    stored.drift->errors[i] = {error.real("new"), error.count("rows"), error.count("elements"),
                               error.flag("in_fp32")};
  }
  stored.record.saved = drift.text_or_empty("path");
  return stored;
}

CountsByKernel counters_from(const Json& json) {
  CountsByKernel counts;
  for (const auto& item : json.items()) {
    const Fields f(item.value(), "a kernel's counters");
    counts[item.key()] = {f.count("launches"),   f.count("warp_instructions"), f.count("mmas"),
                          f.count("bytes_read"), f.count("bytes_written"),     f.count("bank_conflicts")};
  }
  return counts;
}

Combinations combinations_from(const Fields& f) {
  Combinations possible;
  size_t levels = 0;
  if (!f.at("factors").is_array()) reject("factors must be a list");
  for (const Json& factor : f.at("factors"))
    levels += possible.factors.emplace_back(json_names(factor, "a factor")).size();
  for (const std::string& set : f.names("partners")) possible.partners.push_back(levels_from_hex(set));
  if (levels != possible.partners.size() || levels > kMostLevels)
    reject("the factors have {} levels, and partners lists {}; both must be the same, and at most {}", levels,
           possible.partners.size(), kMostLevels);
  return possible;
}

OperationReport operation_from(const Fields& f) {
  OperationReport operation{operation_named(f.text("op")).name, f.list("cases", case_from),
                            f.names("features"), f.seconds("seconds")};
  for (size_t i = 0; i < kOutcomeNames.size(); ++i) {
    const int64_t count = f.object("counts").count(kOutcomeNames[i].c_str());
    const int64_t listed = operation.count(static_cast<Outcome>(i));
    if (count != listed) reject("it counts {} under '{}', but lists {}", count, kOutcomeNames[i], listed);
  }
  if (f.has("counters")) operation.emulated = counters_from(f.at("counters"));
  if (f.has("combinations")) operation.possible = combinations_from(f.object("combinations"));
  operation.unlaunched = f.has("unlaunched") ? f.count("unlaunched") : 0;
  if (f.has("advice"))
    operation.advice = {to_text(f.object("advice").at("supports")), f.object("advice").text("unchecked")};
  if (f.has("baseline")) {
    const Fields b = f.object("baseline");
    operation.baseline = {b.choice<Gate>("gate", kGateNames),
                          b.flag("update"),
                          b.flag("missing"),
                          b.text_or_empty("other_device"),
                          b.list("cases", stored_case_from),
                          b.has("dropped") ? b.count("dropped") : 0};
    if (b.count("count") != std::ssize(operation.baseline->cases))
      reject("it lacks some of its baseline's cases");
  }
  return operation;
}

KnownFailure known_failure_from(const Fields& f) {
  KnownFailure known{f.text("op"), f.text("reason")};
  known.failed = f.count("failed");
  known.passed = f.count("passed");
  if (f.has("race")) known.race = f.names("race");
  if (f.has("case")) {
    known.saved = f.object("case").text("path");
    known.saved_verdict = verdict_from(f.object("case"));
  }
  return known;
}

RunOptions options_from(const Fields& f) {
  RunOptions options;
  options.backend = f.text("backend");
  if (!f.at("seed").is_number_unsigned()) reject("seed must be a whole number");
  options.seed = f.at("seed");
  options.size = f.choice<Size>("size", kSizeNames);
  options.settings = f.names("set");
  read_shard(f.text("shard"), "shard", options);
  if (f.has("time")) options.time = f.seconds("time");
  if (!options.time) options.cases = f.count("cases", 1);
  if (f.has("emulated")) options.emulation = Emulation::parse(f.text("emulated"));
  options.out = f.text("out");
  options.baseline = f.text_or_empty("baseline");
  return options;
}

ComparedCase compared_case_from(const Fields& f) {
  const Fields c = f.object("comparison");
  const auto side = [&](const char* name) {
    return ComparedCase::Side{verdict_from(c.object(name)), c.object(name).seconds("seconds")};
  };
  ComparedCase compared{f.count("index"), side("old"), side("new"), !c.at("changes").is_null(), {}};
  if (compared.compared) {
    compared.changes = c.list("changes", [](const Fields& change) {
      return ChangedOutput{change.text("output"), change.count("changed"), change.count("elements"),
                           change.text("first")};
    });
  }
  return compared;
}

ComparedOperation compared_operation_from(const Fields& f) {
  ComparedOperation operation{f.text("op"), false, {}};
  for (const Json& c : f.at("cases")) {
    if (c.contains("comparison")) operation.cases.push_back(compared_case_from({c, "a case"}));
  }
  operation.old_has_it = !operation.cases.empty();
  return operation;
}

SavedReport report_from(const Json& json) {
  if (!json.is_object() || !json.contains("attncheck")) reject("it is not a report that --json wrote");
  const Fields f(json, "the report");
  if (f.text("version") != ATTNCHECK_VERSION)
    reject("attncheck {} wrote it, and this is " ATTNCHECK_VERSION
           "; merge with the release that ran the shards",
           f.text("version"));
  SavedReport saved{{options_from(f), f.text("device"), f.list("operations", operation_from)},
                    f.text_or_empty("old_backend"),
                    {}};
  RunReport& run = saved.run;
  run.left_out =
      f.list("left_out", [](const Fields& op) { return LeftOut{op.text("op"), op.text("reason")}; });
  if (f.has("code")) run.code = code_from(f.at("code"));
  if (f.has("notes")) run.notes = f.names("notes");
  run.known_failures = f.list("known_failures", known_failure_from);
  run.incomplete = f.text_or_empty("incomplete");
  run.baseline_update = f.text_or_empty("baseline_update");
  for (const auto& item : f.at("inputs").items())
    run.inputs[item.key()] = json_text(item.value(), item.key());
  if (run.operations.empty() && run.incomplete.empty()) reject("it has no operations");
  if (!saved.old_backend.empty()) saved.compared = f.list("operations", compared_operation_from);
  return saved;
}

}  // namespace

std::vector<SavedReport> read_reports(const std::filesystem::path& path) {
  const std::string text = read_text_file(path, kReportBytes);
  return in_context(path.string(), [&] {
    const bool may_be_one =
        std::ssize(text) <= limits::kHeaderBytes || text.find("\"attncheck\"") != std::string::npos;
    const Json json = may_be_one ? parse_json(text, "the report") : Json();  // parsing is slow
    if (!json.is_array() || json.empty()) return std::vector{report_from(json)};
    std::vector<SavedReport> reports;
    for (const Json& each : json) reports.push_back(report_from(each));
    return reports;
  });
}

}  // namespace attncheck
