// `faults`: what the harness catches and names, and that it spares right kernels.
#include <cstdio>
#include <mutex>

#include "core/error.h"
#include "core/parallel.h"
#include "faults/conventional.h"
#include "faults/search.h"
#include "harness/cli/commands.h"
#include "harness/report/text.h"

namespace attncheck::cli {
namespace {

using faults::kLeastPercent;
using faults::kMostCases;
using faults::kRunCases;
using faults::Model;

// Long enough that a busy machine gets the same results.
constexpr Seconds kShrinkTime{120};

std::vector<Model> chosen(std::vector<Model> models, const std::string& filter) {
  std::erase_if(models, [&](const Model& model) { return model.name.find(filter) == std::string::npos; });
  if (models.empty()) reject("--only is '{}', which is part of no name", filter);
  return models;
}

// Works on several models at once, and prints each one's text in their order.
void print_each(int64_t count, const std::function<std::string(int64_t)>& text_of) {
  std::vector<std::optional<std::string>> texts(count);
  int64_t printed = 0;
  std::mutex mutex;
  parallel_for(count, [&](int64_t i) {
    std::string text = text_of(i);
    const std::lock_guard lock(mutex);
    texts[i] = std::move(text);
    for (; printed < count && texts[printed]; ++printed) fmt::print("{}", *texts[printed]);
    std::fflush(stdout);
  });
}

std::string rerun_line(const Model& model, uint64_t seed, int64_t cases) {
  return detail_line("rerun",
                     shell_command({"attncheck", "run", "--backend", faults::backend_name(model), "--seed",
                                    std::to_string(seed), "--cases", std::to_string(cases)}));
}

struct Finding {
  const Model* model = nullptr;
  std::optional<int64_t> cases;  // that were needed
  int64_t numbers = 0;           // in the inputs of the shrunk case
  std::string cause;
  faults::ConventionalCatch conventional;

  bool is_named_rightly() const { return contains(model->causes, cause); }
};

Finding examine(const Model& model, uint64_t seed, int64_t cases,
                const faults::ConventionalCatch& conventional) {
  const SearchResult search = find_failure(
      faults::source_of(model, seed), Backend(faults::backend_name(model)).kernel_fn(), cases, kShrinkTime);
  Finding finding{.model = &model, .conventional = conventional};
  if (!search.failure) return finding;
  finding.cases = search.cases;
  finding.cause = search.failure->diagnosis.cause;
  for (const auto& input : search.failure->smallest.inputs) finding.numbers += input.second.numel();
  return finding;
}

std::string fault_row(const Names& cells) {
  return fmt::format("{:<28} {:<17} {:>6} {:>9}  {:<26} {:>8} {:>8}\n", cells[0], cells[1], cells[2],
                     cells[3], cells[4], cells[5], cells[6]);
}

std::string text_of(const Finding& f) {
  const auto needed = [](std::optional<int64_t> cases, const char* otherwise) {
    return cases ? std::to_string(*cases) : otherwise;
  };
  const std::string diagnosis = f.cause.empty() ? "-" : f.cause + (f.is_named_rightly() ? "" : " (WRONG)");
  return fault_row({f.model->name, f.model->op, needed(f.cases, "MISSED"),
                    f.cases ? std::to_string(f.numbers) : "-", diagnosis,
                    needed(f.conventional.allclose, "missed"),
                    needed(f.conventional.twice_naive, faults::has_naive_rule(*f.model) ? "missed" : "-")});
}

struct Totals {
  int64_t faults = 0, in_a_run = 0, caught = 0, right = 0, wrong = 0;
  int64_t allclose = 0, naive_applies = 0, twice_naive = 0, either = 0;

  void add(const Finding& f) {
    const auto count = [](int64_t& total, bool counts) { total += counts ? 1 : 0; };
    ++faults;
    count(in_a_run, f.cases && *f.cases <= kRunCases);
    count(caught, f.cases.has_value());
    count(right, f.is_named_rightly());
    count(wrong, !f.cause.empty() && !f.is_named_rightly());
    count(allclose, f.conventional.allclose.has_value());
    count(naive_applies, faults::has_naive_rule(*f.model));
    count(twice_naive, f.conventional.twice_naive.has_value());
    count(either, f.conventional.allclose || f.conventional.twice_naive);
  }

  void print(std::string_view title) const {
    fmt::print("{:<10} {:>6} {:>8} {:>8} {:>8} {:>8} {:>9} {:>9} {:>7}\n", title, faults, in_a_run, caught,
               right, wrong, allclose, fmt::format("{} of {}", twice_naive, naive_applies), either);
  }
};

Totals print_totals(const std::vector<Finding>& findings, int64_t cases) {
  fmt::print("\n{:<10} {:>6} {:>8} {:>8} {:>8} {:>8} {:>9} {:>9} {:>7}\n", "kind", "faults",
             fmt::format("in {}", std::min(cases, kRunCases)), fmt::format("in {}", cases), "named",
             "misnamed", "allclose", "2x naive", "either");
  Totals all;
  std::map<faults::Kind, Totals> kinds;
  for (const Finding& finding : findings) {
    all.add(finding);
    kinds[finding.model->kind].add(finding);
  }
  for (const auto& [kind, totals] : kinds) totals.print(faults::kKindNames[static_cast<size_t>(kind)]);
  all.print("all");
  return all;
}

int check_planted(const FaultOptions& options) {
  const std::vector<Model> models = chosen(faults::planted_faults(), options.only);
  const int64_t cases = options.cases.value_or(kMostCases);
  fmt::print("{}, seed {}. The last two columns are the cases that conventional tests need, of {}.\n\n{}",
             count_of(std::ssize(models), "planted fault"), options.seed, std::min(cases, kRunCases),
             fault_row({"fault", "operation", "cases", "shrunk to", "diagnosis", "allclose", "2x naive"}));
  std::fflush(stdout);
  const auto conventional = faults::test_conventionally(models, options.seed, std::min(cases, kRunCases));
  std::vector<Finding> findings(models.size());
  print_each(std::ssize(models), [&](int64_t i) {
    return text_of(findings[i] = examine(models[i], options.seed, cases, conventional[i]));
  });
  const Totals all = print_totals(findings, cases);
  if (options.only.empty()) {
    fmt::print("\nNot modelled, and would be missed:\n");
    for (const auto& [name, reason] : faults::unmodelled_faults()) fmt::print("  {}: {}\n", name, reason);
  }
  if (all.caught == all.faults && 100 * all.in_a_run >= kLeastPercent * all.faults) return kRight;
  fmt::print("\nFAIL  {}% must be caught within {} cases, and all within {}\n", kLeastPercent,
             std::min(cases, kRunCases), cases);
  return kWrong;
}

int check_correct(const FaultOptions& options) {
  const std::vector<Model> models = chosen(faults::correct_kernels(), options.only);
  fmt::print("{}, seed {}\n\n{:<28} {:<17} {:>6} {:>6}  {}\n", count_of(std::ssize(models), "correct kernel"),
             options.seed, "kernel", "operation", "cases", "passed", "share of bound");
  std::vector<SearchResult> searches(models.size());
  print_each(std::ssize(models), [&](int64_t i) {
    const Model& model = models[i];
    const uint64_t seed = faults::own_seed(model, options.seed);
    const SearchResult& search = searches[i] =
        find_failure(faults::source_of(model, seed), Backend(faults::backend_name(model)).kernel_fn(),
                     options.cases.value_or(kRunCases), Seconds(10));
    const std::string row =
        fmt::format("{:<28} {:<17} {:>6} {:>6}  ", model.name, model.op, search.cases, search.passed);
    if (!search.failure) return row + (search.share > 0 ? fmt::format("{:.3f}\n", search.share) : "-\n");
    return row + "FALSE ALARM\n" + detail_line("case", search.failure->smallest_summary) +
           detail_line(label_of(search.failure->verdict.kind), search.failure->smallest_verdict.detail) +
           rerun_line(model, seed, search.cases);
  });
  int64_t cases = 0, passed = 0, alarms = 0;
  for (const SearchResult& search : searches) {
    cases += search.cases;
    passed += search.passed;
    alarms += search.failure ? 1 : 0;
  }
  fmt::print("\n{}: {} passed, {} weak or skipped, {}\n", count_of(cases, "case"), passed,
             cases - passed - alarms, count_of(alarms, "false alarm"));
  return exit_status(alarms, passed > 0 && 2 * passed >= cases ? "" : "most cases were weak or skipped");
}

}  // namespace

int check_faults(const FaultOptions& options) {
  return options.correct ? check_correct(options) : check_planted(options);
}

}  // namespace attncheck::cli
