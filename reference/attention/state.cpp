#include "reference/attention/state.h"

#include "reference/attention/bound.h"
#include "reference/attention/softmax.h"

namespace attncheck::reference {
namespace {

void store(const SolvedRows& solved, const State& state) {
  for (int64_t r = 0; r < solved.out.rows(); ++r) {
    const int64_t row = solved.head->output_row(solved.first_row + r);
    std::copy_n(solved.out.row(r).data(), solved.out.cols(), state.out_row(row));
    state.lse_row(row) = solved.lse[r];
  }
}

}  // namespace

State State::empty(int64_t tokens, int64_t heads, int64_t head_dim_v) {
  State state{Tensor::zeros(DType::f64, {tokens, heads, head_dim_v}),
              Tensor::zeros(DType::f64, {tokens, heads})};
  state.lse.fill(-kInfinity);
  return state;
}

State attend(const Problem& problem) {
  State state = State::empty(problem.tokens, problem.heads, problem.head_dim_v);
  solve(problem, Sums::plain, [&](const SolvedRows& solved) { store(solved, state); });
  return state;
}

Expectation expect(const Problem& problem, const Arithmetic& arithmetic) {
  Expectation expectation{.exact = State::empty(problem.tokens, problem.heads, problem.head_dim_v),
                          .least = State::empty(problem.tokens, problem.heads, problem.head_dim_v),
                          .requests = std::vector<int64_t>(problem.tokens * problem.heads),
                          .unit = problem.unit,
                          .axes = problem.axes,
                          .hidden = std::vector<uint8_t>(problem.tokens * problem.heads)};
  expectation.least.lse.fill(0);
  for (const auto& head : problem.parts) expectation.rows += head->rows;
  const ErrorModel model(arithmetic, expectation.rows * (problem.head_dim_v + 1));

  const auto origins =
      std::make_shared<std::vector<std::pair<const Head*, int64_t>>>(problem.tokens * problem.heads);
  solve(problem, Sums::for_bounds, [&](const SolvedRows& solved) {
    store(solved, expectation.exact);
    for (int64_t r = 0; r < solved.out.rows(); ++r) {
      const int64_t row = solved.head->output_row(solved.first_row + r);
      model.least(solved, r, expectation.least, row);
      expectation.requests[row] = solved.head->request;
      expectation.hidden[row] =
          solved.head->has_bias && solved.keys[r] == 0 && solved.lse[r] > -kInfinity ? 1 : 0;
      (*origins)[row] = {solved.head, solved.first_row + r};
    }
  });
  expectation.bound = [model, origins, keep_alive = problem.parts, exact = expectation.exact](
                          int64_t row, std::span<const int64_t> channels) {
    const auto [head, head_row] = (*origins)[row];
    return model.bound(*head, head_row, exact.out_row(row), exact.lse_row(row), channels);
  };
  return expectation;
}

void replace_lse(Expectation& expectation, const Expectation& source) {
  expectation.exact.lse = source.exact.lse;
  expectation.least.lse = source.least.lse;
  expectation.bound = [out = expectation.bound, lse = source.bound](int64_t row,
                                                                    std::span<const int64_t> channels) {
    RowBound bound = out(row, channels);
    bound.lse = lse(row, {}).lse;
    return bound;
  };
}

}  // namespace attncheck::reference
