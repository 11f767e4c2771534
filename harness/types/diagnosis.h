// What can be said of a failure beyond its verdict.
#pragma once

#include <string>
#include <vector>

namespace attncheck {

// A line of an emulated kernel's source that may hold the bug.
struct SuspectLine {
  std::string line;    // with its call chain
  std::string reason;  // in words
};

struct Diagnosis {
  std::string cause;   // a name from causes.h; empty unless exactly one fits
  std::string likely;  // that cause in words, with its particulars
  std::string unsure;  // if there is no cause: why not, and what the error looks like
  std::string passes;  // changes to the case with which it passes
  std::string when;    // the sizes and features that the failure needs. It includes what `passes` says
  std::vector<SuspectLine> where;  // the likeliest first
};

}  // namespace attncheck
