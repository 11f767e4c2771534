#include "harness/report/text.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "core/error.h"
#include "harness/report/baseline.h"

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

Lines diagnosis_lines(const Diagnosis& diagnosis) {
  Lines lines{{"likely", diagnosis.likely},
              {"unsure", diagnosis.unsure},
              {"passes", diagnosis.when.empty() ? diagnosis.passes : ""},
              {"when", diagnosis.when}};
  std::erase_if(lines, [](const auto& line) { return line.second.empty(); });
  for (const SuspectLine& suspect : diagnosis.where)
    lines.emplace_back(&suspect == diagnosis.where.data() ? "where" : "",
                       suspect.line + ": " + suspect.reason);
  return lines;
}

std::string power_text(const Verdict& verdict) {
  if (verdict.typical_bound == kInfinity) return "any finite error in a typical element could be missed";
  const double percent = 100 * verdict.typical_bound / verdict.magnitude;
  return fmt::format(
      "an error under {:.2g} in a typical element, {:.{}g}% of the output's RMS, could be missed",
      verdict.typical_bound, percent, percent < 99 ? 2 : 4);
}

std::string python_string(std::string_view text) {
  std::string literal = "'";
  for (const char letter : text) {
    if (letter == '\\' || letter == '\'') literal += '\\';
    literal += letter;
  }
  return literal + "'";
}

std::string combinations_text(const OperationReport& operation) {
  const CombinationCounts counts = operation.combinations();
  if (counts.allowed_pairs == 0) return "";
  const auto share = [](int64_t covered, int64_t allowed, const char* what) {
    const int64_t thousandths = 1000 * covered / allowed;  // rounded down, so that 100% means all
    return fmt::format("{:g}% of {}", static_cast<double>(thousandths) / 10, count_of(allowed, what));
  };
  std::string shares = share(counts.pairs, counts.allowed_pairs, "pair") + " of features and size classes";
  if (counts.allowed_triples > 0)
    shares += ", and " + share(counts.triples, counts.allowed_triples, "triple");
  return detail_line("met", shares) + wrapped("not met", counts.missing);
}

std::string counters_text(const RunReport& report, const OperationReport& operation) {
  if (!report.options.emulation.counters) return "";
  std::string text;
  for (const auto& [kernel, c] : operation.emulated) {
    text += detail_line("kernel", kernel);
    text +=
        detail_line("", fmt::format("{}, {} warp-instructions, {} MMAs, {} bytes read, {} written, {}",
                                    count_of(c.launches, "launch", "launches"), c.steps, c.mmas, c.bytes_read,
                                    c.bytes_written, count_of(c.bank_conflicts, "bank conflict")));
  }
  return text;
}

}  // namespace

std::string text_of(const Lines& lines) {
  std::string text;
  for (const auto& [label, line] : lines) text += detail_line(label, line);
  return text;
}

std::string detail_line(std::string_view label, std::string_view text) {
  return fmt::format("  {:<7} {}\n", label, printable(text));
}

std::string_view label_of(FailureKind kind) {
  const bool has_own = kind == FailureKind::memory || kind == FailureKind::error ||
                       kind == FailureKind::crash || kind == FailureKind::hang || kind == FailureKind::race;
  return name_of(has_own ? kind : FailureKind::wrong);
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

std::string verdict_text(std::string_view title, std::string_view summary, const Verdict& verdict,
                         const Diagnosis& diagnosis) {
  const Names headings{"pass", "WEAK", "skip", "FAIL"};
  std::string text = fmt::format("{}  {}\n{}", headings[static_cast<size_t>(verdict.outcome)],
                                 printable(title), detail_line("case", summary));
  if (!verdict.detail.empty())
    text += detail_line(verdict.failed() ? label_of(verdict.kind) : "note", verdict.detail);
  if (verdict.magnitude > 0) {
    text += detail_line(
        "error", fmt::format("at most {:.2f} of the bound; RMS {:.2g}", verdict.share, verdict.rms_error));
    text += detail_line("power", power_text(verdict));
  }
  return text + text_of(diagnosis_lines(diagnosis));
}

std::string run_title(const RunReport& report) {
  const RunOptions& options = report.options;
  return fmt::format("{}{}, seed {}, size {}{}", options.backend,
                     report.device.empty() ? "" : ": " + report.device, options.seed,
                     kSizeNames[static_cast<size_t>(options.size.value_or(Size::quick))],
                     options.shards == 1 ? "" : fmt::format(", shard {}/{}", options.shard, options.shards));
}

std::string case_title(const RunReport& report, const CaseRecord& record) {
  if (record.is_stored) return fmt::format("case {} of the baseline", record.index);
  const int64_t steps = record.result.shrink_steps;
  const std::string origin = record.varied_from ? fmt::format(", a variation of case {}", *record.varied_from)
                                                : fmt::format(" of seed {}", report.options.seed);
  return fmt::format("case {}{}{}", record.index, origin,
                     steps == 0 ? "" : ", shrunk in " + count_of(steps, "step"));
}

std::string replay_command(const RunReport& report, const CaseRecord& record) {
  if (record.saved.empty() || !record.replay.empty()) return record.replay;
  const Emulation& emulation = report.options.emulation;
  const bool lists_races =
      emulation && std::ranges::any_of(report.known_failures,
                                       [](const KnownFailure& known) { return !known.race.empty(); });
  const std::string list = report.options.known_failures_file.string();
  if (report.options.replay_in_python) {
    return fmt::format("attncheck.replay({}, kernel{}{})", python_string(record.saved.string()),
                       emulation ? ", emulate=" + python_string(emulation.text) : "",
                       lists_races ? ", known_failures=" + python_string(list) : "");
  }
  Names words{"attncheck", "replay", record.saved.string(), "--backend", report.options.backend};
  if (emulation) words.insert(words.end(), {"--emulate", emulation.text});
  if (lists_races) words.insert(words.end(), {"--known-failures", list});
  if (!report.options.contract.empty()) words.emplace_back("--saved-contract");
  if (report.options.timeout)
    words.insert(words.end(), {"--timeout", fmt::format("{}", report.options.timeout->count())});
  return shell_command(words);
}

Lines failure_lines(const RunReport& report, const CaseRecord& record) {
  const CaseResult& result = record.result;
  Lines lines = diagnosis_lines(result.diagnosis);
  lines.insert(lines.begin(), {{"case", result.smallest_summary},
                               {std::string(label_of(result.verdict.kind)), result.smallest_verdict.detail}});
  if (!record.known.empty()) lines.emplace_back("known", record.known);
  lines.emplace_back("replay", replay_command(report, record));
  return lines;
}

std::string failure_text(const RunReport& report, const std::string& op, const CaseRecord& record) {
  return fmt::format("FAIL  {} on {}, {}\n{}", op, printable(report.options.backend),
                     case_title(report, record), text_of(failure_lines(report, record)));
}

std::string known_text(const RunReport& report, const std::string& op) {
  std::string text;
  for (const KnownFailure& known : report.known_failures) {
    if (known.op == op)
      text += detail_line(known.is_fixed() ? "FIXED?" : "known",
                          fmt::format("{}: {}", known.reason, known.text()));
  }
  return text;
}

std::string unused_entries_text(const RunOptions& options, const Names& backends) {
  std::string text;
  for (const KnownFailure& known : options.known_failures) {
    if (known.backend.empty() || contains(backends, known.backend)) continue;
    text += fmt::format("known failure not used, since its backend '{}' is not in this run: {}\n",
                        printable(known.backend), printable(known.reason));
  }
  return text;
}

std::string left_out_text(const RunReport& report) {
  std::map<std::string, Names> ops_by_reason;
  for (const auto& [op, reason] : report.left_out) ops_by_reason[reason].push_back(op);
  std::string text;
  for (const auto& [reason, ops] : ops_by_reason)
    text += fmt::format("left out {}: {}\n", join(ops), printable(reason));
  return text;
}

std::string selection_text(const RunReport& report) {
  std::string text;
  for (const std::string& note : report.notes) text += printable(note) + "\n";
  return text + left_out_text(report);
}

Lines all_failures_lines(const OperationReport& operation) {
  Lines lines;
  if (const std::string shared = operation.shared(); !shared.empty())
    lines.emplace_back("failing", "all have " + shared);
  if (const SupportsAdvice& advice = operation.advice; !advice.supports.empty()) {
    lines.emplace_back("takes", "\"supports\": " + advice.supports);
    lines.emplace_back("", "with that contract, these are NOT CHECKED: " + advice.unchecked);
  }
  return lines;
}

std::string operation_text(const OperationReport& operation) {
  double share = 0;
  std::map<std::string, int64_t> skips;
  const CaseRecord* first_weak = nullptr;
  std::map<double, std::string> powers;  // of the passes by distribution, the sharpest first
  for (const CaseRecord& record : operation.cases) {
    const Verdict& verdict = record.result.verdict;
    if (verdict.outcome == Outcome::pass) share = std::max(share, verdict.share);
    if (verdict.outcome == Outcome::skip) ++skips[verdict.detail];
    if (verdict.outcome == Outcome::weak && first_weak == nullptr) first_weak = &record;
    if (verdict.outcome == Outcome::pass && verdict.method == Method::by_distribution)
      powers[verdict.typical_bound] = verdict.detail;
  }
  std::string text =
      fmt::format("{}: {} passed, {} failed{}, {} weak, {} skipped in {:.1f} s\n", operation.op,
                  operation.count(Outcome::pass), operation.count(Outcome::fail),
                  operation.known() == 0 ? "" : fmt::format(" ({} known)", operation.known()),
                  operation.count(Outcome::weak), operation.count(Outcome::skip), operation.time.count());
  if (share > 0)  // an exact operation has no bound
    text += detail_line("error", fmt::format("passes used at most {:.2f} of their bound", share));
  if (!powers.empty()) text += detail_line("power", powers.begin()->second);
  if (operation.unlaunched > 0)
    text += detail_line("note", count_of(operation.unlaunched, "pass", "passes") + " launched no kernel");
  if (first_weak != nullptr) {
    text += detail_line(
        "weak", fmt::format("such as case {}: {}", first_weak->index, first_weak->result.verdict.detail));
  }
  for (const auto& [reason, count] : skips)
    text += detail_line("skipped", fmt::format("{}: {}", count, reason));
  const std::map<std::string, int64_t> coverage = operation.coverage();
  Names covered;
  Names missed;
  for (const std::string& feature : operation.features) {
    const int64_t passes = coverage.at(feature);
    (passes > 0 ? covered : missed).push_back(passes > 0 ? fmt::format("{} {}", feature, passes) : feature);
  }
  text += wrapped("covered", covered) + wrapped("no pass", missed) + combinations_text(operation);
  text += text_of(all_failures_lines(operation));
  const std::string why = operation.undecided();
  return why.empty() ? text : text + fmt::format("UNDECIDED  {}: {}\n", operation.op, why);
}

std::string more_failures_text(const RunReport& report, int64_t count) {
  return fmt::format("{} saved in {}\n", count_of(count, "more failure"),
                     printable(report.options.out.string()));
}

std::string first_failures_text(const RunReport& report, const OperationReport& operation) {
  std::string text;
  std::map<FailureSort, int64_t> failures;
  int64_t hidden = 0;
  for (const CaseRecord& record : operation.cases) {
    if (!record.is_new_failure()) continue;
    const bool is_shown = failures[sort_of(record.result.verdict)]++ < kShrunkFailures;
    text += is_shown ? failure_text(report, operation.op, record) : "";
    hidden += is_shown ? 0 : 1;
  }
  return hidden > 0 ? text + more_failures_text(report, hidden) : text;
}

std::string summary_text(const RunReport& report, const OperationReport& operation) {
  return operation_text(operation) + known_text(report, operation.op) + counters_text(report, operation) +
         baseline_text(report, operation);
}

std::string update_text(const RunReport& report) {
  return report.baseline_update.empty() ? "" : printable(report.baseline_update) + "\n";
}

std::string case_list(const std::vector<int64_t>& indices) {
  constexpr size_t kShown = 12;
  Names shown;
  for (size_t i = 0; i < std::min(kShown, indices.size()); ++i) shown.push_back(std::to_string(indices[i]));
  return fmt::format("{}: {}{}", count_of(std::ssize(indices), "case"), join(shown),
                     indices.size() > kShown ? " ..." : "");
}

std::string changed_bits_text(int64_t cases, const std::map<std::string, int64_t>& cases_by_output) {
  Names outputs;
  for (const auto& [name, count] : cases_by_output) outputs.push_back(fmt::format("{} in {}", name, count));
  return cases == 0 ? "the same in every case"
                    : fmt::format("changed in {}: {}", count_of(cases, "case"), join(outputs));
}

}  // namespace attncheck
