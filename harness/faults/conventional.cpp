#include "harness/faults/conventional.h"

#include <algorithm>

#include "harness/faults/hunt.h"
#include "harness/noise.h"

namespace attncheck::faults {
namespace {

constexpr double kTolerance = 1e-2;
constexpr double kNaiveFloor = 1e-5;  // for cases in which the naive error is 0

CaseSource ordinary_source(const Model& model, uint64_t seed) {
  CaseSource source = source_of(model, seed);
  for (const char* setting : {"poison=stale", "strided=false", "far_offsets=false", "calls=once"})
    source.domain.pin(setting);
  const Names& families = source.domain.knob("family").choices;
  source.domain.pin(contains(families, "normal") ? "family=normal" : "family=dense");
  if (source.domain.has("cached_keys")) source.domain.pin("cached_keys=normal");
  if (source.domain.has("infinite_scores")) source.domain.pin("infinite_scores=false");
  return source;
}

// Our generators aim coins at the boundaries.
Case with_uniform_coins(Case c, Noise noise) {
  for (const auto& [name, coins] : c.inputs) {
    if (!name.ends_with("coins")) continue;
    const Tensor flat = coins.reshaped({coins.numel()});
    for (int64_t i = 0; i < flat.numel(); ++i)
      flat.write(flat.at(i), static_cast<double>(noise(name)[i].below(1 << 24)) * 0x1p-24);
  }
  return c;
}

struct Errors {
  bool close = true;   // every output, by allclose
  double largest = 0;  // in `out`
};

// One case, for any kernel.
class Test {
 public:
  Test(const CaseSource& source, int64_t index)
      : source_(source),
        examination_(with_uniform_coins(source.generate(index), Noise(source.seed)[index]), source.contract),
        call_(examination_.next()) {
    if (!call_) return;
    for (const auto& [name, output] : call_->actual) {
      if (!call_->inputs.contains(name)) output.fill(0);
    }
    const auto is_choice = [](const auto& output) { return !is_real(output.second.dtype); };
    if (std::ranges::none_of(call_->actual, is_choice))
      expected_ = specified(source.operation->reference(examination_.record()));
  }

  // A write outside the outputs goes unseen, unless it ends the process.
  Errors errors_of(Backend& kernel) const {
    if (!call_) return {};
    const Execution execution = kernel.execute(*call_);
    if (execution.outputs.empty())
      return {!execution.verdict.failed(), execution.verdict.failed() ? kInfinity : 0};
    if (expected_.empty()) return {!examination_.judge(execution.outputs).failed()};
    Errors errors;
    for (const auto& [name, output] : specified(execution.outputs)) {
      const std::vector<double> actual = values_of(output);
      const std::vector<double> expected = values_of(expected_.at(name));
      for (size_t i = 0; i < actual.size(); ++i) {
        const double difference = actual[i] == expected[i] ? 0 : std::abs(actual[i] - expected[i]);
        const double error = std::isnan(difference) ? kInfinity : difference;
        errors.close = errors.close && error < kInfinity && error <= kTolerance * (1 + std::abs(expected[i]));
        if (name == "out") errors.largest = std::max(errors.largest, error);
      }
    }
    return errors;
  }

 private:
  static std::vector<double> values_of(const Tensor& tensor) {
    const Tensor flat = tensor.reshaped({tensor.numel()});
    std::vector<double> values(flat.numel());
    flat.read_row(flat.data, values.data());
    return values;
  }

  Tensors specified(const Tensors& outputs) const {
    return source_.operation->specified(examination_.record(), source_.contract, outputs);
  }

  const CaseSource& source_;
  Examination examination_;
  std::optional<Case> call_;
  Tensors expected_;  // empty if the operation makes choices
};

}  // namespace

bool has_naive_rule(const Model& model) {
  return contains(operation_named(model.op).schema.fields, "query") &&
         contains(operation_named(model.op).schema.fields, "lse_base");
}

ConventionalCatch test_conventionally(const Model& model, uint64_t seed, int64_t cases) {
  const CaseSource source = ordinary_source(model, seed);
  Backend faulty(backend_name(model, Variant::clean));
  Backend mended(backend_name(model, Variant::mended));
  std::optional<Backend> naive;
  if (has_naive_rule(model)) naive.emplace(backend_name(model, Variant::naive));
  ConventionalCatch found;
  for (int64_t index = 0; index < cases && (!found.allclose || (naive && !found.twice_naive)); ++index) {
    const Test test(source, index);
    const Errors errors = test.errors_of(faulty);
    const double allowed =
        naive && !found.twice_naive ? 2 * test.errors_of(*naive).largest + kNaiveFloor : kInfinity;
    const bool fails_allclose = !errors.close && !found.allclose;
    if (!fails_allclose && errors.largest <= allowed) continue;
    const Errors control = test.errors_of(mended);
    if (fails_allclose && control.close) found.allclose = index + 1;
    if (errors.largest > allowed && control.largest <= allowed) found.twice_naive = index + 1;
  }
  return found;
}

}  // namespace attncheck::faults
