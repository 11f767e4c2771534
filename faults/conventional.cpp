#include "faults/conventional.h"

#include <algorithm>
#include <list>

#include "core/keyed_random.h"
#include "core/parallel.h"
#include "faults/search.h"

namespace attncheck::faults {
namespace {

constexpr double kTolerance = 1e-2;
constexpr double kNaiveFloor = 1e-5;  // for cases in which the naive error is 0

CaseSource ordinary_source(const Model& model, uint64_t seed) {
  CaseSource source = source_of(model, seed);
  for (const char* setting : {"poison=stale", "strided=false", "far_offsets=false", "calls=once"})
    source.allowed.pin(setting);
  const Names& families = source.allowed.setting("family").choices;
  source.allowed.pin(contains(families, "normal") ? "family=normal" : "family=dense");
  if (source.allowed.has("cached_keys")) source.allowed.pin("cached_keys=normal");
  for (const std::string flag : {"infinite_scores", "non_finite"}) {
    if (source.allowed.has(flag)) source.allowed.pin(flag + "=false");
  }
  return source;
}

// Our generators aim coins at the boundaries.
Case with_uniform_coins(Case c, KeyedRandom random) {
  for (const auto& [name, coins] : c.inputs) {
    if (!name.ends_with("coins")) continue;
    const Tensor flat = coins.reshaped({coins.numel()});
    for (int64_t i = 0; i < flat.numel(); ++i)
      flat.write(flat.at(i), static_cast<double>(random(name)[i].below(1 << 24)) * 0x1p-24);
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
        check_(with_uniform_coins(source.generate(index), KeyedRandom(source.seed)[index]), source.contract),
        call_(check_.first_call()) {
    if (!call_) return;
    for (const auto& [name, output] : call_->outputs) {
      if (!call_->inputs.contains(name)) output.fill(0);
    }
    const auto is_choice = [](const auto& output) { return !is_real(output.second.dtype); };
    if (std::ranges::none_of(call_->outputs, is_choice))
      expected_ = defined_outputs(source.operation->reference(check_.record()));
  }

  // A write outside the outputs goes unseen, unless it ends the process.
  Errors errors_of(Backend& kernel) const {
    if (!call_) return {};
    const CallResult result = kernel.execute(*call_);
    if (result.outputs.empty()) return {!result.verdict.failed(), result.verdict.failed() ? kInfinity : 0};
    if (expected_.empty()) return {!check_.judge(result.outputs).failed()};
    Errors errors;
    for (const auto& [name, output] : defined_outputs(result.outputs)) {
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

  Tensors defined_outputs(const Tensors& outputs) const {
    return source_.operation->defined_outputs(check_.record(), source_.contract, outputs);
  }

  const CaseSource& source_;
  CaseCheck check_;
  std::optional<Call> call_;
  Tensors expected_;  // empty if the operation makes choices
};

// A fault that some rule has yet to catch.
struct Suspect {
  Suspect(const Model& given, ConventionalCatch& result) : model(given), found(result) {}

  const Model& model;
  ConventionalCatch& found;
  Backend faulty{backend_name(model, Variant::clean)};
  Backend without_fault{backend_name(model, Variant::without_fault)};

  bool is_settled() const { return found.allclose && (found.twice_naive || !has_naive_rule(model)); }

  // `allowed` is by the naive rule.
  void undergo(const Test& test, int64_t index, double allowed) {
    const Errors errors = test.errors_of(faulty);
    const bool fails_allclose = !found.allclose && !errors.close;
    const bool fails_naive = !found.twice_naive && errors.largest > allowed;
    if (!fails_allclose && !fails_naive) return;
    const Errors control = test.errors_of(without_fault);
    if (fails_allclose && control.close) found.allclose = index + 1;
    if (fails_naive && control.largest <= allowed) found.twice_naive = index + 1;
  }
};

// Faults with one operation and contract have the same cases, references and naive errors.
void test_together(std::list<Suspect>& suspects, uint64_t seed, int64_t cases) {
  const Model& first = suspects.front().model;
  const CaseSource source = ordinary_source(first, seed);
  std::optional<Backend> naive;
  if (has_naive_rule(first)) naive.emplace(backend_name(first, Variant::naive));
  for (int64_t index = 0; index < cases && !suspects.empty(); ++index) {
    const Test test(source, index);
    const double allowed = naive ? 2 * test.errors_of(*naive).largest + kNaiveFloor : kInfinity;
    for (Suspect& suspect : suspects) suspect.undergo(test, index, allowed);
    suspects.remove_if(std::mem_fn(&Suspect::is_settled));
  }
}

}  // namespace

bool has_naive_rule(const Model& model) {
  return contains({"attention", "cascade_attention", "mla_decode", "mla_prefill", "sparse_mla"}, model.op);
}

std::vector<ConventionalCatch> test_conventionally(const std::vector<Model>& models, uint64_t seed,
                                                   int64_t cases) {
  std::map<std::string, std::vector<size_t>> groups;
  for (size_t i = 0; i < models.size(); ++i) groups[models[i].op + models[i].contract].push_back(i);
  std::vector<ConventionalCatch> found(models.size());
  parallel_for(std::ssize(groups), [&](int64_t group) {
    std::list<Suspect> suspects;
    for (const size_t i : std::next(groups.begin(), group)->second)
      suspects.emplace_back(models[i], found[i]);
    test_together(suspects, seed, cases);
  });
  return found;
}

}  // namespace attncheck::faults
