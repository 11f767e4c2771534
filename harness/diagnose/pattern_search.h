// Looks for a pattern that several failures share. Hundreds are tried on the first, and some fit by chance.
// So unlike a hypothesis, a pattern must hold in the very same words on the others.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

class PatternSearch {
 public:
  // `which_case` goes before the particulars, if they are not those of the reported case.
  explicit PatternSearch(std::string which_case = "") : which_case_(std::move(which_case)) {}

  void add(const JudgedCase& failed, const Rerunner& rerunner);  // the first gives the particulars
  void add(const std::vector<Fit>& fits);

  bool wants_more() const;
  bool lacks_second_case() const;  // a strong pattern needs no more than that
  bool rules_out(const std::string& cause) const { return contains(ruled_out_, cause); }
  bool gives_output() const;  // the pattern that result() names says what the wrong elements are made of
  Diagnosis result() const;

 private:
  std::vector<Fit> leaders() const;  // with the best evidence, and the first for each cause

  std::string which_case_;
  std::vector<Fit> held_;  // in every case that counts
  Names ruled_out_;
  int64_t cases_ = 0;
  int64_t misses_ = 0;  // cases in which no pattern holds, perhaps because they show another bug
  bool has_begun_ = false;
};

}  // namespace attncheck
