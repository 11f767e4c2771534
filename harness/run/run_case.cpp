#include "harness/run/run_case.h"

#include <rapidcheck.h>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/diagnose/passing_neighbours.h"
#include "harness/diagnose/pulled.h"
#include "harness/generate/draw.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

Contract narrowed_contract(const CaseSource& source) {
  Contract contract = source.contract;
  contract.supports = source.allowed;
  return contract;
}

// The generator is called directly: rc::check would tie a case's size to how many came before it.
rc::Shrinkable<AnySpec> draw(const CaseSource& source, int64_t index) {
  constexpr int kAttempts = 2000;
  const DrawContext settings{narrowed_contract(source), source.size, index};
  rc::Random random(KeyedRandom(source.seed)(source.operation->name)[index].bits());
  for (int attempt = 1;; ++attempt) {
    Draw choices(random.split(), source.allowed);
    AnySpec spec = source.operation->generator(choices, settings);
    if (choices.conflict().empty()) {
      return rc::shrinkable::shrinkRecur(
          std::move(spec), [](const AnySpec& larger) { return rc::seq::fromContainer(larger.shrinks()); });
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
  rc::Shrinkable<AnySpec> current;  // what is being examined
  SettingValues setting_values;     // of that
  rc::Seq<rc::Shrinkable<AnySpec>> candidates;
  Seconds budget{};
  std::optional<Clock::time_point> deadline;  // set once the case has failed

  // For the diagnosis.
  std::optional<JudgedCase> unshrunk;
  SettingValues smallest;
  std::vector<SettingValues> passing;  // simpler than the smallest
};

Trial::Trial(const CaseSource& source, int64_t index, std::function<Seconds()> shrink_time)
    : source_(source),
      shrink_time_(std::move(shrink_time)),
      search_(std::make_unique<Search>(Search{index, draw(source, index)})) {
  examine_current();
  result_.setting_values = search_->setting_values;
  result_.features = source.allowed.features_of(result_.setting_values);
  result_.summary = check_->summary();
}

Trial::~Trial() = default;

void Trial::examine_current() {
  const AnySpec spec = search_->current.value();
  check_ = std::make_unique<CaseCheck>(spec.build(narrowed_contract(source_)), source_.contract);
  search_->setting_values = check_->setting_values();
  search_->setting_values.insert(search_->setting_values.end(), spec.setting_values.begin(),
                                 spec.setting_values.end());
}

std::optional<Case> Trial::next() {
  while (check_) {
    if (auto call = check_->next()) return call;
    conclude();
    if (!check_) start_diagnosis();
  }
  if (diagnosis_) {
    try {
      if (auto call = diagnosis_->next()) return call;
      result_.diagnosis = diagnosis_->result();
    } catch (const std::exception& error) {  // in building an experiment's call; the failure stands
      result_.diagnosis = {.unsure = fmt::format("the diagnosis broke off: {}", error.what())};
    }
    diagnosis_.reset();
  }
  return std::nullopt;
}

void Trial::submit(const CallResult& call_result) {
  if (diagnosis_) {
    diagnosis_->submit(call_result);
  } else {
    check_->submit(call_result);
  }
}

const Case& Trial::current() const { return diagnosis_ ? diagnosis_->current() : check_->record(); }

// Records the examination that has just ended, and starts the next, if there is one.
void Trial::conclude() {
  const Verdict& verdict = check_->verdict();
  if (!search_->deadline) {
    result_.verdict = verdict;
    search_->budget = verdict.failed() ? shrink_time_() : Seconds(0);
    search_->deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(search_->budget);
  } else if (verdict.kind == result_.verdict.kind && result_.shrink_steps++ == 0) {
    search_->unshrunk = {result_.smallest, result_.verdict};
  }
  if (verdict.failed() && verdict.kind == result_.verdict.kind) {
    result_.smallest = check_->record();
    result_.smallest_verdict = verdict;
    result_.smallest_summary = check_->summary();
    search_->candidates = search_->current.shrinks();
    search_->smallest = search_->setting_values;
    search_->passing.clear();
  }
  if (verdict.outcome == Outcome::pass) search_->passing.push_back(search_->setting_values);
  check_.reset();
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
  diagnosis_ =
      std::make_unique<PulledDiagnosis>(Failure{{result_.smallest, result_.smallest_verdict},
                                                std::move(search_->unshrunk),
                                                other_case,
                                                passing_neighbours(search_->smallest, search_->passing)},
                                        search_->budget);
}

const CaseResult& Trial::run(const KernelFn& execute) {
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
