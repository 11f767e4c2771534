// Weighs the hypotheses that fit several failures of one kernel. On a tiny case many fit by chance, so a
// cause is named only if it holds on the others too, and no rival does as well.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

class CauseRanking {
 public:
  void add(const std::vector<Fit>& fits);  // of one more case; the first is the one that is reported
  int64_t cases() const { return cases_; }
  const std::vector<Fit>& fits() const { return fits_; }

  bool wants_more() const;
  bool is_circumstantial() const;
  bool is_settled() const;  // one cause gives the wrong rows with nothing fitted, or is a confirmed rounding
  bool may_be_rounding() const;  // some looser contract excuses every case so far
  Diagnosis result() const;
  Diagnosis result_of_file() const;  // no other failure could refute a chance fit, so a fair one is no cause

 private:
  struct Standing {
    const Fit* fit;     // the one to report
    int64_t cases;      // that the cause fits
    Evidence evidence;  // the best in each case, and the worst of those
    Strength strength;  // the best of all
  };

  void weigh_roundings();
  bool is_reproduced_by_rounding() const;
  Standing standing_of(const Fit& fit) const;
  std::vector<Standing> leaders() const;
  std::string declaration_of(const Fit& fit) const;

  std::vector<Fit> fits_;
  int64_t cases_ = 0;
};

}  // namespace attncheck
