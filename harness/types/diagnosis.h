// What can be said of a failure beyond its verdict.
#pragma once

#include <string>

namespace attncheck {

struct Diagnosis {
  std::string cause;   // a name from causes.h; empty unless exactly one fits
  std::string likely;  // that cause in words, with its particulars
  std::string unsure;  // if there is no cause: why not, and what the error looks like
  std::string passes;  // changes to the case with which it passes
};

}  // namespace attncheck
