// The command line's grammar; docs/guide/command-line.md is the reference.
#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>

#include "core/error.h"
#include "core/number_text.h"
#include "harness/backend/termination.h"
#include "harness/cli/commands.h"
#include "harness/cli/typed_words.h"

namespace attncheck::cli {
namespace {

constexpr double kMostSeconds = 1e7;
constexpr const char* kBackendHelp = "cuda, hip, emu-cuda, emu-hip, a library's path or FILE.py:FUNCTION; ";

uint32_t mutant_id(const std::string& text) {
  uint32_t id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id, 16);
  if (text.size() != 8 || error != std::errc() || end != text.data() + text.size())
    reject("--mutant is '{}', but must be the 8 hexadecimal digits that mutate printed", text);
  return id;
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "attncheck " ATTNCHECK_VERSION);
    app_.require_subcommand(1);
    app_.footer("Exit status: 0 right, 1 wrong, 2 bad input or usage, 3 undecided, 77 no such device here.");
    add_run();
    add_mutate();
    add_merge();
    add_gen();
    add_file_commands();
    add_import();
    add_golden();
    add_bias();
    add_backend_commands();
    add_faults();
  }

  int execute(int argc, char** argv) {
    try {
      if (argc > 1 && argv[1][0] != '-') expect_known("command", argv[1], command_names_);
      const Names words = with_whole_settings({argv + 1, argv + argc});
      app_.parse(Names(words.rbegin(), words.rend()));
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      expect_known_options(app_.remaining(true), options_of(app_));
      reject("{}; see attncheck --help", error.what());
    }
    return action_();
  }

 private:
  // Of the innermost command that was given.
  static Names options_of(const CLI::App& app) {
    if (!app.get_subcommands().empty()) return options_of(*app.get_subcommands().front());
    Names names;
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
    }
    return names;
  }

  CLI::App* command(CLI::App& parent, const std::string& name, const std::string& help,
                    const std::function<int()>& action) {
    if (&parent == &app_) command_names_.push_back(name);
    return parent.add_subcommand(name, help)->callback([this, action] {
      if (action) action_ = action;
    });
  }

  static CLI::Option* option(CLI::App* app, const std::string& name, const char* type,
                             const std::string& help, const std::function<void(const std::string&)>& take) {
    return app->add_option_function<std::string>(name, take, help)->type_name(type);
  }

  template <class Number, class Target>
  static CLI::Option* number(CLI::App* app, const std::string& name, const std::string& help, Target& target,
                             Number least, Number most) {
    return option(app, name, "N", help,
                  [=, &target](const std::string& text) { target = number_from(text, name, least, most); });
  }

  template <class Target>
  static CLI::Option* seconds(CLI::App* app, const std::string& name, const std::string& help, Target& target,
                              double least = 0.001) {
    return option(app, name, "SECONDS", help, [=, &target](const std::string& text) {
      target = Seconds(number_from(text, name, least, kMostSeconds));
    });
  }

  static CLI::Option* path(CLI::App* app, const std::string& name, const std::string& help, Path& target) {
    return option(app, name, "PATH", help, [name, &target](const std::string& text) {
      if (text.empty()) reject("{} is empty, but must be a path", name);
      target = text;
    });
  }

  template <class Options>
  static CLI::Option* contract(CLI::App* app, const std::string& otherwise, Options& target) {
    return option(app, "--contract", "FILE|NAME", "A contract, in place of " + otherwise,
                  [&target](const std::string& given) {
                    target.contract = read_contract(given);
                    target.contract_file = given;
                  });
  }

  CLI::Option* backend(CLI::App* app, const std::string& help) {
    return option(app, "--backend", "NAME[:OPTIONS]", kBackendHelp + help,
                  [this](const std::string& name) { run_.backend = files_.backend = name; });
  }

  CLI::Option* emulate(CLI::App* app) {
    return option(
        app, "--emulate", "sm_80|sm_89[:OPTIONS]",
        "Run compiled CUDA and Triton kernels on the CPU; options: steps=N,multiprocessors=N,counters",
        [this](const std::string& text) { run_.emulation = files_.emulation = Emulation::parse(text); });
  }

  CLI::Option* known_failures(CLI::App* app, const std::string& help) {
    return option(app, "--known-failures", "FILE", help, [this](const std::string& file) {
      run_.known_failures = files_.known_failures = read_known_failures(file);
      run_.known_failures_file = file;
    });
  }

  CLI::Option* cases(CLI::App* app, const std::string& name, const std::string& help) {
    return app
        ->add_option_function<Names>(
            name, [this](const Names& paths) { files_.files.assign(paths.begin(), paths.end()); }, help)
        ->type_name("");
  }

  void add_case_options(CLI::App* app) {
    app->add_option("--op", run_.ops, "An operation; may be repeated")
        ->allow_extra_args(false)
        ->type_name("OP");
    number(app, "--seed", "Default 1", run_.seed, uint64_t{0}, UINT64_MAX);
    number(app, "--cases", "Of each operation; default 200", run_.cases, int64_t{1}, int64_t{1} << 40);
    option(app, "--size", "quick|full", "Default: full on a device, else quick",
           [this](const std::string& text) { run_.size = enum_named<Size>("size", text, kSizeNames); });
    app->add_option("--set", run_.settings, "Pins a size, type or feature; may be repeated")
        ->allow_extra_args(false)
        ->type_name("NAME=VALUE");
    CLI::Option* model = path(app, "--model", "Pins the sizes of a Hugging Face config.json", run_.model);
    number(app, "--tp", "The ranks that share the model's heads; default 1", run_.tp, int64_t{1},
           int64_t{1024})
        ->needs(model);
    path(app, "--shapes", "Batches of (queries, keys), as CSV or JSON lines", run_.shapes);
    contract(app, "the backend's", run_);
    emulate(app);
  }

  void add_run() {
    CLI::App* app = command(app_, "run", "Check a backend on generated cases", [this] {
      return run(backends_.empty() ? Names{Backend::best_available(run_.emulation)} : backends_, run_,
                 reports_);
    });
    app->add_option("--backend", backends_,
                    std::string(kBackendHelp) + "may be repeated; default: the best here")
        ->allow_extra_args(false)
        ->type_name("NAME[:OPTIONS]");
    add_run_options(app, "1 on a device, else the cores");
    add_baseline_options(app);

    app = command(app_, "compare", "Run two backends on the same cases: changed bits, errors and times",
                  [this] { return compare(old_backend_, run_, reports_); });
    app->add_option("OLD", old_backend_, "The backend before a change")->type_name("")->required();
    app->add_option("NEW", run_.backend, "The backend after it, which is checked as by run")
        ->type_name("")
        ->required();
    add_run_options(app, "1");
  }

  void add_run_options(CLI::App* app, const std::string& usual_jobs) {
    add_case_options(app);
    seconds(app, "--time", "Start new cases for this long", run_.time)->excludes("--cases");
    option(app, "--shard", "I/N", "Only the cases whose index is I modulo N; I counts from 0",
           [this](const std::string& text) { read_shard(text, "--shard", run_); });
    path(app, "--out", "The folder for reproducers; default failures", run_.out);
    add_report_options(app);
    known_failures(app, "Failures that are run and counted, but do not fail the run");
    seconds(app, "--timeout",
            "A longer call is a hang; default 60, or 600 if emulated or at full size on the host",
            run_.timeout);
    seconds(app, "--shrink-time",
            "For each failure, and as long again for each part of its diagnosis; default 10",
            run_.shrink_time, 0);
    number(app, "--jobs", "Cases at once; default " + usual_jobs, run_.jobs, 1, 256);
  }

  void add_report_options(CLI::App* app) {
    path(app, "--json", "Write the results as JSON", reports_.json);
    path(app, "--junit", "Write the results as JUnit XML", reports_.junit);
    path(app, "--html", "Write the results as one self-contained page", reports_.html);
    path(app, "--lcov", "With --emulate: write the kernels' line and branch coverage as lcov", reports_.lcov);
  }

  void add_baseline_options(CLI::App* app) {
    CLI::Option* file =
        path(app, "--baseline", "Also fail if the outputs differ from those that it holds", run_.baseline);
    app->add_flag("--update-baseline", run_.update_baseline, "Store the outputs there, if the run passes")
        ->needs(file);
    option(app, "--gate", "bits|error",
           "What may not change: any bit, or only the size of the error; default bits",
           [this](const std::string& text) { run_.gate = enum_named<Gate>("gate", text, kGateNames); })
        ->needs(file);
  }

  void add_mutate() {
    CLI::App* app =
        command(app_, "mutate", "Change a kernel's PTX, and list the changes that no case notices", [this] {
          mutation_.run = run_;
          mutation_.files = files_.files;
          return mutate(mutation_, reports_.json);
        });
    CLI::Option* saved = cases(app, "CASE", "Case files, or folders of them, in place of generated cases");
    backend(app, "default: cuda");
    add_case_options(app);
    app->get_option("--emulate")->required();
    number(app, "--mutants", "The size of the sample; default 50", mutation_.mutants, int64_t{1},
           int64_t{1} << 40);
    app->add_option_function<Names>(
           "--mutant",
           [this](const Names& ids) {
             std::ranges::transform(ids, std::back_inserter(mutation_.ids), mutant_id);
           },
           "This mutant, in place of a sample; may be repeated")
        ->allow_extra_args(false)
        ->type_name("ID")
        ->excludes("--mutants");
    CLI::Option* rtol =
        number(app, "--rtol", "Judge by allclose with the unchanged kernel", mutation_.rtol, 0.0, 1e9);
    CLI::Option* atol = number(app, "--atol", "Likewise", mutation_.atol, 0.0, 1e9);
    rtol->type_name("X")->needs(atol);
    atol->type_name("X")->needs(rtol);
    app->add_option("--compare", mutation_.compared,
                    "An output that allclose compares; may be repeated; default: all")
        ->allow_extra_args(false)
        ->type_name("OUTPUT")
        ->needs(rtol);
    seconds(app, "--locate-time", "Search this long for each caught mutant's line, as run does for a bug",
            mutation_.locate_time)
        ->excludes(rtol);
    for (const char* name : {"--op", "--cases", "--size", "--set", "--model", "--shapes", "--locate-time"})
      saved->excludes(name);
    known_failures(app, "A list whose races are harmless");
    path(app, "--json", "Write the results as JSON", reports_.json);
  }

  void add_merge() {
    CLI::App* app = command(app_, "merge", "Join the JSON reports of a run's shards",
                            [this] { return merge(files_.files, reports_); });
    cases(app, "REPORT", "What --json wrote, for each shard")->required();
    add_report_options(app);
  }

  void add_gen() {
    CLI::App* app = command(app_, "gen", "Write generated cases to files",
                            [this] { return gen(run_, run_.backend, files_.output); });
    backend(app, "the cases stay inside its contract");
    add_case_options(app);
    app->get_option("--op")->required();
    path(app, "-o,--output", "The folder to write to", files_.output)->required();
  }

  void add_kernel_options(CLI::App* app, const std::string& help) {
    CLI::Option* chosen = backend(app, help);
    CLI::Option* given = contract(app, "the backend's", files_);
    CLI::Option* saved = app->add_flag("--saved-contract", files_.saved_contract,
                                       "Use the file's contract in place of the backend's")
                             ->excludes(given);
    CLI::Option* emulated = emulate(app);
    known_failures(app, "A list whose races are harmless")->needs(emulated);
    if (app->get_name() != "replay") {  // the others default to the reference, which has no contract
      given->needs(chosen);
      saved->needs(chosen);
      emulated->needs(chosen);
    }
    seconds(app, "--timeout", "A longer call is a hang; default 60, or 600 if emulated", files_.timeout);
  }

  void add_file_commands() {
    CLI::App* app = command(app_, "eval", "Add the reference's outputs, or a backend's, to a case",
                            [this] { return eval(files_); });
    cases(app, "CASE", "A case file")->required()->expected(1)->allow_extra_args(false);
    path(app, "-o,--output", "The file to write", files_.output)->required();
    add_kernel_options(app, "default: the reference");

    app = command(app_, "judge", "Judge the actual.* tensors that case files hold",
                  [this] { return judge(files_); });
    cases(app, "CASE", "Case files, or folders of them")->required();
    contract(app, "the file's", files_);

    app = command(app_, "replay", "Run saved cases again, and judge them", [this] { return replay(files_); });
    cases(app, "CASE", "Case files, or folders of them")->required();
    add_kernel_options(app, "default: the best here");
  }

  void add_import() {
    CLI::App* app =
        command(app_, "import", "Turn FlashInfer's dumps or flashinfer-bench's workloads into cases",
                [this] { return import_calls(files_.files.at(0), files_.output); });
    cases(app, "DIR", "A folder of dumps, or of definitions and workloads")
        ->required()
        ->expected(1)
        ->allow_extra_args(false);
    path(app, "-o,--output", "The folder to write to", files_.output)->required();
  }

  void add_golden() {
    CLI::App* golden = command(app_, "golden", "Check or update stored cases", {})->require_subcommand(1);
    CLI::App* app = command(*golden, "check", "Hold the reference, and a backend, to stored cases",
                            [this] { return golden_check(files_); });
    cases(app, "DIR", "Default: attncheck's own");
    add_kernel_options(app, "default: the reference alone");
    cases(command(*golden, "update", "Store the reference's outputs, and show what changed",
                  [this] { return golden_update(files_); }),
          "DIR", "Default: attncheck's own");
  }

  void add_bias() {
    CLI::App* app = command(app_, "bias", "The exact bias of a sampled acceptance rule, without its coins",
                            [this] { return bias(files_.files.at(0), rule_params_); });
    cases(app, "CASE", "A case file")->required()->expected(1)->allow_extra_args(false);
    for (const std::string kind : {"single", "acc"}) {
      const std::string name = "--threshold-" + kind;
      option(app, name, "X", "In place of the case's own", [this, name, kind](const std::string& text) {
        rule_params_["threshold_" + kind] = number_from(text, name, 0.0, 1.0);
      });
    }
    option(app, "--rule", "token|block", "In place of a chain's own",
           [this](const std::string& text) { rule_params_["rule"] = text; });
  }

  void add_backend_commands() {
    CLI::App* app = command(app_, "list", "Operations, backends and what each supports",
                            [this] { return list(run_.backend, op_, run_.emulation); });
    CLI::Option* chosen = backend(app, "default: all of ours");
    emulate(app)->needs(chosen);
    app->add_option("--op", op_, "Print this operation's whole contract: the backend's, or the default one")
        ->type_name("OP");
    app = command(app_, "selftest", "Compare a device's primitives with their emulation",
                  [this] { return selftest(run_.backend, run_.emulation); });
    backend(app, "default: the GPU here");
    emulate(app);
  }

  void add_faults() {
    CLI::App* app = command(app_, "faults", "Measure what attncheck catches, on models of faulty kernels",
                            [this] { return check_faults(faults_); });
    number(app, "--seed", "Default 1", faults_.seed, uint64_t{0}, UINT64_MAX);
    number(app, "--cases", "For each model, at most; default 2000, or 200 with --correct", faults_.cases,
           int64_t{1}, int64_t{1} << 40);
    app->add_option("--only", faults_.only, "The models whose names hold this text")->type_name("TEXT");
    app->add_flag("--correct", faults_.correct, "Run the correct kernels, none of which may fail");
  }

  CLI::App app_{"Checks LLM-inference kernels against a float64 reference.", "attncheck"};
  Names command_names_;
  std::function<int()> action_;
  RunOptions run_;
  FileOptions files_;
  Params rule_params_;
  FaultOptions faults_;
  MutationOptions mutation_;
  ReportPaths reports_;
  Names backends_;
  std::string op_;
  std::string old_backend_;
};

}  // namespace

void complain(std::string_view message) {
  std::fflush(stdout);
  fmt::print(stderr, "attncheck: {}\n", printable(message));
}

int exit_status(int64_t failed, const std::string& undecided) {
  if (failed > 0) return kWrong;
  if (undecided.empty()) return kRight;
  complain("undecided: " + undecided);
  return kUndecided;
}

// One operation on one backend that is undecided is not hidden by the others.
int status_of(const std::vector<RunReport>& reports) {
  Names undecided;
  for (const RunReport& report : reports) {
    if (report.result() == RunResult::fail) return kWrong;
    Names ops;
    for (const OperationReport& operation : report.operations) {
      if (!operation.undecided().empty()) ops.push_back(operation.op);
    }
    if (!ops.empty()) undecided.push_back(fmt::format("{} on {}", join(ops), report.options.backend));
  }
  return exit_status(0, join(undecided, "; "));
}

}  // namespace attncheck::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only a failure to print can escape
  namespace cli = attncheck::cli;
  try {
    const attncheck::OnTermination leaves_no_worker;
    return cli::CommandLine().execute(argc, argv);
  } catch (const attncheck::MissingDevice& missing) {
    cli::complain(missing.what());
    return attncheck::device_is_required() ? cli::kWrong : cli::kNoDevice;
  } catch (const attncheck::CannotEmulate& reason) {
    return cli::exit_status(0, reason.what());
  } catch (const std::bad_alloc&) {
    cli::complain("out of memory");
  } catch (const std::exception& error) {
    cli::complain(error.what());
  }
  return cli::kBadInput;
}
