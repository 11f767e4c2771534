#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/text.h"

namespace attncheck {

enum class Outcome : uint8_t { pass, weak, skip, fail };
inline const Names kOutcomeNames{"pass", "weak", "skip", "fail"};

// Shrinking keeps a failure's kind.
enum class FailureKind : uint8_t {
  none,
  wrong,
  not_finite,
  unwritten,
  memory,
  unrepeatable,
  batch_dependent,
  chunk_dependent,
  out_of_range,
  error,
  crash,
  hang,
  race
};
inline const Names kFailureKindNames{"none",         "wrong",        "not-finite",      "unwritten",
                                     "memory",       "unrepeatable", "batch-dependent", "chunk-dependent",
                                     "out-of-range", "error",        "crash",           "hang",
                                     "race"};

// How outputs were judged: each on its own, or by the frequencies of many random draws.
enum class Method : uint8_t { by_value, by_distribution };

// Of a case's calls: the main one, the same again, or a part of the batch on its own.
enum class WhichCall : uint8_t { main, repeat, alone };

struct Case;
struct ErrorMap;

struct Verdict {
  Outcome outcome = Outcome::pass;
  FailureKind kind = FailureKind::none;
  std::string detail;
  double share = 0;          // the largest error as a share of its bound; for a pass, at most this
  double typical_bound = 0;  // a typical element's allowance: an error that small could have been missed
  double magnitude = 0;      // the RMS of the expected output
  double rms_error = 0;
  bool only_hidden_rows = false;        // of a weak case: a finite bias hides each of its rows wholly
  std::shared_ptr<const ErrorMap> map;  // of a failure, where the judge can say which rows are wrong
  std::string output;                   // of a failure: the output that is wrong, if it is just one
  Method method = Method::by_value;
  WhichCall call = WhichCall::main;  // whose outputs were judged
  std::shared_ptr<const Case> part;  // of a failure in a call `alone`: the case of that call
  bool invalid_access = false;       // of an error or a crash: the backend says that an access caused it
  bool cannot_emulate = false;       // of a skip: the emulator could not run the kernel to its end
  bool refusal = false;  // of an error: the kernel's host code gave it, and nothing went wrong on the device

  static Verdict failure(FailureKind kind, std::string detail) {
    return {Outcome::fail, kind, std::move(detail)};
  }
  static Verdict skipped(std::string reason) { return {Outcome::skip, FailureKind::none, std::move(reason)}; }
  bool failed() const { return outcome == Outcome::fail; }
};

inline const std::string& name_of(Outcome outcome) { return kOutcomeNames[static_cast<size_t>(outcome)]; }
inline const std::string& name_of(FailureKind kind) { return kFailureKindNames[static_cast<size_t>(kind)]; }

}  // namespace attncheck
