// The summary's lines on what a run reached of its kernels' source.
#include <algorithm>
#include <cctype>
#include <filesystem>
#include <utility>

#include "core/error.h"
#include "harness/report/code_coverage.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

constexpr size_t kShownFiles = 6;    // under each label
constexpr size_t kShownPlaces = 12;  // of each file
constexpr size_t kShownKernels = 4;

// "void ns::run<ns::Tile<64> >(float*)" becomes "run<Tile<64> >".
std::string brief_name(std::string_view name) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  if (name.starts_with("void ")) name.remove_prefix(5);
  std::string brief;
  for (int depth = 0; !name.empty();) {
    if (name.starts_with(kAnonymous)) {
      name.remove_prefix(kAnonymous.size());
    } else if (name.starts_with("::") && !brief.ends_with('>')) {
      while (!brief.empty() &&
             (std::isalnum(static_cast<unsigned char>(brief.back())) != 0 || brief.back() == '_'))
        brief.pop_back();
      name.remove_prefix(2);
    } else if (name[0] == '(' && depth == 0) {
      break;
    } else {
      depth += (name[0] == '<' ? 1 : 0) - (name[0] == '>' ? 1 : 0);
      brief += name[0];
      name.remove_prefix(1);
    }
  }
  return brief;
}

// With its folders only if another file has the same name.
std::string shown_path(const std::string& path, const SourceCoverage& code) {
  const std::filesystem::path name = std::filesystem::path(path).filename();
  const auto same = std::ranges::count_if(
      code.files, [&](const auto& other) { return std::filesystem::path(other.first).filename() == name; });
  return same > 1 ? path : name.string();
}

std::string first_of(Names items, size_t most) {
  if (items.size() <= most) return join(items);
  const size_t more = items.size() - most;
  items.resize(most);
  return fmt::format("{} and {} more", join(items), more);
}

// A range goes on over lines that have no code.
template <LineState kState>
Names lines_that_are(const FileCoverage& file) {
  Names ranges;
  int32_t first = 0;
  for (const auto& [line, state] : file.lines) {
    if (state != kState) {
      first = 0;
    } else if (first == 0) {
      ranges.push_back(std::to_string(first = line));
    } else {
      ranges.back() = fmt::format("{}-{}", first, line);
    }
  }
  return ranges;
}

// Only a guard's sense is that of the source, so only there does the text say which direction is missing.
std::string missed_direction(BranchKind kind, Directions taken) {
  if (kind == BranchKind::jump) return "";
  const std::string& name = kBranchKindNames[static_cast<size_t>(kind)];
  if (kind == BranchKind::select) return " (" + name + ")";
  if (kind == BranchKind::guard) return taken == kWhenTrue ? " (guard never false)" : " (guard never true)";
  return fmt::format(" ({} {} masked)", name, taken == kWhenTrue ? "never" : "always");
}

// A branch that was never met lies behind one of these, or on a missed line.
Names one_way_branches(const FileCoverage& file) {
  Names places;
  for (const auto& [branch, taken] : file.source_branches()) {
    if (taken == 0 || taken == kBothWays) continue;
    std::string place = std::to_string(branch.line) + missed_direction(branch.kind, taken);
    if (!contains(places, place)) places.push_back(std::move(place));
  }
  return places;
}

// A line for each file, the one with most places first. Sets `is_cut` if it leaves any out.
std::string places_text(std::string_view label, const SourceCoverage& code,
                        Names (*places_in)(const FileCoverage&), bool& is_cut) {
  std::vector<std::pair<std::string, Names>> files;
  for (const auto& [path, file] : code.files) {
    if (Names places = places_in(file); !places.empty()) files.emplace_back(path, std::move(places));
  }
  std::ranges::stable_sort(files, std::greater<>(), [](const auto& file) { return file.second.size(); });
  std::string text;
  for (size_t i = 0; i < std::min(files.size(), kShownFiles); ++i) {
    const auto& [path, places] = files[i];
    text += detail_line(i == 0 ? label : "", shown_path(path, code) + ": " + first_of(places, kShownPlaces));
    is_cut = is_cut || places.size() > kShownPlaces;
  }
  if (files.size() <= kShownFiles) return text;
  is_cut = true;
  return text +
         detail_line("", "and in " + count_of(static_cast<int64_t>(files.size() - kShownFiles), "more file"));
}

// Rounded down, so that 100% means all.
std::string reached_of(int64_t reached, int64_t all, std::string_view one) {
  return fmt::format("{} of {} ({}%)", reached, count_of(all, one), all == 0 ? 100 : 100 * reached / all);
}

// Their lines are given only in the files that launched kernels use too. The rest is often another
// operation's.
std::string not_run_text(const SourceCoverage& code, const Names& kernels, bool& is_cut) {
  std::string text;
  for (size_t i = 0; i < std::min(kernels.size(), kShownKernels); ++i)
    text += detail_line(i == 0 ? "not run" : "", kernels[i]);
  if (kernels.size() > kShownKernels)
    text += detail_line("", fmt::format("and {} more, which --json lists", kernels.size() - kShownKernels));
  const int64_t lines = code.counts().other_lines;
  if (lines == 0) return text;
  const auto beside_launched_code = [](const FileCoverage& file) {
    CoverageCounts counts;
    counts.add(file);
    return counts.lines > 0 ? lines_that_are<LineState::not_launched>(file) : Names{};
  };
  const std::string places = places_text("", code, beside_launched_code, is_cut);
  return text +
         detail_line(
             "", fmt::format("with {}{}", count_of(lines, "more line"), places.empty() ? "" : ", such as")) +
         places;
}

std::string counted_text(const SourceCoverage& code) {
  const auto in_python =
      std::ranges::count_if(code.files, [](const auto& file) { return file.first.ends_with(".py"); });
  std::string text;
  if (in_python < std::ssize(code.files))
    text += detail_line("counted", "what nvcc kept of each compiled file that had a launch");
  if (in_python > 0)
    text += detail_line("counted",
                        "what Triton compiled, so not the code under a constexpr that no case turned on");
  return text;
}

std::string varied_text(const RunReport& report) {
  int64_t varied = 0;
  for (const OperationReport& operation : report.operations)
    varied +=
        std::ranges::count_if(operation.cases, [](const CaseRecord& c) { return c.varied_from.has_value(); });
  if (varied == 0) return "";
  return detail_line("varied", count_of(varied, "case") + " came from varying those that reached new code");
}

}  // namespace

std::string code_text(const RunReport& report) {
  const SourceCoverage& code = report.code;
  if (code.kernels.empty()) return "";
  int64_t launched = 0;
  Names unlaunched;
  for (const auto& [name, ids] : code.kernels) {
    launched += std::ssize(ids);
    if (ids.empty()) unlaunched.push_back(brief_name(name));
  }
  std::string text =
      fmt::format("kernel code: launched {}{}", unlaunched.empty() ? "" : fmt::format("{} of ", launched),
                  count_of(launched + std::ssize(unlaunched), "compiled kernel"));
  if (const CoverageCounts counts = code.counts(); counts.lines > 0) {
    text +=
        fmt::format(", and there reached {} and {}", reached_of(counts.reached_lines, counts.lines, "line"),
                    reached_of(counts.reached_directions, counts.directions, "branch direction"));
  }
  text += "\n";
  text += varied_text(report);
  bool is_cut = false;
  text += places_text("missed", code, lines_that_are<LineState::missed>, is_cut);
  text += places_text("one way", code, one_way_branches, is_cut);
  text += not_run_text(code, unlaunched, is_cut);
  if (is_cut) text += detail_line("", "--lcov FILE writes every line and branch");
  if (!code.without_lines.empty()) {
    Names names;
    for (const std::string& name : code.without_lines) names.push_back(brief_name(name));
    text += detail_line("note",
                        fmt::format("no line information in {}: compile with nvcc's -lineinfo, or without "
                                    "TRITON_DISABLE_LINE_INFO",
                                    first_of(names, kShownKernels)));
  }
  return text + counted_text(code);
}

}  // namespace attncheck
