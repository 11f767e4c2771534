// A run's coverage of its kernels' source, as files hold it.
#include <array>

#include "core/error.h"
#include "core/number_text.h"
#include "harness/report/code_coverage.h"

namespace attncheck {
namespace {

// lcov has "-" for the directions of a branch that was never met.
std::string lcov_branches(const FileCoverage& file) {
  std::string text;
  std::map<int32_t, int> on_line;
  for (const auto& [branch, taken] : file.source_branches()) {
    const int block = on_line[branch.line]++;
    for (const Directions direction : {kWhenTrue, kWhenFalse}) {
      const char* count = taken == 0 ? "-" : (taken & direction) != 0 ? "1" : "0";
      text += fmt::format("BRDA:{},{},{},{}\n", branch.line, block, direction == kWhenTrue ? 0 : 1, count);
    }
  }
  return text;
}

std::string lcov_record(const std::string& path, const FileCoverage& file) {
  CoverageCounts counts;
  counts.add(file);
  std::string text = fmt::format("TN:\nSF:{}\n{}BRF:{}\nBRH:{}\n", path, lcov_branches(file),
                                 counts.directions, counts.reached_directions);
  for (const auto& [line, state] : file.lines)
    text += fmt::format("DA:{},{:d}\n", line, state == LineState::reached);
  return text + fmt::format("LF:{}\nLH:{}\nend_of_record\n", file.lines.size(), counts.reached_lines);
}

// A long list is one string of words, since the report would give each item of a list a line of its own.
Names parts_of(std::string_view text, char separator) {
  Names parts;
  for (size_t start = 0; start < text.size(); start += parts.back().size() + 1)
    parts.emplace_back(text.substr(start, text.find(separator, start) - start));
  return parts;
}

Json file_json(const FileCoverage& file) {
  std::array<Names, 3> lines;
  for (const auto& [line, state] : file.lines)
    lines.at(static_cast<size_t>(state)).push_back(std::to_string(line));
  Names branches;
  for (const auto& [b, directions] : file.branches) {
    branches.push_back(fmt::format("{}:{}:{}:{}:{}", b.line, b.column,
                                   kBranchKindNames[static_cast<size_t>(b.kind)], b.form, directions));
  }
  Json json = {{"branches", join(branches, " ")}};
  for (size_t state = 0; state < lines.size(); ++state)
    json[kLineStateNames[state]] = join(lines[state], " ");
  return json;
}

FileCoverage file_from(const Json& json) {
  expect_object(json, "it");
  const auto words = [&](const std::string& name) {
    return parts_of(json_text(field(json, name, "it"), name), ' ');
  };
  const auto number = [](const std::string& text) {
    return number_from<int32_t>(text, "a number", 0, INT32_MAX);
  };
  FileCoverage file;
  for (size_t state = 0; state < kLineStateNames.size(); ++state) {
    for (const std::string& line : words(kLineStateNames[state]))
      file.lines[number(line)] = static_cast<LineState>(state);
  }
  for (const std::string& word : words("branches")) {
    const Names parts = parts_of(word, ':');
    if (parts.size() != 5) reject("a branch is '{}', but must be LINE:COLUMN:KIND:FORM:DIRECTIONS", word);
    const Branch branch{number(parts[0]), number(parts[1]),
                        enum_named<BranchKind>("kind of branch", parts[2], kBranchKindNames),
                        number(parts[3])};
    file.branches[branch] = number_from<int32_t>(parts[4], "a branch's directions", 0, kBothWays);
  }
  return file;
}

}  // namespace

std::string to_lcov(std::span<const RunReport> reports) {
  SourceCoverage all;
  for (const RunReport& report : reports) all.add(report.code);
  std::string text;
  for (const auto& [path, file] : all.files) text += lcov_record(printable(path), file);
  return text;
}

Json to_json(const SourceCoverage& code) {
  const CoverageCounts counts = code.counts();
  Json json = {{"lines", counts.lines},
               {"reached_lines", counts.reached_lines},
               {"other_lines", counts.other_lines},
               {"directions", counts.directions},
               {"reached_directions", counts.reached_directions},
               {"without_lines", code.without_lines},
               {"kernels", Json::object()},
               {"files", Json::object()}};
  for (const auto& [name, ids] : code.kernels) {
    Names words;
    for (const uint64_t id : ids) words.push_back(std::to_string(id));
    json["kernels"][name] = join(words, " ");
  }
  for (const auto& [path, file] : code.files) json["files"][path] = file_json(file);
  return json;
}

SourceCoverage code_from(const Json& json) {
  expect_object(json, "code");
  const auto items = [&](const char* name) {
    expect_object(field(json, name, "code"), name);
    return json.at(name).items();
  };
  SourceCoverage code;
  for (const auto& item : items("files"))
    code.files[item.key()] = in_context(item.key(), [&] { return file_from(item.value()); });
  for (const auto& item : items("kernels")) {
    std::set<uint64_t>& ids = code.kernels[item.key()];
    for (const std::string& word : parts_of(json_text(item.value(), item.key()), ' '))
      ids.insert(number_from<uint64_t>(word, "an instance's id", 0, UINT64_MAX));
  }
  const Names without_lines = json_names(field(json, "without_lines", "code"), "without_lines");
  code.without_lines = {without_lines.begin(), without_lines.end()};
  return code;
}

}  // namespace attncheck
