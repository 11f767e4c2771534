#include "harness/report/json.h"

#include "core/error.h"
#include "core/json.h"
#include "harness/report/code_coverage.h"
#include "harness/report/heat.h"
#include "harness/report/text.h"
#include "harness/run/shared_features.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

template <class Report>
Json counts_of(const Report& report) {
  Json counts;
  for (size_t i = 0; i < kOutcomeNames.size(); ++i)
    counts[kOutcomeNames[i]] = report.count(static_cast<Outcome>(i));
  return counts;
}

Json map_json(const ErrorMap& map) {
  return {{"output", map.output},           {"row_name", map.row_name},
          {"column_name", map.column_name}, {"rows", map.rows},
          {"columns", map.columns},         {"row_step", map.row_step},
          {"column_step", map.column_step}, {"cells", heat_text(map)}};
}

Json case_json(const RunReport& report, const CaseRecord& record) {
  const CaseResult& result = record.result;
  Json json = {{"index", record.index},         {"outcome", name_of(result.verdict.outcome)},
               {"case", result.summary},        {"detail", result.verdict.detail},
               {"share", result.verdict.share}, {"features", result.features},
               {"seconds", record.time.count()}};
  for (const auto& [name, value] : largest_values(result.setting_values))
    json["settings"][name] = to_json(value);
  if (record.varied_from) json["varied_from"] = *record.varied_from;
  if (record.levels.any()) json["levels"] = to_hex(record.levels);
  if (record.drawn_levels.any()) json["drawn_levels"] = to_hex(record.drawn_levels);
  if (result.is_empty) json["empty"] = true;
  if (result.verdict.cannot_emulate) json["cannot_emulate"] = true;
  if (result.verdict.method == Method::by_distribution) json["power"] = result.verdict.typical_bound;
  if (result.verdict.failed()) {
    json["failure"] = {{"kind", name_of(result.verdict.kind)},
                       {"case", result.smallest_summary},
                       {"detail", result.smallest_verdict.detail},
                       {"shrink_steps", result.shrink_steps},
                       {"path", record.saved.string()},
                       {"replay", replay_command(report, record)}};
    json["failure"]["diagnosis"] = to_json(result.diagnosis);
    if (result.verdict.refusal) json["failure"]["refusal"] = true;
    if (result.verdict.map) json["failure"]["map"] = map_json(*result.verdict.map);
    if (!record.known.empty()) json["failure"]["known"] = record.known;
  }
  return json;
}

Json counters_json(const CountsByKernel& counts) {
  Json json = Json::object();
  for (const auto& [kernel, c] : counts) {
    json[kernel] = {{"launches", c.launches},
                    {"warp_instructions", c.steps},
                    {"mmas", c.mmas},
                    {"bytes_read", c.bytes_read},
                    {"bytes_written", c.bytes_written},
                    {"bank_conflicts", c.bank_conflicts}};
  }
  return json;
}

Json stored_case_json(const RunReport& report, const BaselineRecord& stored) {
  Json json = case_json(report, stored.record);
  if (!stored.repeatable) json["varies"] = true;
  if (!stored.drift) return json;
  const Drift& drift = *stored.drift;
  Json& own = json["drift"] = {
      {"changes", Json::array()}, {"old_share", drift.old_share}, {"errors", Json::object()}};
  for (const auto& [output, text, is_gone] : drift.changes) {
    own["changes"].push_back({{"output", output}, {"text", text}});
    if (is_gone) own["changes"].back()["gone"] = true;
  }
  for (size_t i = 0; i < baseline::kMeasures.size(); ++i) {
    const auto& [size, rows, elements, in_fp32] = drift.errors[i];
    if (rows == 0) continue;
    own["errors"][baseline::kMeasureNames[i]] = {{"old", drift.old_errors[i]},
                                                 {"new", size},
                                                 {"rows", rows},
                                                 {"elements", elements},
                                                 {"in_fp32", in_fp32}};
  }
  if (!stored.record.saved.empty()) own["path"] = stored.record.saved.string();
  return json;
}

Json baseline_json(const RunReport& report, const BaselineReport& baseline) {
  Json json = {{"gate", kGateNames[static_cast<size_t>(baseline.gate)]},
               {"count", baseline.cases.size()},
               {"cases", Json::array()}};
  for (const BaselineRecord& stored : baseline.cases)
    json["cases"].push_back(stored_case_json(report, stored));
  if (const std::string why = baseline.failure(); !why.empty()) json["failed"] = why;
  if (baseline.is_update) json["update"] = true;
  if (baseline.dropped > 0) json["dropped"] = baseline.dropped;
  if (baseline.is_missing) json["missing"] = true;
  if (!baseline.other_device.empty()) json["other_device"] = baseline.other_device;
  return json;
}

Json combinations_json(const OperationReport& operation) {
  const CombinationCounts counts = operation.combinations();
  Names partners;
  for (const LevelSet& set : operation.possible.partners) partners.push_back(to_hex(set));
  return {{"pairs", {{"covered", counts.pairs}, {"allowed", counts.allowed_pairs}}},
          {"triples", {{"covered", counts.triples}, {"allowed", counts.allowed_triples}}},
          {"missing", counts.missing},
          {"factors", operation.possible.factors},
          {"partners", partners}};
}

Json operation_json(const RunReport& report, const OperationReport& operation) {
  Json json = {{"op", operation.op},
               {"counts", counts_of(operation)},
               {"features", operation.features},
               {"coverage", operation.coverage()},
               {"seconds", operation.time.count()},
               {"cases", Json::array()}};
  for (const CaseRecord& record : operation.cases) json["cases"].push_back(case_json(report, record));
  if (report.options.emulation.counters) json["counters"] = counters_json(operation.emulated);
  if (!operation.possible.factors.empty()) json["combinations"] = combinations_json(operation);
  if (operation.unlaunched > 0) json["unlaunched"] = operation.unlaunched;
  if (const std::string shared = operation.shared(); !shared.empty()) json["shared"] = shared;
  if (const SupportsAdvice& advice = operation.advice; !advice.supports.empty())
    json["advice"] = {{"supports", Json::parse(advice.supports)}, {"unchecked", advice.unchecked}};
  if (operation.baseline) json["baseline"] = baseline_json(report, *operation.baseline);
  if (const std::string why = operation.undecided(); !why.empty()) json["undecided"] = why;
  return json;
}

Json known_failure_json(const KnownFailure& known) {
  Json json = {{"op", known.op},
               {"reason", known.reason},
               {"failed", known.failed},
               {"passed", known.passed},
               {"fixed", known.is_fixed()}};
  if (!known.race.empty()) json["race"] = known.race;
  if (const auto& verdict = known.saved_verdict) {
    json["case"] = {{"path", known.saved.string()},
                    {"outcome", name_of(verdict->outcome)},
                    {"detail", verdict->detail},
                    {"share", verdict->share}};
  }
  return json;
}

}  // namespace

Json to_json(const std::vector<SuspectLine>& lines) {
  Json json = Json::array();
  for (const SuspectLine& suspect : lines)
    json.push_back({{"line", suspect.line}, {"reason", suspect.reason}});
  return json;
}

Json to_json(const Diagnosis& diagnosis) {
  return {{"cause", diagnosis.cause},   {"likely", diagnosis.likely}, {"unsure", diagnosis.unsure},
          {"passes", diagnosis.passes}, {"when", diagnosis.when},     {"where", to_json(diagnosis.where)}};
}

std::string to_json(const RunReport& report) {
  const RunOptions& options = report.options;
  Json json = {{"attncheck", 1},
               {"version", ATTNCHECK_VERSION},
               {"backend", options.backend},
               {"device", report.device},
               {"seed", options.seed},
               {"size", kSizeNames[static_cast<size_t>(options.size.value_or(Size::quick))]},
               {"set", options.settings},
               {"shard", fmt::format("{}/{}", options.shard, options.shards)},
               {"result", kRunResultNames[static_cast<size_t>(report.result())]},
               {"counts", counts_of(report)},
               {"out", options.out.string()},
               {"inputs", report.inputs},
               {"left_out", Json::array()},
               {"operations", Json::array()}};
  if (options.time) json["time"] = options.time->count();
  if (!options.time) json["cases"] = options.cases;
  if (!options.baseline.empty()) json["baseline"] = options.baseline.string();
  if (!report.baseline_update.empty()) json["baseline_update"] = report.baseline_update;
  if (options.emulation) json["emulated"] = options.emulation.text;
  if (!report.code.kernels.empty()) json["code"] = to_json(report.code);
  if (!report.notes.empty()) json["notes"] = report.notes;
  if (!report.incomplete.empty()) json["incomplete"] = report.incomplete;
  for (const auto& [op, reason] : report.left_out)
    json["left_out"].push_back({{"op", op}, {"reason", reason}});
  for (const KnownFailure& known : report.known_failures)
    json["known_failures"].push_back(known_failure_json(known));
  for (const OperationReport& operation : report.operations)
    json["operations"].push_back(operation_json(report, operation));
  return to_text(json, 1) + "\n";
}

}  // namespace attncheck
