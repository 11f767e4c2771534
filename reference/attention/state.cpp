#include "reference/attention/state.h"

#include <utility>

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

State scaled(const State& state, const ScaledOutput& output) {
  State quotients{state.out.clone(), state.lse};
  double* out = quotients.out_row(0);
  std::transform(out, out + quotients.out.numel(), out, [&](double x) { return output.of(x); });
  return quotients;
}

// The ends of each element's interval are divided and clamped, as the element is.
void scale_output(Expectation& e, const ScaledOutput& output, const Arithmetic& arithmetic) {
  constexpr double kDivision =
      4 * kEps;  // a reciprocal that is off by a unit in the last place, and a product
  const State plain = std::exchange(e.exact, scaled(e.exact, output));
  for (int64_t i = 0; i < plain.out.numel(); ++i) {
    const double size = std::abs(plain.out_row(0)[i]);
    double& least = e.least.out_row(0)[i];
    least = output.of(size) - output.of(size - least);
  }
  // A kernel may divide before it stores its partial outputs.
  const double underflow = static_cast<double>(arithmetic.merges) * arithmetic.partials.absolute;
  e.bound = [=, unscaled = e.bound](int64_t row, std::span<const int64_t> channels) {
    RowBound bound = unscaled(row, channels);
    for (size_t i = 0; bound.keys > 0 && i < channels.size(); ++i) {
      const double exact = plain.out_row(row)[channels[i]];
      const auto reach = [&](double error, double side) {
        const double end = exact + side * (error + kDivision * (std::abs(exact) + error));
        return std::abs(output.of(end) - output.of(exact)) + underflow;
      };
      bound.out[i] = {reach(bound.out[i].below, -1), reach(bound.out[i].above, 1)};
    }
    return bound;
  };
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
  return problem.scaled_output ? scaled(state, *problem.scaled_output) : state;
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
  if (problem.scaled_output) scale_output(expectation, *problem.scaled_output, arithmetic);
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
