#include "harness/report.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "harness/speculative/distribution_verdict.h"

namespace attncheck {
namespace {

// Words after a label, wrapped.
std::string wrapped(std::string_view label, const Names& words) {
  constexpr size_t kWidth = 100;
  std::string text;
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty() && line.size() + word.size() > kWidth)
      text += detail_line(std::exchange(label, ""), std::exchange(line, "") + ",");
    line += (line.empty() ? "" : ", ") + word;
  }
  return line.empty() ? text : text + detail_line(label, line);
}

std::string xml(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const size_t end = std::min(text.find('\n'), text.size());
    for (const char letter : printable(text.substr(0, end))) {
      const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
      escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
    }
    if (end < text.size()) escaped += '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return escaped;
}

std::string power_text(const Verdict& verdict) {
  if (verdict.blind_spot == kInfinity) return "any finite error in a typical element could be missed";
  const double percent = 100 * verdict.blind_spot / verdict.magnitude;
  return fmt::format(
      "an error under {:.2g} in a typical element, {:.{}g}% of the output's RMS, could be missed",
      verdict.blind_spot, percent, percent < 99 ? 2 : 4);
}

std::string replay_command(const RunReport& report, const CaseRecord& record) {
  Names words{"attncheck", "replay", record.saved.string(), "--backend", report.options.backend};
  if (!report.options.contract.empty()) words.emplace_back("--saved-contract");
  if (report.options.timeout)
    words.insert(words.end(), {"--timeout", fmt::format("{}", report.options.timeout->count())});
  return shell_command(words);
}

template <class Report>
Json counts_of(const Report& report) {
  Json counts;
  for (size_t i = 0; i < kOutcomeNames.size(); ++i)
    counts[kOutcomeNames[i]] = report.count(static_cast<Outcome>(i));
  return counts;
}

Json to_json(const RunReport& report, const CaseRecord& record) {
  const TrialResult& result = record.result;
  Json json = {{"index", record.index},         {"outcome", name_of(result.verdict.outcome)},
               {"case", result.summary},        {"detail", result.verdict.detail},
               {"share", result.verdict.share}, {"features", result.features},
               {"seconds", record.time.count()}};
  if (result.verdict.failed()) {
    json["failure"] = {{"kind", name_of(result.verdict.fault)},
                       {"case", result.smallest_summary},
                       {"detail", result.smallest_verdict.detail},
                       {"shrink_steps", result.shrink_steps},
                       {"path", record.saved.string()},
                       {"replay", replay_command(report, record)}};
    json["failure"]["diagnosis"] = attncheck::to_json(result.diagnosis);
  }
  return json;
}

}  // namespace

std::string detail_line(std::string_view label, std::string_view text) {
  return fmt::format("  {:<7} {}\n", label, printable(text));
}

std::string_view label_of(Fault fault) {
  const bool has_own =
      fault == Fault::memory || fault == Fault::error || fault == Fault::crash || fault == Fault::hang;
  return name_of(has_own ? fault : Fault::wrong);
}

std::string shell_command(const Names& words) {
  Names quoted;
  for (const std::string& word : words) {
    const bool plain = std::all_of(word.begin(), word.end(), [](unsigned char letter) {
      return std::isalnum(letter) != 0 ||
             std::string_view("-_./:,=+").find(static_cast<char>(letter)) != std::string_view::npos;
    });
    std::string inner;
    for (const char letter : word) inner += letter == '\'' ? R"('\'')" : std::string(1, letter);
    quoted.push_back(plain ? word : "'" + inner + "'");
  }
  return join(quoted, " ");
}

std::string diagnosis_text(const Diagnosis& diagnosis) {
  const auto line = [](const char* label, const std::string& text) {
    return text.empty() ? "" : detail_line(label, text);
  };
  return line("likely", diagnosis.likely) + line("unsure", diagnosis.pattern) +
         line("passes", diagnosis.vanishes);
}

std::string verdict_text(std::string_view title, std::string_view summary, const Verdict& verdict,
                         const Diagnosis& diagnosis) {
  const Names headings{"pass", "WEAK", "skip", "FAIL"};
  std::string text = fmt::format("{}  {}\n{}", headings[static_cast<size_t>(verdict.outcome)],
                                 printable(title), detail_line("case", summary));
  if (!verdict.detail.empty())
    text += detail_line(verdict.failed() ? label_of(verdict.fault) : "note", verdict.detail);
  if (verdict.magnitude > 0) {
    text += detail_line(
        "error", fmt::format("at most {:.2f} of the bound; RMS {:.2g}", verdict.share, verdict.rms_error));
    text += detail_line("power", power_text(verdict));
  }
  return text + diagnosis_text(diagnosis);
}

std::string failure_text(const RunReport& report, const std::string& op, const CaseRecord& record) {
  const TrialResult& result = record.result;
  return fmt::format("FAIL  {} on {}, case {} of seed {}{}\n", op, printable(report.options.backend),
                     record.index, report.options.seed,
                     result.shrink_steps == 0 ? "" : ", shrunk in " + count_of(result.shrink_steps, "step")) +
         detail_line("case", result.smallest_summary) +
         detail_line(label_of(result.verdict.fault), result.smallest_verdict.detail) +
         diagnosis_text(result.diagnosis) + detail_line("replay", replay_command(report, record));
}

std::string left_out_text(const RunReport& report) {
  std::map<std::string, Names> ops_by_reason;
  for (const auto& [op, reason] : report.left_out) ops_by_reason[reason].push_back(op);
  std::string text;
  for (const auto& [reason, ops] : ops_by_reason)
    text += fmt::format("left out {}: {}\n", join(ops), printable(reason));
  return text;
}

std::string operation_text(const OperationReport& operation) {
  double share = 0;
  std::map<std::string, int64_t> skips;
  std::map<double, std::string> powers;  // of the passes by distribution, the sharpest first
  for (const CaseRecord& record : operation.cases) {
    const Verdict& verdict = record.result.verdict;
    if (verdict.outcome == Outcome::pass) share = std::max(share, verdict.share);
    if (verdict.outcome == Outcome::skip) ++skips[verdict.detail];
    if (verdict.outcome == Outcome::pass && is_by_distribution(verdict))
      powers[verdict.blind_spot] = verdict.detail;
  }
  std::string text =
      fmt::format("{}: {} passed, {} failed, {} weak, {} skipped in {:.1f} s\n", operation.op,
                  operation.count(Outcome::pass), operation.count(Outcome::fail),
                  operation.count(Outcome::weak), operation.count(Outcome::skip), operation.time.count());
  if (share > 0)  // an exact operation has no bound
    text += detail_line("error", fmt::format("passes used at most {:.2f} of their bound", share));
  if (!powers.empty()) text += detail_line("power", powers.begin()->second);
  for (const auto& [reason, count] : skips)
    text += detail_line("skipped", fmt::format("{}: {}", count, reason));
  const std::map<std::string, int64_t> coverage = operation.coverage();
  Names covered;
  Names missed;
  for (const std::string& feature : operation.features) {
    const int64_t passes = coverage.at(feature);
    (passes > 0 ? covered : missed).push_back(passes > 0 ? fmt::format("{} {}", feature, passes) : feature);
  }
  return text + wrapped("covered", covered) + wrapped("no pass", missed);
}

Json to_json(const Diagnosis& diagnosis) {
  return {{"cause", diagnosis.cause},
          {"likely", diagnosis.likely},
          {"unsure", diagnosis.pattern},
          {"passes", diagnosis.vanishes}};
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
               {"counts", counts_of(report)},
               {"left_out", Json::array()},
               {"operations", Json::array()}};
  for (const auto& [op, reason] : report.left_out)
    json["left_out"].push_back({{"op", op}, {"reason", reason}});
  for (const OperationReport& operation : report.operations) {
    Json cases = Json::array();
    for (const CaseRecord& record : operation.cases) cases.push_back(to_json(report, record));
    json["operations"].push_back({{"op", operation.op},
                                  {"counts", counts_of(operation)},
                                  {"coverage", operation.coverage()},
                                  {"seconds", operation.time.count()},
                                  {"cases", cases}});
  }
  return to_text(json, 1) + "\n";
}

// A weak case is no pass, so it counts as skipped.
std::string to_junit(const RunReport& report) {
  std::string text = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attncheck\">\n";
  for (const OperationReport& operation : report.operations) {
    const std::string suite = xml(operation.op + "." + report.options.backend);
    text += fmt::format(
        "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\" "
        "time=\"{:.3f}\">\n",
        suite, operation.cases.size(), operation.count(Outcome::fail),
        operation.count(Outcome::skip) + operation.count(Outcome::weak), operation.time.count());
    for (const CaseRecord& record : operation.cases) {
      const Verdict& verdict = record.result.verdict;
      text += fmt::format(R"(    <testcase classname="{}" name="seed {} case {}" time="{:.3f}">)", suite,
                          report.options.seed, record.index, record.time.count());
      if (verdict.failed()) {
        text += fmt::format(R"(<failure type="{}" message="{}">{}</failure>)", name_of(verdict.fault),
                            xml(record.result.smallest_verdict.detail),
                            xml(failure_text(report, operation.op, record)));
      } else if (verdict.outcome != Outcome::pass) {
        text += fmt::format(R"(<skipped message="{}: {}"/>)", name_of(verdict.outcome), xml(verdict.detail));
      }
      text += "</testcase>\n";
    }
    text += "  </testsuite>\n";
  }
  for (const auto& [op, reason] : report.left_out) {
    text += fmt::format(
        "  <testsuite name=\"{0}\" tests=\"1\" failures=\"0\" errors=\"0\" skipped=\"1\">\n"
        "    <testcase classname=\"{0}\" name=\"left out\"><skipped message=\"{1}\"/></testcase>\n"
        "  </testsuite>\n",
        xml(op + "." + report.options.backend), xml(reason));
  }
  return text + "</testsuites>\n";
}

}  // namespace attncheck
