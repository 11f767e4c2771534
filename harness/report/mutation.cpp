#include "harness/report/mutation.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <tuple>
#include <utility>

#include "core/json.h"
#include "harness/report/json.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

std::string id_text(uint32_t id) { return fmt::format("{:08x}", id); }

// Empty if the file is not here.
std::string source_of(const MutantRecord& mutant) {
  std::error_code absent;
  if (!is_regular_file(mutant.file, absent)) return "";
  std::ifstream file(mutant.file);
  std::string line;
  for (int64_t number = 0; number < mutant.line_number; ++number) {
    if (!std::getline(file, line)) return "";
  }
  return line.substr(std::min(line.size(), line.find_first_not_of(" \t")), 200);
}

std::string fate_text(const MutantRecord& mutant) {
  if (mutant.fate == Fate::unreached) return "no case reaches it";
  if (mutant.fate == Fate::invalid) return "the emulator cannot run it: " + mutant.verdict.detail;
  return fmt::format("{}{}", count_of(mutant.cases, "case reaches it and passes", "cases reach it and pass"),
                     mutant.changes_bits ? ", though it changes their outputs" : "");
}

std::string survivors_text(std::vector<MutantRecord> mutants) {
  std::erase_if(mutants, [](const MutantRecord& mutant) { return mutant.fate == Fate::caught; });
  std::ranges::sort(mutants, {},
                    [](const MutantRecord& m) { return std::tie(m.file, m.line_number, m.line, m.id); });
  std::string text;
  std::string last_line;
  for (const MutantRecord& mutant : mutants) {
    const std::string line = mutant.line.substr(0, mutant.line.find(" < "));
    if (std::exchange(last_line, line) != line) {
      text += fmt::format("SURVIVED  {}\n", printable(line));
      if (const std::string source = source_of(mutant); !source.empty())
        text += detail_line("source", source);
    }
    text += detail_line("mutant", fmt::format("{}: {}, in `{}`", id_text(mutant.id), mutant.change.words,
                                              mutant.instruction));
    if (line != mutant.line) text += detail_line("", "called from " + mutant.line.substr(line.size() + 3));
    text += detail_line("", fate_text(mutant));
  }
  return text;
}

std::string kinds_text(const MutationReport& report) {
  Names parts;
  for (const std::string& kind : kChangeKindNames) {
    int64_t all = 0;
    int64_t caught = 0;
    for (const MutantRecord& mutant : report.mutants) {
      if (name_of(mutant.change.kind) != kind) continue;
      ++all;
      caught += mutant.fate == Fate::caught ? 1 : 0;
    }
    if (all > 0) parts.push_back(fmt::format("{} {}/{}", kind, caught, all));
  }
  return parts.empty() ? "" : detail_line("caught", join(parts));
}

std::string found_text(const MutationReport& report) {
  const auto searched =
      std::ranges::count_if(report.mutants, [](const MutantRecord& m) { return m.where.has_value(); });
  const auto found =
      std::ranges::count_if(report.mutants, [](const MutantRecord& m) { return m.rank() > 0; });
  return searched == 0
             ? ""
             : detail_line("where", fmt::format("names the changed line for {} of {}", found, searched));
}

Json mutant_json(const MutantRecord& mutant) {
  Json json = {{"id", id_text(mutant.id)},
               {"kernel", mutant.kernel},
               {"line", mutant.line},
               {"instruction", mutant.instruction},
               {"kind", name_of(mutant.change.kind)},
               {"change", mutant.change.words},
               {"fate", kFateNames[static_cast<size_t>(mutant.fate)]},
               {"cases", mutant.cases},
               {"changes_bits", mutant.changes_bits}};
  if (mutant.fate == Fate::caught) {
    json["failure"] = {{"index", mutant.caught_by},
                       {"kind", name_of(mutant.verdict.kind)},
                       {"detail", mutant.verdict.detail}};
  }
  if (mutant.where) json["where"] = to_json(*mutant.where);
  return json;
}

}  // namespace

std::string mutation_text(const MutationReport& report) {
  std::string text = survivors_text(report.mutants);
  text += fmt::format("{}: {} caught, {} survived, {} not reached, of {} among {} possible\n", report.op,
                      report.count(Fate::caught), report.count(Fate::survived), report.count(Fate::unreached),
                      count_of(std::ssize(report.mutants), "mutant"), report.possible);
  text += kinds_text(report) + found_text(report);
  if (const int64_t invalid = report.count(Fate::invalid); invalid > 0)
    text += detail_line("invalid", count_of(invalid, "mutant") + ", which the emulator cannot run");
  if (const int64_t unused = report.cases - report.usable_cases; unused > 0) {
    text += detail_line("unused", fmt::format("{} of {}, which the kernel as compiled fails or skips", unused,
                                              count_of(report.cases, "case")));
  }
  for (const uint32_t id : report.absent)
    text += detail_line("absent", id_text(id) + " is in no kernel that these cases launch");
  return text;
}

std::string mutation_json(const MutationOptions& options, const std::vector<MutationReport>& reports) {
  Json json = {{"attncheck", 1},
               {"backend", options.run.backend},
               {"emulate", options.run.emulation.text},
               {"seed", options.run.seed},
               {"mutation", Json::array()}};
  for (const MutationReport& report : reports) {
    Json entry = {{"op", report.op},
                  {"cases", report.cases},
                  {"usable_cases", report.usable_cases},
                  {"possible", report.possible},
                  {"mutants", Json::array()},
                  {"absent", Json::array()}};
    for (const MutantRecord& mutant : report.mutants) entry["mutants"].push_back(mutant_json(mutant));
    for (const uint32_t id : report.absent) entry["absent"].push_back(id_text(id));
    json["mutation"].push_back(entry);
  }
  return to_text(json, 1) + "\n";
}

}  // namespace attncheck
