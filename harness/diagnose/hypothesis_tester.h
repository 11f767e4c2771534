// One failed case, and the hypotheses that fit it.
#pragma once

#include <vector>

#include "harness/diagnose/rerunner.h"
#include "harness/types/causes.h"

namespace attncheck {

// How a hypothesis fits. Where several causes do, the one that explains most is preferred.
enum class Evidence : uint8_t {
  exact,          // it gives the whole output
  partial,        // it gives the wrong rows, or says less than an exact one that gives the same
  fitted,         // it gives them once a number or a place is chosen to suit
  rounding,       // the output passes once a rounding is declared, which an experiment must confirm
  circumstantial  // the wrong rows have something in common, or the failure goes with a change of values
};

// How unlikely it is that a fit is chance. A slight one names no cause; a fair one wants more cases.
enum class Strength : uint8_t { slight, fair, strong };

struct Hypothesis {
  cause::Name cause;
  std::string claim;        // the same in every case
  std::string particulars;  // of this case
  Evidence evidence = Evidence::exact;
  std::string declaration;  // a part of a contract that says so. It is quoted only if the cause is named
  std::string by_type;  // the same as an entry of `type_table`, if the contract has other types to keep apart
  std::string type_table = "by_dtype";
};

// Evidence that chance gives about once in a million times.
inline constexpr double kConfirmingBits = 20;

struct Fit : Hypothesis {
  Strength strength = Strength::slight;
  double bits = 0;      // of evidence for a rounding
  int64_t of_case = 0;  // in a CauseRanking
};

// For a verdict that fails without a hypothesis and passes with it. Near its bound, any change may do that.
Strength strength_of(const Verdict& without, const Verdict& with);

class HypothesisTester {
 public:
  // With `earlier`, the fits of other cases, only their causes are looked into.
  HypothesisTester(const JudgedCase& failed, const Rerunner& rerunner,
                   const std::vector<Fit>* earlier = nullptr)
      : failed_(failed), rerunner_(rerunner), earlier_(earlier) {}

  const Case& c() const { return failed_.c; }
  const Verdict& verdict() const { return failed_.verdict; }
  const Contract& contract() const { return contract_; }
  const Rerunner& rerunner() const { return rerunner_; }

  bool is_first() const { return earlier_ == nullptr; }
  bool wants(cause::Name cause) const;
  bool wants(const Hypothesis& hypothesis) const;
  bool wants_claim(const std::string& claim) const;  // for a search: this very claim must have fitted before

  // The verdict on the kernel's outputs for the changed case, unless that is a failure or no valid case.
  std::optional<Verdict> verdict_if(const std::function<void(Case&, Contract&)>& change) const;

  // Whether the right outputs pass for the changed case too, as when it has nothing to judge or all its
  // scores tie. That the kernel's pass then shows nothing.
  bool admits_right_outputs(const std::function<void(Case&, Contract&)>& change) const;

  // Fits if the kernel's outputs pass for the changed case. Tensors are shared: replace them, never write.
  void as_if(const Hypothesis& hypothesis, const std::function<void(Case&, Contract&)>& change);
  void as_if_input(const Hypothesis& hypothesis, const std::string& name,
                   const std::function<double(double, int64_t)>& change);
  void as_if_param(const Hypothesis& hypothesis, const std::string& name, const Value& value);

  void accept(const Hypothesis& hypothesis, Strength strength, double bits = 0) {
    fits_.push_back({hypothesis, strength, bits});
  }
  const std::vector<Fit>& fits() const { return fits_; }

  // A probe has shown that this is not the cause, however well it may fit.
  void rule_out(cause::Name cause) { ruled_out_.emplace_back(cause); }
  const Names& ruled_out() const { return ruled_out_; }

  // The case is too large to probe, so it counts neither for a cause nor against one.
  void abstain() { abstains_ = true; }
  bool abstains() const { return abstains_; }

 private:
  const JudgedCase& failed_;
  const Rerunner& rerunner_;
  const std::vector<Fit>* earlier_;
  Contract contract_ = rerunner_.operation().contract(failed_.c.contract);  // for this case's types
  std::vector<Fit> fits_;
  Names ruled_out_;
  bool abstains_ = false;
};

}  // namespace attncheck
