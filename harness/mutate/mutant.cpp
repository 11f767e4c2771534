#include "harness/mutate/mutant.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/keyed_random.h"

namespace attncheck {
namespace {

class MutatedKernel {
 public:
  MutatedKernel(KernelFn kernel, std::vector<Mutant> mutants, SiteCache& cache, int64_t steps)
      : kernel_(std::move(kernel)), mutants_(std::move(mutants)), cache_(cache), steps_(steps) {}

  // Returns whether some instance was new, and has edits.
  bool learn(const std::vector<KernelCoverage>& launched) {
    const size_t known = edits_.size();
    for (const KernelCoverage& kernel : launched) {
      if (!listings_.try_emplace(kernel.listing->id).second) continue;
      for (const Mutant& mutant : mutants_)
        std::ranges::move(mutant.edits_of(cache_.of(kernel.listing)), std::back_inserter(edits_));
    }
    return edits_.size() > known;
  }

  CallResult call(const Call& given) {
    const Trial further = given.trial.value_or(Trial{});
    Call call = given;
    CallResult result;
    do {
      call.trial = {edits_, further.steps > 0 ? further.steps : steps_};
      std::ranges::copy(further.edits, std::back_inserter(call.trial->edits));
      result = kernel_(call);
    } while (learn(result.work.coverage));
    for (KernelCoverage& kernel : result.work.coverage) kernel.listing = with_edits(kernel.listing);
    return result;
  }

 private:
  std::shared_ptr<const KernelListing> with_edits(const std::shared_ptr<const KernelListing>& compiled) {
    std::shared_ptr<const KernelListing>& known = listings_.at(compiled->id);
    if (known != nullptr) return known;
    KernelListing listing = *compiled;
    for (const CodeEdit& edit : edits_) {
      if (edit.kernel != listing.id) continue;
      listing.statements[edit.statement].offset = static_cast<int32_t>(listing.text.size());
      listing.statements[edit.statement].length = static_cast<int32_t>(edit.text.size());
      listing.text += edit.text;
    }
    return known = std::make_shared<const KernelListing>(std::move(listing));
  }

  KernelFn kernel_;
  std::vector<Mutant> mutants_;
  SiteCache& cache_;
  int64_t steps_;
  std::vector<CodeEdit> edits_;
  std::map<uint64_t, std::shared_ptr<const KernelListing>> listings_;  // with the edits, once they are needed
};

}  // namespace

uint32_t Mutant::id() const { return static_cast<uint32_t>(KeyedRandom(target)(change.name).bits()); }

std::string Mutant::line() const {
  return sites->listing().chain_of(sites->listing().statements[statement].place);
}

std::vector<CodeEdit> Mutant::edits_of(const Sites& instance) const {
  std::vector<CodeEdit> edits;
  for (const int32_t at : instance.statements_of(target)) {
    for (Change& own : changes_of(instance.listing(), at)) {
      if (own.name == change.name) edits.push_back({instance.listing().id, at, std::move(own.text)});
    }
  }
  return edits;
}

bool Mutant::is_reached(const std::vector<KernelCoverage>& coverage, SiteCache& cache) const {
  return std::ranges::any_of(coverage, [&](const KernelCoverage& kernel) {
    return std::ranges::any_of(edits_of(cache.of(kernel.listing)),
                               [&](const CodeEdit& edit) { return kernel.reached[edit.statement] != 0; });
  });
}

KernelFn mutated(KernelFn kernel, std::vector<Mutant> mutants, SiteCache& cache,
                 const std::vector<KernelCoverage>& expected, int64_t steps) {
  const auto state = std::make_shared<MutatedKernel>(std::move(kernel), std::move(mutants), cache, steps);
  state->learn(expected);
  return [state](const Call& call) { return state->call(call); };
}

KernelFn recording_work(KernelFn kernel, EmulatedWork& total) {
  return [kernel = std::move(kernel), &total](const Call& call) {
    CallResult result = kernel(call);
    for (const auto& [name, counts] : result.work.counts) total.counts[name] += counts;
    for (const KernelCoverage& launched : result.work.coverage) add_coverage(total.coverage, launched);
    if (result.work.fault.kernel != 0) total.fault = result.work.fault;
    return result;
  };
}

std::string line_of_fault(const EmulatedWork& work) {
  for (const KernelCoverage& kernel : work.coverage) {
    if (kernel.listing->id == work.fault.kernel) return kernel.listing->chain_of(work.fault.place);
  }
  return "";
}

int64_t steps_of(const EmulatedWork& work) {
  int64_t steps = 0;
  for (const auto& [name, counts] : work.counts) steps += counts.steps;
  return steps;
}

}  // namespace attncheck
