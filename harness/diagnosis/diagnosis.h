// What can be said of a failure beyond its verdict.
#pragma once

#include <string>

namespace attncheck {

struct Diagnosis {
  std::string cause;     // a name from causes.h; empty if no hypothesis fits
  std::string likely;    // that cause in words, with its particulars
  std::string pattern;   // of the error, if no hypothesis fits
  std::string vanishes;  // changes to the case with which it passes
};

}  // namespace attncheck
