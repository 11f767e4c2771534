// Runs one case after another on the mutants that no case has caught yet.
//
// Survivors cost the most, since every case that reaches them must run. So once a mutant has passed its first
// cases alone, it runs together with the other survivors. If they fail, each half is tried.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "harness/mutate/mutant.h"
#include "harness/run/mutation.h"

namespace attncheck {

// A mutant that needs more steps than this has an endless loop.
inline int64_t mutant_budget(int64_t usual_steps) { return 20 * usual_steps + 1'000'000; }

struct Allclose {
  double rtol = 0, atol = 0;
  Names outputs;  // if empty, all
};

class MutantTester {
 public:
  // There is a record for each mutant, in which this writes its fate.
  MutantTester(const std::vector<Mutant>& mutants, std::vector<MutantRecord>& records, const KernelFn& kernel,
               SiteCache& sites, std::optional<Allclose> allclose);

  // `work` is what the kernel as compiled did on the case, which it did not fail.
  void test(int64_t index, const EmulatedWork& work, const std::function<CaseCheck()>& make_case);

 private:
  using Group = std::span<const size_t>;

  struct Result {
    Verdict verdict;
    Tensors outputs;  // their defined parts
    EmulatedWork work;
  };

  // The case that is being run.
  struct Current {
    int64_t index = 0;
    const EmulatedWork* work = nullptr;
    CaseCheck check;
    std::optional<Tensors> outputs;  // as compiled, once they are needed
  };

  Result run(Group group, const Current& current) const;
  Result judged_run(Group group, Current& current) const;
  const Tensors& usual_outputs(Current& current) const;
  bool test_together(Group group, Current& current);
  bool test_alone(size_t mutant, Current& current);
  Result confirming_run(size_t mutant, Current& current) const;
  void restart_if_spoiled(const Current& current) const;

  const std::vector<Mutant>& mutants_;
  std::vector<MutantRecord>& records_;
  const KernelFn& kernel_;
  SiteCache& sites_;
  std::optional<Allclose> allclose_;
  std::vector<int64_t> groups_;  // for each mutant. Those of one group may run together
  int64_t group_count_ = 0;
};

}  // namespace attncheck
