#include "harness/locate/locate.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/locate/code_patterns.h"
#include "harness/locate/repair.h"
#include "harness/mutate/mutant.h"
#include "harness/mutate/ptx_statement.h"

namespace attncheck {
namespace {

constexpr int64_t kMostSimplerCases = 8;
constexpr int64_t kMostOtherCases = 16;
constexpr double kShareForRepair = 0.75;  // of the time
constexpr const char* kFaultIsHere = "the fault is here";

// Whether the error is no larger than a few roundings to 16 bits would make it.
bool may_be_rounding(const CaseCheck& check) {
  constexpr double kMostRelativeError = 1.0 / 32;
  constexpr double kMostShare = 1 << 16;  // bf16's step over fp32's
  const Verdict& verdict = check.verdict();
  if (verdict.kind != FailureKind::wrong || verdict.rms_error == 0 || verdict.share > kMostShare)
    return false;
  const Tensor output =
      check.contract().operation->reference(check.record()).at(check.info().outputs[0].name);
  const Tensor flat = output.reshaped({output.numel()});
  double squares = 0;
  for (int64_t i = 0; i < flat.numel(); ++i)
    squares += std::isfinite(flat.real(i)) ? std::pow(flat.real(i), 2) : 0;
  return verdict.rms_error < kMostRelativeError * std::sqrt(squares / static_cast<double>(flat.numel()));
}

// A failure of another kind, or a fault at another line, may come from another bug.
bool are_alike(const CoveredCase& one, const CoveredCase& other) {
  return one.check.verdict().kind == other.check.verdict().kind &&
         line_of_fault(one.work) == line_of_fault(other.work);
}

class Locator {
 public:
  Locator(const Contract& contract, const KernelFn& kernel, Seconds time)
      : contract_(contract), kernel_(kernel), time_(time) {}

  std::vector<SuspectLine> lines(const Case& failing, const RelatedCases& related) {
    const auto start = std::chrono::steady_clock::now();
    add_case(failing, [this](Call call) {
      call.is_traced = true;
      CallResult result = kernel_(call);
      last_call_ = result.work;
      return result;
    });
    if (cases_.failing.empty() || cases_.failing[0].work.coverage.empty()) return {};

    cases_.deadline = start + time_;
    add_cases(related.simpler, kMostSimplerCases);
    add_cases(related.others, kMostOtherCases);
    std::ranges::stable_sort(cases_.passing, {},
                             [](const CoveredCase& covered) { return steps_of(covered.work); });
    const Spectrum spectrum(cases_);

    name_direct_evidence();
    const std::optional<Repair> repair = find_repair(cases_, spectrum, near_fault_, kernel_);
    if (repair) {
      std::erase_if(lines_, [&](const SuspectLine& old) { return old.line == repair->suspect.line; });
      lines_.insert(
          repair->is_doubtful ? lines_.begin() + std::min<int64_t>(std::ssize(lines_), 2) : lines_.begin(),
          repair->suspect);
    }
    if (!repair || repair->is_doubtful) {
      for (const SuspectLine& line : weaker_) name(line);
      for (const SuspectLine& line : spectrum.lines_of_failures()) name(line);
    }
    lines_.resize(std::min(lines_.size(), kMostSuspectLines));
    return lines_;
  }

 private:
  void add_case(Case c, const KernelFn& kernel) {
    CoveredCase covered{CaseCheck(std::move(c), contract_)};
    const Verdict& verdict = covered.check.run(recording_work(kernel, covered.work));
    if (verdict.outcome == Outcome::pass && !covered.check.is_empty()) {
      cases_.passing.push_back(std::move(covered));
    } else if (verdict.failed() && (cases_.failing.empty() || are_alike(covered, cases_.failing[0]))) {
      cases_.failing.push_back(std::move(covered));
    }
  }

  void add_cases(const CaseList& list, int64_t most) {
    for (int64_t n = 0; list && n < most && !cases_.is_out_of_time(); ++n) {
      const Seconds left = cases_.deadline - std::chrono::steady_clock::now();
      if (cases_.are_enough() && left < time_ * kShareForRepair) break;
      std::optional<Case> c = list(n);
      if (!c) break;
      add_case(std::move(*c), kernel_);
    }
  }

  const KernelCoverage* kernel_of(const CodeSpot& spot) const {
    const std::vector<KernelCoverage>& kernels = cases_.failing[0].work.coverage;
    const auto found = std::ranges::find(kernels, spot.kernel,
                                         [](const KernelCoverage& kernel) { return kernel.listing->id; });
    return found == kernels.end() ? nullptr : &*found;
  }

  void name(const SuspectLine& suspect) {
    if (std::ranges::count(lines_, suspect.line, &SuspectLine::line) == 0) lines_.push_back(suspect);
  }

  void name(const CodeSpot& spot, const std::string& reason) {
    if (const KernelCoverage* kernel = kernel_of(spot)) name({kernel->listing->chain_of(spot.place), reason});
  }

  bool is_load(const CodeSpot& spot) const {
    const KernelCoverage* kernel = kernel_of(spot);
    return kernel != nullptr && spot.statement >= 0 &&
           PtxStatement::parse(kernel->listing->text_of(spot.statement)).opcode == "ld";
  }

  void name_direct_evidence() {
    const Verdict& verdict = cases_.failing[0].check.verdict();
    const bool is_race = verdict.kind == FailureKind::race;
    if (!is_race) {
      for (const TracedEvent& event : last_call_.events) {
        if (is_load(event.spot)) name(last_call_.fault, kFaultIsHere);  // most loaded indices are innocent
        name(event.spot, event.what);
      }
    }
    name_access(last_call_.fault, kFaultIsHere);
    for (const Race& race : last_call_.races) {
      if (verdict.detail.find(race.message) == std::string::npos)
        continue;  // the others may be known to be harmless
      name_access(race.spots[0], "the later access of the race");
      name_access(race.spots[1], "the earlier access of the race");
    }
    if (may_be_rounding(cases_.failing[0].check)) {
      for (const KernelCoverage& kernel : cases_.failing[0].work.coverage) {
        for (const int32_t statement : short_roundings(kernel))
          weaker_.push_back(
              {line_of(kernel, statement), "rounds to 16 bits or fewer, and the error is small"});
      }
    }
  }

  static std::string line_of(const KernelCoverage& kernel, int32_t statement) {
    return kernel.listing->chain_of(kernel.listing->statements[statement].place);
  }

  void name_access(const CodeSpot& spot, const std::string& reason) {
    const KernelCoverage* kernel = kernel_of(spot);
    if (kernel == nullptr) return;
    name(spot, reason);
    for (const int32_t statement : address_slice(*kernel, spot)) {
      near_fault_.insert(cases_.sites.of(kernel->listing).site_of(statement));
      weaker_.push_back(
          {line_of(*kernel, statement), "helps to compute the address or the mask of that access"});
    }
  }

  const Contract& contract_;
  const KernelFn& kernel_;
  Seconds time_;
  CoveredCases cases_;
  EmulatedWork last_call_;  // of the smallest case
  std::unordered_set<uint64_t> near_fault_;
  std::vector<SuspectLine> lines_;
  std::vector<SuspectLine> weaker_;  // for use if no change mends the kernel
};

}  // namespace

std::vector<SuspectLine> locate(const Case& failing, const RelatedCases& related, const Contract& contract,
                                const KernelFn& kernel, Seconds time) {
  try {
    return Locator(contract, kernel, time).lines(failing, related);
  } catch (const BadInput&) {  // the failure is reported all the same
    return {};
  }
}

}  // namespace attncheck
