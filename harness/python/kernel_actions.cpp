#include "harness/python/kernel_actions.h"

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/partial_file.h"
#include "harness/backend/worker/serving.h"
#include "harness/diagnose/diagnose.h"
#include "harness/ops/registry.h"
#include "harness/python/emulation_actions.h"
#include "harness/python/message.h"
#include "harness/report/code_coverage.h"
#include "harness/report/json.h"
#include "harness/report/report_files.h"
#include "harness/report/text.h"
#include "harness/run/runner.h"

namespace attncheck::python {
namespace {

namespace fs = std::filesystem;

// Empty for None.
fs::path path_from(const Json& request, const std::string& name) {
  if (request.at(name).is_null()) return {};
  std::string text = json_text(request.at(name), name);
  if (text.empty()) reject("{} is empty, but must be a path", name);
  return text;
}

RunOptions options_from(const Json& request) {
  RunOptions options;
  options.ops = {request.at("op").get<std::string>()};
  options.backend = request.at("backend");
  options.contract = request.at("contract");
  options.contract_file = path_from(request, "contract_file");
  options.settings = json_names(request.at("settings"), "settings");
  options.model = path_from(request, "model");
  options.tp = json_integer(request.at("tp"), "tp", 1, 1024);
  options.shapes = path_from(request, "shapes");
  if (options.tp > 1 && options.model.empty()) reject("tp needs a model");
  options.seed = request.at("seed");
  options.cases = json_integer(request.at("cases"), "cases", 1, int64_t{1} << 40);
  options.size = enum_named<Size>("size", json_text(request.at("size"), "size"), kSizeNames);
  options.shards = json_integer(request.at("shards"), "the number of shards", 1, 1 << 20);
  options.shard = json_integer(request.at("shard"), "the shard", 0, options.shards - 1);
  options.shrink_time = Seconds(json_real(request.at("shrink_time"), "shrink_time", 0, 1e7));
  options.out = request.at("out").get<std::string>();
  options.emulation = emulation_from(request);
  options.replay_in_python = request.at("replay_in_python");
  if (!request.at("time").is_null())
    options.time = Seconds(json_real(request.at("time"), "time", 0.001, 1e7));
  options.known_failures_file = path_from(request, "known_failures");
  if (!options.known_failures_file.empty())
    options.known_failures = read_known_failures(options.known_failures_file);
  options.baseline = path_from(request, "baseline");
  options.update_baseline = request.at("update_baseline");
  options.gate = enum_named<Gate>("gate", json_text(request.at("gate"), "gate"), kGateNames);
  if (options.baseline.empty() && (options.update_baseline || options.gate != Gate::bits))
    reject("update_baseline and gate need a baseline");
  return options;
}

// Keeps the case that the kernel is running in a file, since a crash would end this process too. The file
// stays only if the process dies, so it need not be synced. It never takes the name of one that an earlier
// process left, although in a container the two have the same id.
//
// Checks in other processes may share the folder, and each removes it at its end if it is empty. So from the
// first call on, the folder always holds one of these files.
class CrashRecorder : public RunObserver {
 public:
  explicit CrashRecorder(fs::path folder) : folder_(std::move(folder)) {}
  CrashRecorder(const CrashRecorder&) = delete;
  CrashRecorder& operator=(const CrashRecorder&) = delete;
  ~CrashRecorder() override { unlink(written_.c_str()); }

  void operation_started(const CaseSource& source) override { source_ = &source; }
  void case_started(int64_t index) override {
    wanted_ = folder_ / fmt::format("running-{}-{}", getpid(), source_->file_name(index));
    is_first_call_ = true;
  }

  KernelFn recording(KernelFn kernel) {
    return [this, kernel = std::move(kernel)](const Call& call) {
      if (!wanted_.empty()) record(*call.origin);
      return kernel(call);
    };
  }

 private:
  void record(Case c) {
    mark_as_reproducer(c);
    const PartialFile file(folder_, wanted_);
    write_case(c, file.sink());
    if (std::exchange(is_first_call_, false)) {
      const fs::path taken = first_taken(wanted_, [&](const fs::path& path) { return file.add_as(path); });
      unlink(std::exchange(written_, taken).c_str());
    } else {
      file.replace(written_);
    }
  }

  fs::path folder_;
  const CaseSource* source_ = nullptr;
  fs::path wanted_;  // empty while the known failures' saved cases run, which are on disk anyway
  fs::path written_;
  bool is_first_call_ = true;
};

// This process cannot be replaced as a worker can. So it makes no trials, and once a call has lost the
// device, the others are skipped.
KernelFn until_lost(const KernelFn& kernel, bool& lost) {
  return [&lost, kernel](const Call& call) -> CallResult {
    if (lost) return {Verdict::skipped("the device is lost"), {}};
    if (call.trial) return {Verdict::skipped("edited code runs only in a worker"), {}};
    CallResult result = kernel(call);
    lost = result.damaged;
    return result;
  };
}

std::string report_text(const RunReport& report) {
  const RunOptions& options = report.options;
  const OperationReport& operation = report.operations.at(0);
  std::string text = options.emulation ? printable(run_title(report)) + "\n" : "";
  text += selection_text(report) + unused_entries_text(options, {options.backend});
  text += first_failures_text(report, operation) + summary_text(report, operation) + code_text(report) +
          update_text(report);
  if (!report.incomplete.empty()) text += detail_line("stopped", report.incomplete);
  return text;
}

}  // namespace

Json check_generated(const Json& request, const KernelFn& kernel) {
  const RunOptions options = options_from(request);
  const ReportPaths paths{path_from(request, "json"), path_from(request, "junit"), path_from(request, "html"),
                          path_from(request, "lcov")};
  expect_usable(paths, options, {options.backend}, "");
  CrashRecorder recorder(absolute(options.out));
  bool lost = false;
  const Kernels kernels{.device = request.at("device"),
                        .processor = request.at("processor"),
                        .contract_of = [](const std::string& /*op*/) { return "{}"; },
                        .for_job = [&](int /*job*/) { return until_lost(recorder.recording(kernel), lost); },
                        .is_lost = [&] { return lost; }};
  std::deque<LiveReport> runs;
  runs.emplace_back(options);
  const RunReport report =
      run_and_report(runs, {paths}, [&] { run_cases(runs.front(), kernels, recorder); }).at(0);
  return {{"json", to_json(report)}, {"text", report_text(report)}};
}

Json replay_saved(const Json& request, const KernelFn& kernel) {
  const std::string path = request.at("path");
  const Case c = load_case(path);
  CaseCheck check = in_context(path, [&] {
    if (const std::string op = request.at("op"); !op.empty() && op != c.op)
      reject("the case is of {}, but the kernel computes {}", c.op, op);
    const std::string contract = request.at("contract");
    return CaseCheck(c, operation_named(c.op).contract(contract.empty() ? c.contract : contract));
  });
  bool lost = false;
  const fs::path list = path_from(request, "known_failures");
  const KernelFn guarded = excusing_races(
      until_lost(kernel, lost), list.empty() ? std::vector<KnownFailure>() : read_known_failures(list),
      request.at("backend"));
  const Verdict& verdict = check.run(guarded);
  const Emulation emulation = emulation_from(request);
  const std::string title = emulation ? fmt::format("{}, on an {}", path, emulation.device()) : path;
  Json message =
      to_message(title, check.summary(), verdict, lost ? Diagnosis{} : diagnose(check, verdict, guarded));
  message["outside_contract"] = !check.unsupported().empty();
  return message;
}

Json serve_harness(const Json& request, const KernelFn& kernel) {
  const std::string own_op = request.at("op");  // empty for a function that does not say
  const std::string contract = request.at("contract");
  const Hello hello{.message = request.at("device"),
                    .device = request.at("on_host") ? ATTNCHECK_CPU : ATTNCHECK_CUDA,
                    .names_its_operations = !own_op.empty(),
                    .processor = request.at("processor")};
  const ContractOf contract_of = [&](const std::string& op) {
    return own_op.empty() || op == own_op ? std::optional(contract) : std::nullopt;
  };
  become_worker();
  serve(hello, contract_of, [&](const Call& call) {
    // Starting Python takes seconds, so an ordinary exception does not end the worker. A stray write does.
    CallResult result = kernel(call);
    result.damaged = result.damaged || (result.verdict.kind == FailureKind::memory && !call.trial);
    return result;
  });
  return {};
}

}  // namespace attncheck::python
