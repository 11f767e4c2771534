// Runs a law as a RapidCheck property. GoogleTest's failures inside the law are intercepted, so that only the
// one on the smallest case is reported.
#include <gtest/gtest-spi.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdio>
#include <set>
#include <typeinfo>

#include "core/error.h"
#include "harness/report/text.h"
#include "harness/run/kept_files.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

struct LawFailure {
  std::string site;  // the assertion's file and line, or the exception's type
  std::string text;
};

// The failed assertions in their order, and then the exception if there was one.
std::vector<LawFailure> failures_of(const std::function<void()>& law) {
  using Reporter = ::testing::ScopedFakeTestPartResultReporter;
  ::testing::TestPartResultArray results;
  std::optional<LawFailure> thrown;
  try {
    const Reporter intercept(Reporter::INTERCEPT_ALL_THREADS, &results);
    law();
  } catch (const std::exception& error) {
    thrown = {typeid(error).name(), fmt::format("The law threw: {}", error.what())};
  } catch (...) {
    thrown = {"unknown", "The law threw something that is not a std::exception."};
  }
  std::vector<LawFailure> failures;
  for (int i = 0; i < results.size(); ++i) {
    const ::testing::TestPartResult& result = results.GetTestPartResult(i);
    if (!result.failed()) continue;
    const char* file = result.file_name();
    const std::string site = fmt::format("{}:{}", file != nullptr ? file : "unknown", result.line_number());
    failures.push_back({site, fmt::format("{}: {}", site, result.message())});
  }
  if (thrown) failures.push_back(*thrown);
  return failures;
}

// The settings to which the case gives a value that the source rules out, or none although they are pinned.
// Even a drawn case may have some: with strided=true, it can be too small to show a stride.
std::set<std::string> unmet_settings(const CaseSource& source, const AnySpec& spec, const CaseCheck& check) {
  SettingValues values = check.setting_values();
  values.insert(values.end(), spec.setting_values.begin(), spec.setting_values.end());
  std::set<std::string> unmet;
  for (const Setting& setting : source.operation->schema.settings) {
    if (source.allowed.is_pinned(setting.name)) unmet.insert(setting.name);
  }
  for (const auto& [name, value] : values) unmet.erase(name);
  for (const auto& [name, value] : values) {
    if (!source.allowed.allows(name, value)) unmet.insert(name);
  }
  return unmet;
}

struct Counterexample {
  AnySpec spec;
  std::string summary;
  LawFailure failure;
};

// The body of the property. RapidCheck calls it on drawn cases until one fails, and then on shrinks.
class LawProperty {
 public:
  LawProperty(const CaseSource& source, const IndexedLaw& law, Seconds shrink_time)
      : source_(source), law_(law), shrink_time_(shrink_time) {}

  void check(int64_t index, const AnySpec& spec) {
    if (drawn_) {
      check_shrink(index, spec);
    } else {
      check_drawn(index, spec);
    }
  }

  // Both are empty until the law breaks.
  const std::optional<Counterexample>& drawn() const { return drawn_; }
  const std::optional<Counterexample>& smallest() const { return smallest_; }
  bool ran_out_of_time() const { return ran_out_of_time_; }

 private:
  void check_drawn(int64_t index, const AnySpec& spec) {
    const Case c = source_.build(spec);
    const CaseCheck check(c, source_.contract);
    unmet_by_drawn_ = unmet_settings(source_, spec, check);
    const std::string summary = check.summary();
    const std::vector<LawFailure> failures = failures_of([&] { law_(c, index); });
    if (failures.empty()) return;

    smallest_ = drawn_ = Counterexample{spec, summary, failures.front()};
    broke_at_ = std::chrono::steady_clock::now();
    // Printed now, in case a shrink crashes the process.
    fmt::print("Shrinking case {} of seed {}, which breaks the law.\n", index, source_.seed);
    std::fflush(stdout);
    RC_FAIL(smallest_->failure.text);
  }

  // A shrink must fail where the drawn case did, or the report could drift to another bug.
  void check_shrink(int64_t index, const AnySpec& spec) {
    ran_out_of_time_ = std::chrono::steady_clock::now() - broke_at_ >= shrink_time_;
    if (ran_out_of_time_) RC_DISCARD("no time is left");
    const Case c = source_.build(spec);
    const CaseCheck check(c, source_.contract);
    if (!check.unsupported().empty()) RC_DISCARD("outside the contract");
    if (!std::ranges::includes(unmet_by_drawn_, unmet_settings(source_, spec, check)))
      RC_DISCARD("outside the law's settings");
    const std::string summary = check.summary();
    const std::vector<LawFailure> failures = failures_of([&] { law_(c, index); });
    const auto same = std::ranges::find(failures, drawn_->failure.site, &LawFailure::site);
    if (same == failures.end()) return;

    smallest_ = Counterexample{spec, summary, *same};
    RC_FAIL(same->text);
  }

  const CaseSource& source_;
  const IndexedLaw& law_;
  Seconds shrink_time_;
  std::optional<Counterexample> drawn_;
  std::optional<Counterexample> smallest_;
  std::set<std::string> unmet_by_drawn_;
  std::chrono::steady_clock::time_point broke_at_;
  bool ran_out_of_time_ = false;
};

// RapidCheck's sizes count from 0 to `count` - 1 here, and serve as indices. The random bits are the
// source's, so case `index` is the one that `attncheck gen` writes for the same seed and settings.
rc::detail::TestResult run_property(const CaseSource& source, int count, LawProperty& property) {
  const rc::Gen<std::pair<int, AnySpec>> indexed_specs = [&](const rc::Random& /*random*/, int index) {
    return rc::shrinkable::map(source.draw(index),
                               [index](AnySpec&& spec) { return std::pair(index, std::move(spec)); });
  };
  const auto testable = [&] {
    const auto [index, spec] = *indexed_specs;
    property.check(index, spec);
  };
  const rc::detail::TestParams params{.seed = source.seed, .maxSuccess = count, .maxSize = count - 1};
  rc::detail::TestListenerAdapter silent;
  return rc::detail::checkProperty(rc::detail::toProperty(testable), {}, params, silent, {});
}

std::string test_name() {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  return fmt::format("{}.{}", test.test_suite_name(), test.name());
}

// The program, and its subject if it has one.
Names own_arguments() {
  Names words = ::testing::internal::GetArgvs();
  std::erase_if(words, [](const std::string& word) { return word.starts_with("--gtest_"); });
  return words;
}

std::string repeat_command() {
  Names words = own_arguments();
  words.push_back("--gtest_filter=" + test_name());
  return fmt::format("ATTNCHECK_SEED={} {}{}", seed(), is_long_run() ? "ATTNCHECK_LONG=1 " : "",
                     shell_command(words));
}

// Gives the path, or why there is none. The folder names the subject and the test, which may run side by
// side.
std::string save_counterexample(const CaseSource& source, int64_t index, const AnySpec& spec,
                                const std::filesystem::path& out) {
  Names words = own_arguments();
  words.erase(words.begin());
  words.push_back(test_name());
  std::string folder = join(words, "-");
  std::ranges::replace_if(folder, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; }, '-');
  try {
    const std::filesystem::path path = std::filesystem::absolute(out / folder / source.file_name(index));
    // Built afresh, because a law may write to its case's tensors.
    return save_reproducer(CaseCheck(source.build(spec), source.contract).record(), path).string();
  } catch (const std::exception& error) {
    return fmt::format("nothing: {}", error.what());
  }
}

std::string broken_law_text(const CaseSource& source, const LawProperty& property,
                            const rc::detail::FailureResult& result, const LawOptions& options) {
  const int64_t index = result.numSuccess;
  std::string text =
      fmt::format("Case {} of seed {} of {} breaks the law.\n", index, source.seed, source.operation->name);
  if (!property.smallest()) return text + result.description + "\n" + detail_line("repeat", repeat_command());
  const Counterexample& smallest = *property.smallest();
  const std::string steps = count_of(std::ssize(result.reproduce.shrinkPath), "step") +
                            (property.ran_out_of_time() ? ", until the time was up" : "");
  text += detail_line("drawn", property.drawn()->summary);
  text += detail_line("shrunk", fmt::format("{} ({})", smallest.summary, steps));
  text += detail_line("saved", save_counterexample(source, index, smallest.spec, options.out));
  text += detail_line("repeat", repeat_command());
  return text + "On the shrunk case:\n" + smallest.failure.text;
}

}  // namespace

void for_cases(const CaseSource& source, int64_t count, const IndexedLaw& law, const LawOptions& options) {
  if (::testing::Test::HasFailure()) return;
  LawProperty property(source, law, options.shrink_time);
  const rc::detail::TestResult result = run_property(source, static_cast<int>(cases(count)), property);
  if (result.is<rc::detail::FailureResult>()) {
    ADD_FAILURE() << broken_law_text(source, property, result.get<rc::detail::FailureResult>(), options);
  } else if (!result.is<rc::detail::SuccessResult>()) {
    ADD_FAILURE() << "RapidCheck could not check the law: " << result;
  }
}

void for_cases(const CaseSource& source, int64_t count, const Law& law, const LawOptions& options) {
  for_cases(source, count, [&](const Case& c, int64_t /*index*/) { law(c); }, options);
}

}  // namespace attncheck::testing
