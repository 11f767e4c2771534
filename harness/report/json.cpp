#include "harness/report/json.h"

#include "core/error.h"
#include "core/json.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

template <class Report>
Json counts_of(const Report& report) {
  Json counts;
  for (size_t i = 0; i < kOutcomeNames.size(); ++i)
    counts[kOutcomeNames[i]] = report.count(static_cast<Outcome>(i));
  return counts;
}

Json case_json(const RunReport& report, const CaseRecord& record) {
  const CaseResult& result = record.result;
  Json json = {{"index", record.index},         {"outcome", name_of(result.verdict.outcome)},
               {"case", result.summary},        {"detail", result.verdict.detail},
               {"share", result.verdict.share}, {"features", result.features},
               {"seconds", record.time.count()}};
  if (result.is_empty) json["empty"] = true;
  if (result.verdict.failed()) {
    json["failure"] = {{"kind", name_of(result.verdict.kind)},
                       {"case", result.smallest_summary},
                       {"detail", result.smallest_verdict.detail},
                       {"shrink_steps", result.shrink_steps},
                       {"path", record.saved.string()},
                       {"replay", replay_command(report, record)}};
    json["failure"]["diagnosis"] = to_json(result.diagnosis);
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

}  // namespace

Json to_json(const Diagnosis& diagnosis) {
  return {{"cause", diagnosis.cause},
          {"likely", diagnosis.likely},
          {"unsure", diagnosis.unsure},
          {"passes", diagnosis.passes}};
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
               {"left_out", Json::array()},
               {"operations", Json::array()}};
  if (options.emulation) json["emulated"] = options.emulation.text;
  if (!report.notes.empty()) json["notes"] = report.notes;
  if (!report.incomplete.empty()) json["incomplete"] = report.incomplete;
  for (const auto& [op, reason] : report.left_out)
    json["left_out"].push_back({{"op", op}, {"reason", reason}});
  for (const KnownFailure& known : report.known_failures) {
    json["known_failures"].push_back({{"op", known.op},
                                      {"reason", known.reason},
                                      {"failed", known.failed},
                                      {"passed", known.passed},
                                      {"fixed", known.is_fixed()}});
  }
  for (const OperationReport& operation : report.operations) {
    Json cases = Json::array();
    for (const CaseRecord& record : operation.cases) cases.push_back(case_json(report, record));
    json["operations"].push_back({{"op", operation.op},
                                  {"counts", counts_of(operation)},
                                  {"coverage", operation.coverage()},
                                  {"seconds", operation.time.count()},
                                  {"cases", cases}});
    if (options.emulation.counters)
      json["operations"].back()["counters"] = counters_json(*operation.emulated);
    if (!operation.advice.supports.empty()) {
      json["operations"].back()["advice"] = {{"supports", Json::parse(operation.advice.supports)},
                                             {"unchecked", operation.advice.unchecked}};
    }
    if (const std::string why = operation.undecided(); !why.empty())
      json["operations"].back()["undecided"] = why;
  }
  return to_text(json, 1) + "\n";
}

}  // namespace attncheck
