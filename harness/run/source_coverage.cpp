#include "harness/run/source_coverage.h"

#include <algorithm>
#include <bit>

namespace attncheck {

std::map<Branch, Directions> FileCoverage::source_branches() const {
  std::map<Branch, Directions> best;
  for (const auto& [branch, directions] : branches) {
    Directions& most = best[{branch.line, branch.column, branch.kind}];
    if (std::popcount(directions) > std::popcount(most)) most = directions;
  }
  return best;
}

void CoverageCounts::add(const FileCoverage& file) {
  for (const auto& [line, state] : file.lines) {
    ++(state == LineState::not_launched ? other_lines : lines);
    reached_lines += state == LineState::reached ? 1 : 0;
  }
  for (const auto& [branch, taken] : file.source_branches()) {
    directions += 2;
    reached_directions += std::popcount(taken);
  }
}

void SourceCoverage::add(const SourceCoverage& more) {
  for (const auto& [path, file] : more.files) {
    FileCoverage& own = files[path];
    for (const auto& [line, state] : file.lines) own.lines[line] = std::max(own.lines[line], state);
    for (const auto& [branch, directions] : file.branches) own.branches[branch] |= directions;
  }
  for (const auto& [name, ids] : more.kernels) kernels[name].insert(ids.begin(), ids.end());
  without_lines.insert(more.without_lines.begin(), more.without_lines.end());
}

CoverageCounts SourceCoverage::counts() const {
  CoverageCounts counts;
  for (const auto& [path, file] : files) counts.add(file);
  return counts;
}

}  // namespace attncheck
