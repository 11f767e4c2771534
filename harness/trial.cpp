#include "harness/trial.h"

#include <rapidcheck.h>

#include "core/error.h"
#include "harness/draw.h"
#include "harness/noise.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

Contract narrowed_contract(const CaseSource& source) {
  Contract contract = source.contract;
  contract.supports = source.domain;
  return contract;
}

// The generator is called directly: rc::check would tie a case's size to how many came before it.
rc::Shrinkable<Recipe> draw(const CaseSource& source, int64_t index) {
  constexpr int kAttempts = 2000;
  const GeneratorSettings settings{narrowed_contract(source), source.size, index};
  rc::Random random(Noise(source.seed)(source.operation->name)[index].bits());
  for (int attempt = 1;; ++attempt) {
    Draw choices(random.split(), source.domain);
    Recipe recipe = source.operation->generator(choices, settings);
    if (choices.conflict().empty()) {
      return rc::shrinkable::shrinkRecur(
          std::move(recipe), [](const Recipe& larger) { return rc::seq::fromContainer(larger.shrinks()); });
    }
    if (attempt == kAttempts)
      reject("no case fits the contract and --set together: '{}' conflicts with the rest",
             choices.conflict());
  }
}

}  // namespace

Case CaseSource::generate(int64_t index) const {
  return draw(*this, index).value().build(narrowed_contract(*this));
}

std::string CaseSource::file_name(int64_t index) const {
  return fmt::format("{}-{}-{}.safetensors", operation->name, seed, index);
}

void CaseSource::expect_cases() const { draw(*this, 0); }

struct Trial::Search {
  rc::Shrinkable<Recipe> current;  // what is being examined
  rc::Seq<rc::Shrinkable<Recipe>> candidates;
  std::optional<Clock::time_point> deadline;  // set once the case has failed
};

Trial::Trial(const CaseSource& source, int64_t index, std::function<Seconds()> shrink_time)
    : source_(source),
      shrink_time_(std::move(shrink_time)),
      search_(std::make_unique<Search>(Search{draw(source, index), {}, {}})) {
  const Recipe recipe = search_->current.value();
  examination_ = std::make_unique<Examination>(recipe.build(narrowed_contract(source)), source.contract);
  Traits traits = examination_->traits();
  traits.insert(traits.end(), recipe.traits.begin(), recipe.traits.end());
  result_.features = source.domain.features_of(traits);
  result_.summary = examination_->summary();
}

Trial::~Trial() = default;

std::optional<Case> Trial::next() {
  while (examination_) {
    if (auto call = examination_->next()) return call;
    conclude();
  }
  return std::nullopt;
}

void Trial::submit(const Execution& execution) { examination_->submit(execution); }

// Records the examination that has just ended, and starts the next, if there is one.
void Trial::conclude() {
  const Verdict& verdict = examination_->verdict();
  if (search_->deadline) {
    result_.shrink_steps += verdict.fault == result_.verdict.fault ? 1 : 0;
  } else {
    result_.verdict = verdict;
    const Seconds budget = verdict.failed() ? shrink_time_() : Seconds(0);
    search_->deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(budget);
  }
  if (verdict.failed() && verdict.fault == result_.verdict.fault) {
    result_.smallest = examination_->record();
    result_.smallest_verdict = verdict;
    result_.smallest_summary = examination_->summary();
    search_->candidates = search_->current.shrinks();
  }
  examination_.reset();
  if (Clock::now() >= search_->deadline) return;
  if (auto candidate = search_->candidates.next()) {
    search_->current = *candidate;
    examination_ = std::make_unique<Examination>(search_->current.value().build(narrowed_contract(source_)),
                                                 source_.contract);
  }
}

const TrialResult& Trial::run(const Executor& execute) {
  while (const auto call = next()) submit(execute(*call));
  return result_;
}

}  // namespace attncheck
