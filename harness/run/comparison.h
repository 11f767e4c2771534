// What a change did: two backends on the same cases, by their bits, their errors and their times.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "harness/run/runner.h"

namespace attncheck {

// How the specified part of one output differs.
struct ChangedOutput {
  std::string name;
  int64_t changed = 0;
  int64_t elements = 0;
  std::string first;  // "out[0,1,2] was 0.5 and is 0.25"
};

struct ComparedCase {
  struct Side {
    Verdict verdict;
    Seconds time{};
  };

  int64_t index = 0;
  Side before;
  Side after;
  bool compared = false;  // both gave outputs
  std::vector<ChangedOutput> changes;
};

struct ComparedOperation {
  std::string op;
  bool old_has_it = false;
  std::vector<ComparedCase> cases;  // by index
};

class Comparison {
 public:
  // The new backend is that of the options.
  Comparison(const std::string& old_backend, const RunOptions& options);

  void start(const CaseSource& source);
  void add(int64_t index, const AnySpec& spec);

  const std::string& old_backend() const { return before_.name(); }
  std::vector<ComparedOperation> operations() const;  // so far; any thread may ask
  bool compared_any() const;

 private:
  Backend before_;
  Backend after_;
  const RunOptions& options_;
  const CaseSource* source_ = nullptr;
  std::optional<Contract> old_contract_;  // if the old backend has the operation
  std::vector<ComparedOperation> operations_;
  mutable std::mutex mutex_;  // for `operations_`
};

}  // namespace attncheck
