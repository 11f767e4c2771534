// Hypotheses about a softmax are tried row by row, on a sample of the wrong rows and of the right ones. So
// they cost little on a large case, and fit a kernel that errs only in some rows.
#pragma once

#include <cmath>

#include "harness/diagnose/hypothesis_tester.h"
#include "reference/attention/head.h"

namespace attncheck {

struct Row {
  int64_t token = 0;
  int64_t head_index = 0;
  const reference::Head* head = nullptr;
  const reference::Head* unmasked = nullptr;  // the same, with every key visible if there is a mask
  int64_t index = 0;                          // within those
  Verdict verdict;

  int64_t keys() const { return unmasked->range(index).end; }
};

// How a kernel may depart from a row's softmax.
struct Alteration {
  double scale = 1;  // factors
  double value_scale = 1;
  double bias = 1;
  double softcap = 1;
  double sinks = 1;      // how often the sink counts
  double zero_keys = 0;  // more keys, whose logit and value are 0
  bool unmasked = false;
  bool ignores_lse = false;
  std::function<double(int64_t)> shift;      // of key j's logit: -inf drops it, and ln 2 repeats it
  std::function<int64_t(int64_t)> key_from;  // the key that is read for key j
  std::function<int64_t(int64_t)> value_from;
  const reference::Head* source = nullptr;  // of the keys and values
  std::string particulars;
};

// A row in float64, for fitting.
struct RowNumbers {
  int64_t first = 0;           // key
  std::vector<double> scores;  // before the softcap
  std::vector<double> biases;  // -inf where a key is not seen
  std::vector<double> values;  // descaled; [keys,width]
  int64_t width = 0;
  double softcap = 0;
  double sink = 0;

  // What the kernel wrote. The LSE is natural, or NaN if it is not judged.
  std::vector<double> out;
  double lse = 0;

  int64_t keys() const { return std::ssize(scores); }
  bool sees(int64_t j) const { return biases[j] > -kInfinity; }
  double logit(int64_t j, double scale = 1, double bias = 1) const {
    const double x = scale * scores[j];
    return sees(j) ? (softcap > 0 ? softcap * std::tanh(x / softcap) : x) + bias * biases[j] : -kInfinity;
  }
  double top(double scale = 1, double bias = 1) const;  // the largest logit, without the sink
};

class SoftmaxRows {
 public:
  using Alter = std::function<std::optional<Alteration>(const Row&)>;  // nothing leaves a row as it is

  SoftmaxRows(HypothesisTester& tester, reference::Problem problem, reference::Problem unmasked,
              const reference::Arithmetic& arithmetic);

  HypothesisTester& tester() const { return tester_; }
  const std::vector<Row>& wrong() const { return wrong_; }  // the worst first
  const std::vector<Row>& right() const { return right_; }
  Row row_at(int64_t token, int64_t head) const;
  const reference::Arithmetic& arithmetic() const { return arithmetic_; }
  const Tensors& actual() const { return actual_; }
  const DenseAxes& axes() const { return problem_.axes; }
  std::string name_of(const Row& row) const { return axes().row_name(row.token, row.head_index); }

  // Up to `count` rows with as many keys as the worst one, which a kernel splits alike. The worst come first.
  std::vector<Row> like_the_worst(size_t count) const;

  // Fits if every wrong row passes when altered, and exactly if every right one does too. A fitted
  // hypothesis is tried on a few wrong rows alone.
  void consider(Hypothesis hypothesis, const Alter& alter) const;
  void consider(const Hypothesis& hypothesis, const Alteration& alteration) const;

  Verdict judge(const Row& row, const Alteration& alteration) const;
  RowNumbers numbers(const Row& row, bool with_values) const;

 private:
  void sample();

  HypothesisTester& tester_;
  reference::Problem problem_;
  reference::Problem unmasked_;
  reference::Arithmetic arithmetic_;
  Tensors actual_;
  std::vector<std::pair<size_t, int64_t>> origins_;  // the part and its row, for each row of the output
  std::vector<Row> wrong_;
  std::vector<Row> right_;
};

// For any softmax. Keys lie in pages of this size.
void softmax_hypotheses(const SoftmaxRows& rows, int64_t page_size);
void key_hypotheses(const SoftmaxRows& rows, int64_t page_size);

struct RoundingContext {
  DType input = DType::f32;  // q's type

  // Of an operation that attends in passes: how many keys the first takes, and the type that each stores.
  std::function<int64_t(const Row&)> first_pass;
  DType states = DType::f32;
};

// Roundings that the contract does not declare.
void softmax_roundings(const SoftmaxRows& rows, const RoundingContext& context);

}  // namespace attncheck
