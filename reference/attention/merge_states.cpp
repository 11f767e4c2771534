#include "reference/attention/merge_states.h"

#include <cmath>

namespace attncheck::reference {
namespace {

// One row of the output. Its query and keys are a single 0, so that the bias is the whole logit.
class MergedRow : public Head {
 public:
  MergedRow(std::shared_ptr<const MergeStatesArgs> args, int64_t token, int64_t head)
      : args_(std::move(args)), token_(token), head_(head) {
    request = token;
    rows = 1;
    head_dim = 1;
    head_dim_v = args_->head_dim_v();
  }

  void query(int64_t /*row*/, double* values) const override { *values = 0; }
  void key(int64_t /*state*/, double* values) const override { *values = 0; }
  void value(int64_t state, double* values) const override {
    args_->outs.read_row(args_->outs.at(state, token_, head_), values);
  }

  KeyRange range(int64_t /*row*/) const override { return {0, args_->states()}; }

  void bias(int64_t /*row*/, int64_t first, std::span<double> biases) const override {
    for (int64_t i = 0; i < std::ssize(biases); ++i) {
      const double lse = args_->lses.real(first + i, token_, head_);
      biases[i] = std::isinf(lse) ? -kInfinity : lse;
    }
  }

  double bias_magnitude(int64_t /*row*/, int64_t state) const override {
    return std::abs(args_->lses.real(state, token_, head_));
  }
  double sink(int64_t /*row*/) const override { return -kInfinity; }
  int64_t output_row(int64_t /*row*/) const override { return token_ * args_->heads() + head_; }

 private:
  std::shared_ptr<const MergeStatesArgs> args_;
  int64_t token_;
  int64_t head_;
};

}  // namespace

Problem merge_states_problem(const MergeStatesArgs& args) {
  const auto shared = std::make_shared<const MergeStatesArgs>(args);
  Problem problem{args.tokens(), args.heads(), args.head_dim_v(), {}, "token"};
  for (int64_t token = 0; token < args.tokens(); ++token) {
    for (int64_t head = 0; head < args.heads(); ++head) {
      problem.parts.push_back(std::make_shared<MergedRow>(shared, token, head));
    }
  }
  return problem;
}

}  // namespace attncheck::reference
