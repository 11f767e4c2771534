#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/text.h"

namespace attncheck {

enum class Outcome : uint8_t { pass, weak, skip, fail };
inline const Names kOutcomeNames{"pass", "weak", "skip", "fail"};

// Shrinking keeps a failure's kind.
enum class Fault : uint8_t {
  none,
  wrong,
  not_finite,
  unwritten,
  memory,
  unrepeatable,
  batch_dependent,
  error,
  crash,
  hang
};
inline const Names kFaultNames{"none",         "wrong",           "not-finite", "unwritten", "memory",
                               "unrepeatable", "batch-dependent", "error",      "crash",     "hang"};

struct ErrorMap;

struct Verdict {
  Outcome outcome = Outcome::pass;
  Fault fault = Fault::none;
  std::string detail;
  double share = 0;       // the largest error as a share of its bound; for a pass, at most this
  double blind_spot = 0;  // a typical element's allowance: an error that small could have been missed
  double magnitude = 0;   // the RMS of the expected output
  double rms_error = 0;
  std::shared_ptr<const ErrorMap> map;  // of a failure, where the judge can say which rows are wrong

  static Verdict failure(Fault fault, std::string detail) {
    return {Outcome::fail, fault, std::move(detail)};
  }
  static Verdict skipped(std::string reason) { return {Outcome::skip, Fault::none, std::move(reason)}; }
  bool failed() const { return outcome == Outcome::fail; }
};

inline const std::string& name_of(Outcome outcome) { return kOutcomeNames[static_cast<size_t>(outcome)]; }
inline const std::string& name_of(Fault fault) { return kFaultNames[static_cast<size_t>(fault)]; }

}  // namespace attncheck
