// `eval`, `judge`, `replay` and `golden`: the commands that work on case files.
#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "core/error.h"
#include "harness/cli/commands.h"
#include "harness/diagnose/diagnose.h"
#include "harness/locate/locate.h"
#include "harness/ops/registry.h"
#include "harness/report/text.h"
#include "harness/run/golden.h"
#include "harness/run/kept_files.h"

namespace attncheck::cli {
namespace {

// Bad input in one file does not keep the others from being read.
class Tally {
 public:
  void for_each(const std::vector<Path>& paths,
                const std::function<Outcome(const Path&, const Case&)>& action) {
    for (const Path& given : paths) {
      attempt([&] {
        for (const Path& path : find_cases(given)) {
          attempt([&] {
            const Case c = load_case(path);
            ++counts_[static_cast<size_t>(in_context(path.string(), [&] { return action(path, c); }))];
          });
        }
      });
    }
  }

  int64_t count(Outcome outcome) const { return counts_[static_cast<size_t>(outcome)]; }

  // Of a case that counts neither for a decision nor against one.
  void set_aside(Outcome outcome) { ++set_aside_[static_cast<size_t>(outcome)]; }

  void add_unemulated() { ++unemulated_; }

  // The user asked about each of these cases, so one that is weak or skipped leaves the question open.
  int status_of_each() const {
    for (const auto& [outcome, word] : {std::pair{Outcome::weak, "weak"}, {Outcome::skip, "skipped"}}) {
      if (count(outcome) > 0)
        return finish(fmt::format("{} {}", count_of(count(outcome), "case is", "cases are"), word));
    }
    return finish("");
  }

  // As for a run.
  int status_of_most() const {
    const auto counted = [&](Outcome outcome) {
      return count(outcome) - set_aside_[static_cast<size_t>(outcome)];
    };
    if (unemulated_ > 0) return finish("the emulator could not run " + count_of(unemulated_, "case"));
    if (count(Outcome::pass) + count(Outcome::weak) == 0) return finish("every case was skipped");
    return finish(why_undecided(counted(Outcome::pass), count(Outcome::weak), counted(Outcome::skip)));
  }

  bool rejected() const { return rejected_; }

 private:
  int finish(const std::string& undecided) const {
    const int64_t total =
        count(Outcome::pass) + count(Outcome::fail) + count(Outcome::weak) + count(Outcome::skip);
    if (total > 1) {
      fmt::print("{} passed, {} failed, {} weak, {} skipped\n", count(Outcome::pass), count(Outcome::fail),
                 count(Outcome::weak), count(Outcome::skip));
    }
    return rejected_ ? kBadInput : exit_status(count(Outcome::fail), undecided);
  }

  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const BadInput& error) {
      complain(error.what());
      rejected_ = true;
    }
  }

  std::array<int64_t, 4> counts_{};
  std::array<int64_t, 4> set_aside_{};
  int64_t unemulated_ = 0;
  bool rejected_ = false;
};

Outcome show(const Path& path, const std::string& summary, const Verdict& verdict,
             const Diagnosis& diagnosis = {}) {
  fmt::print("{}", verdict_text(path.string(), summary, verdict, diagnosis));
  std::fflush(stdout);
  return verdict.outcome;
}

// `import` sets a call aside if it fails, but may have had other arguments than its dump shows.
int64_t name_unsure_cases(const std::vector<Path>& given) {
  int64_t count = 0;
  for (const Path& folder : given) {
    if (!is_directory(folder)) continue;
    for (const Path& path : files_under(folder, ".unsure")) {
      fmt::print("unsure  {} fails, but its dump may misdescribe it; judge it by name to see how\n",
                 printable(path.string()));
      ++count;
    }
  }
  return count;
}

// Under --contract, or else the file's own.
Contract contract_for(const Case& c, const FileOptions& options) {
  return operation_named(c.op).contract(options.contract.empty() ? c.contract : options.contract);
}

// Under the backend's own contract, unless the options name another. The file is checked before the backend
// is opened, so that bad input is named at once and on any machine.
class BackendRunner {
 public:
  explicit BackendRunner(const FileOptions& options) : options_(options) {}

  Backend& backend() {
    if (backend_) return *backend_;
    const Emulation& emulation = options_.emulation;
    backend_.emplace(options_.backend.empty() ? Backend::best_available(emulation) : options_.backend,
                     emulation);
    if (options_.timeout) backend_->set_timeout(*options_.timeout);
    if (emulation) fmt::print("{}: {}\n", printable(backend_->name()), backend_->description());
    return *backend_;
  }

  KernelFn kernel() {
    return excusing_races(backend().kernel_fn(), options_.known_failures, backend().name());
  }

  CaseCheck run(const Case& c) {
    CaseCheck check(c, contract_for(c, options_));
    const std::optional<std::string> own = backend().contract(c.op);
    if (own && options_.contract.empty() && !options_.saved_contract)
      check = {c, operation_named(c.op).contract(*own)};
    check.run(own ? kernel() : [&](const Call& /*call*/) {
      return CallResult{Verdict::skipped("the backend does not have " + c.op), {}};
    });
    return check;
  }

 private:
  const FileOptions& options_;
  std::optional<Backend> backend_;
};

// Generated cases serve for comparison.
std::vector<SuspectLine> locate_saved(const CaseCheck& check, const Emulation& emulation,
                                      const KernelFn& kernel) {
  std::optional<CaseSource> source;
  const CaseList others = [&](int64_t n) {
    const ContractOf contract_of = [&](const std::string& /*op*/) { return check.contract().to_json(); };
    if (!source)
      source =
          select_operations({.ops = {check.record().op}, .emulation = emulation}, contract_of).sources.at(0);
    return source->generate(n);
  };
  return locate(check.record(), {.others = others}, check.contract(), kernel, kDiagnosisTime);
}

Tensors checked_reference(const Case& c) {
  const Operation& operation = operation_named(c.op);
  operation.validate(c, operation.contract(c.contract));
  return operation.reference(c);
}

// A file's own expected.* may have come from another implementation.
void expect_agreement(const Tensors& stored, const Tensors& fresh) {
  Tensors same_names = fresh;
  std::erase_if(same_names, [&](const auto& output) { return !stored.contains(output.first); });
  if (const Names differences = golden_differences(stored, same_names); !differences.empty()) {
    reject("-o would overwrite other answers: {}; give another path, or use `attncheck golden update`",
           differences[0]);
  }
}

// A check records the contract that it ran under, and the inputs that the kernel was given.
void expect_only_additions(const Case& stored, const CaseCheck& check) {
  const Case& record = check.record();
  const Contract own =
      operation_named(stored.op).contract(stored.contract).for_case(check.info().setting_values);
  if (!stored.contract.empty() && own.to_json() != record.contract)
    reject("-o would overwrite the file's contract; give another path, or --saved-contract");
  for (const auto& [name, tensor] : stored.inputs) {
    if (first_difference(tensor, record.inputs.at(name)) >= 0)
      reject("-o would overwrite poison in {} that the contract rules out; give another path", name);
  }
}

std::vector<Path> golden_paths(const FileOptions& options) {
  return options.files.empty()
             ? std::vector{std::filesystem::weakly_canonical(installation() / "share" / "golden")}
             : options.files;
}

// Why the contract is not one for this operation, or empty.
std::string misfit(const Operation& operation, const std::string& contract) {
  try {
    operation.contract(contract);
    return "";
  } catch (const BadInput& error) {
    return error.what();
  }
}

void show_differences(std::string_view heading, const Path& path, const Names& differences) {
  fmt::print("{}  {}\n", heading, printable(path.string()));
  for (const std::string& line : differences) fmt::print("  {}\n", printable(line));
}

}  // namespace

// In place, it only adds to the file.
int eval(const FileOptions& options) {
  const Path& path = options.files.at(0);
  Case c = load_case(path);
  expect_writable(options.output);
  std::error_code absent;
  const bool in_place = equivalent(path, weakly_canonical(absolute(options.output)), absent);
  if (!in_place) {
    expect_nothing_lost(
        options.output, Writer::eval, "-o",
        {{"the contract", options.contract_file}, {"the backend", backend_file(options.backend)}});
  } else if (!options.backend.empty() && (!c.actual.empty() || is_reproducer(c))) {
    reject("-o would overwrite {}, {}; give another path",
           is_reproducer(c) ? "a reproducer" : "a kernel's recorded output", options.output.string());
  }
  const Outcome outcome = in_context(path.string(), [&] {
    if (options.backend.empty()) {
      const Tensors fresh = checked_reference(c);
      if (in_place) expect_agreement(c.expected, fresh);
      c.expected = fresh;
      return Outcome::pass;
    }
    const CaseCheck check = BackendRunner(options).run(c);
    const Verdict& verdict = check.verdict();
    if (verdict.cannot_emulate) throw CannotEmulate(verdict.detail);
    if (verdict.outcome == Outcome::skip) reject("{}", verdict.detail);
    if (in_place) expect_only_additions(c, check);
    c = check.record();
    return verdict.outcome == Outcome::pass ? Outcome::pass : show(path, check.summary(), verdict);
  });
  if (!in_place) mark_as_result_of(Writer::eval, c);
  if (in_place && !options.backend.empty()) remove_mark(c);  // whoever wrote it did not write these outputs
  if (outcome != Outcome::fail || !c.actual.empty()) save_case(c, options.output);
  return exit_status(outcome == Outcome::fail ? 1 : 0, outcome == Outcome::weak ? "the case is weak" : "");
}

int judge(const FileOptions& options) {
  Tally tally;
  tally.for_each(options.files, [&](const Path& path, const Case& c) {
    const Contract contract = contract_for(c, options);
    expect_outputs(c.actual, operation_named(c.op).outputs(c, contract));  // before any long scan
    const CaseCheck check(c, contract);
    const Verdict verdict = check.judge(c.actual);
    return show(path, check.summary(), verdict, diagnose(check, verdict));
  });
  const int64_t unsure = name_unsure_cases(options.files);
  const int status = tally.status_of_each();
  if (status != kRight || unsure == 0) return status;
  return exit_status(0, count_of(unsure, "imported call is", "imported calls are") + " not judged");
}

int replay(const FileOptions& options) {
  BackendRunner runner(options);
  bool has_located = false;
  Tally tally;
  tally.for_each(options.files, [&](const Path& path, const Case& c) {
    const CaseCheck check = runner.run(c);
    Diagnosis diagnosis = diagnose(check, check.verdict(), runner.kernel());
    if (options.emulation && can_locate(check.verdict()) && !std::exchange(has_located, true))
      diagnosis.where = locate_saved(check, options.emulation, runner.kernel());
    return show(path, check.summary(), check.verdict(), diagnosis);
  });
  return tally.status_of_each();
}

int golden_check(const FileOptions& options) {
  BackendRunner runner(options);
  if (!options.backend.empty()) runner.backend();
  const bool fits_some = std::ranges::any_of(
      operations(), [&](const Operation& operation) { return misfit(operation, options.contract).empty(); });
  Tally tally;
  tally.for_each(golden_paths(options), [&](const Path& path, const Case& c) {
    const Tensors fresh = checked_reference(c);
    if (c.expected.empty()) reject("it has no expected.* tensors; `attncheck golden update` adds them");
    if (const Names differences = golden_differences(c.expected, fresh); !differences.empty()) {
      show_differences("FAIL", path, differences);
      return Outcome::fail;
    }
    if (options.backend.empty()) return Outcome::pass;
    if (const std::string reason = misfit(operation_named(c.op), options.contract);
        fits_some && !reason.empty()) {
      tally.set_aside(Outcome::skip);
      return show(path, c.op, Verdict::skipped("--contract is for other operations: " + reason));
    }
    const CaseCheck check = runner.run(c);
    const Verdict& verdict = check.verdict();
    if (verdict.cannot_emulate) tally.add_unemulated();
    // Stored cases are for every kernel, so those that this one never promised do not count against it.
    if (check.is_empty() || !runner.backend().contract(c.op) || !check.unsupported().empty())
      tally.set_aside(verdict.outcome);
    return verdict.outcome == Outcome::pass ? Outcome::pass : show(path, check.summary(), verdict);
  });
  return tally.status_of_most();
}

int golden_update(const FileOptions& options) {
  Tally tally;
  int64_t updated = 0;
  tally.for_each(golden_paths(options), [&](const Path& path, Case c) {
    const Tensors fresh = checked_reference(c);
    const Names differences = golden_differences(c.expected, fresh);
    if (differences.empty()) return Outcome::pass;
    c.expected = fresh;
    save_case(c, path);
    show_differences("updated", path, differences);
    ++updated;
    return Outcome::pass;
  });
  fmt::print("{} updated, {} unchanged\n", updated, tally.count(Outcome::pass) - updated);
  return tally.rejected() ? kBadInput : kRight;
}

}  // namespace attncheck::cli
