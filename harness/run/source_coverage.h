// What an emulated run reached of its kernels' source, over all their compiled instances.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/text.h"

namespace attncheck {

// Where the threads of a kernel can go two ways: a jump, a guarded instruction, or a choice of two values.
enum class BranchKind : uint8_t { jump, load, store, guard, select };
inline const Names kBranchKindNames{"jump", "load", "store", "guard", "select"};

// A set of a branch's two directions.
using Directions = uint8_t;
inline constexpr Directions kWhenTrue = 1;  // the jump was taken, or the access was made
inline constexpr Directions kWhenFalse = 2;
inline constexpr Directions kBothWays = kWhenTrue | kWhenFalse;

struct Branch {
  int32_t line = 0;
  int32_t column = 0;
  BranchKind kind = BranchKind::jump;

  // A compiler makes many copies of a branch, and may negate the condition in some. Copies of the same form
  // have the same sense, so their directions add up.
  int32_t form = 0;

  auto operator<=>(const Branch&) const = default;
};

// Over several kernels, a line has the last of these that it has in any.
enum class LineState : uint8_t { not_launched, missed, reached };
inline const Names kLineStateNames{"not_launched", "missed", "reached"};

struct FileCoverage {
  std::map<int32_t, LineState> lines;  // those that have code
  std::map<Branch, Directions> branches;

  // One entry for all forms of a branch, with the directions of the form that went most ways.
  std::map<Branch, Directions> source_branches() const;
};

struct CoverageCounts {
  int64_t lines = 0, reached_lines = 0;  // of the kernels that were launched
  int64_t other_lines = 0;               // that only the rest have
  int64_t directions = 0, reached_directions = 0;

  void add(const FileCoverage& file);
};

struct SourceCoverage {
  std::map<std::string, FileCoverage> files;  // by path

  // By full name, the ids of the instances that were launched. Triton's instances share a name.
  std::map<std::string, std::set<uint64_t>> kernels;
  std::set<std::string> without_lines;  // launched kernels that have no line information

  void add(const SourceCoverage& more);
  CoverageCounts counts() const;
};

}  // namespace attncheck
