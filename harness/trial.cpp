#include "harness/trial.h"

#include <rapidcheck.h>

#include "core/error.h"
#include "harness/diagnosis/near_misses.h"
#include "harness/diagnosis/pulled.h"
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
  int64_t index;
  rc::Shrinkable<Recipe> current;  // what is being examined
  Traits traits;                   // of that
  rc::Seq<rc::Shrinkable<Recipe>> candidates;
  Seconds budget{};
  std::optional<Clock::time_point> deadline;  // set once the case has failed

  // For the diagnosis.
  std::optional<Witness> unshrunk;
  Traits smallest;
  std::vector<Traits> passing;  // simpler than the smallest
};

Trial::Trial(const CaseSource& source, int64_t index, std::function<Seconds()> shrink_time)
    : source_(source),
      shrink_time_(std::move(shrink_time)),
      search_(std::make_unique<Search>(Search{index, draw(source, index)})) {
  examine_current();
  result_.traits = search_->traits;
  result_.features = source.domain.features_of(result_.traits);
  result_.summary = examination_->summary();
}

Trial::~Trial() = default;

void Trial::examine_current() {
  const Recipe recipe = search_->current.value();
  examination_ = std::make_unique<Examination>(recipe.build(narrowed_contract(source_)), source_.contract);
  search_->traits = examination_->traits();
  search_->traits.insert(search_->traits.end(), recipe.traits.begin(), recipe.traits.end());
}

std::optional<Case> Trial::next() {
  while (examination_) {
    if (auto call = examination_->next()) return call;
    conclude();
    if (!examination_) start_diagnosis();
  }
  if (diagnosis_) {
    try {
      if (auto call = diagnosis_->next()) return call;
      result_.diagnosis = diagnosis_->result();
    } catch (const std::exception& error) {  // in building an experiment's call; the failure stands
      result_.diagnosis = {.pattern = fmt::format("the diagnosis broke off: {}", error.what())};
    }
    diagnosis_.reset();
  }
  return std::nullopt;
}

void Trial::submit(const Execution& execution) {
  if (diagnosis_) {
    diagnosis_->submit(execution);
  } else {
    examination_->submit(execution);
  }
}

const Case& Trial::current() const { return diagnosis_ ? diagnosis_->current() : examination_->record(); }

// Records the examination that has just ended, and starts the next, if there is one.
void Trial::conclude() {
  const Verdict& verdict = examination_->verdict();
  if (!search_->deadline) {
    result_.verdict = verdict;
    search_->budget = verdict.failed() ? shrink_time_() : Seconds(0);
    search_->deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(search_->budget);
  } else if (verdict.fault == result_.verdict.fault && result_.shrink_steps++ == 0) {
    search_->unshrunk = {result_.smallest, result_.verdict};
  }
  if (verdict.failed() && verdict.fault == result_.verdict.fault) {
    result_.smallest = examination_->record();
    result_.smallest_verdict = verdict;
    result_.smallest_summary = examination_->summary();
    search_->candidates = search_->current.shrinks();
    search_->smallest = search_->traits;
    search_->passing.clear();
  }
  if (verdict.outcome == Outcome::pass) search_->passing.push_back(search_->traits);
  examination_.reset();
  if (Clock::now() >= search_->deadline) return;
  if (auto candidate = search_->candidates.next()) {
    search_->current = *candidate;
    examine_current();
  }
}

void Trial::start_diagnosis() {
  if (search_->budget == Seconds(0)) return;
  const auto other_case = [&source = source_, index = search_->index](int64_t n) {
    return source.generate(index + 1 + n);
  };
  diagnosis_ = std::make_unique<PulledDiagnosis>(Failure{{result_.smallest, result_.smallest_verdict},
                                                         std::move(search_->unshrunk),
                                                         other_case,
                                                         near_misses(search_->smallest, search_->passing)},
                                                 search_->budget);
}

const TrialResult& Trial::run(const Executor& execute) {
  while (const auto call = next()) {
    try {
      submit(execute(*call));
    } catch (const std::exception&) {
      if (!diagnosis_) throw;
      diagnosis_.reset();  // the failure stands without it
    }
  }
  return result_;
}

}  // namespace attncheck
