// attncheck.check: a run in the caller's process.
#include <unistd.h>

#include <fstream>

#include "core/error.h"
#include "harness/python/session.h"
#include "harness/report/report.h"

namespace attncheck::python {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

RunOptions options_from(const Json& request) {
  RunOptions options;
  options.ops = {request.at("op").get<std::string>()};
  options.backend = request.at("backend");
  options.contract = request.at("contract");
  options.settings = json_names(request.at("settings"), "settings");
  options.seed = request.at("seed");
  options.cases = json_integer(request.at("cases"), "cases", 1, int64_t{1} << 40);
  options.size = enum_named<Size>("size", json_text(request.at("size"), "size"), kSizeNames);
  options.shards = json_integer(request.at("shards"), "the number of shards", 1, 1 << 20);
  options.shard = json_integer(request.at("shard"), "the shard", 0, options.shards - 1);
  options.shrink_time = Seconds(json_real(request.at("shrink_time"), "shrink_time", 0, 1e7));
  options.out = request.at("out").get<std::string>();
  return options;
}

// The case that is being run. It stays on disk only if the process dies, so it need not be synced.
class RunningFile {
 public:
  RunningFile(const Case& c, fs::path path) : path_(std::move(path)) {
    std::error_code reported_below;
    fs::create_directories(path_.parent_path(), reported_below);
    std::ofstream file(path_, std::ios::binary);
    write_case(c,
               [&](const void* data, int64_t bytes) { file.write(static_cast<const char*>(data), bytes); });
    if (!file.flush()) reject("cannot write {}", path_.string());
  }
  RunningFile(const RunningFile&) = delete;
  RunningFile& operator=(const RunningFile&) = delete;
  ~RunningFile() { unlink(path_.c_str()); }

 private:
  fs::path path_;
};

class GeneratedSession : public Session {
 public:
  explicit GeneratedSession(const RunOptions& options)
      : source_(select_operations(options, [](const std::string& /*op*/) { return "{}"; }).sources.at(0)),
        report_{options, "", {{source_.operation->name, {}, source_.allowed.features(), {}}}, {}},
        index_(options.shard) {
    expect_writable(options.out / "case.safetensors");
  }

  Json report() const override {
    const OperationReport& operation = report_.operations[0];
    Json failures = Json::array();
    for (const CaseRecord& record : operation.cases) {
      if (record.result.verdict.failed()) failures.push_back(failure_text(report_, operation.op, record));
    }
    return {{"json", attncheck::to_json(report_)},
            {"failures", failures},
            {"summary",
             operation_text(operation) +
                 (device_lost_ ? detail_line("stopped", "the device can run nothing more in this process")
                               : "")}};
  }

 private:
  std::optional<Case> next_call() override {
    const RunOptions& options = report_.options;
    while (trial_ || (index_ < options.cases && !device_lost_)) {
      if (!trial_) start_trial();
      std::optional<Case> call = trial_->next();
      if (!call) {
        finish_trial();
      } else if (device_lost_) {
        trial_->submit({Verdict::skipped("the device is lost"), {}});
      } else {
        running_.emplace(trial_->current(),
                         options.out / fmt::format("running-{}-{}", getpid(), source_.file_name(index_)));
        return call;
      }
    }
    return std::nullopt;
  }

  void take(const Ending& ending) override {
    running_.reset();
    device_lost_ = ending.device_lost;
    trial_->submit(ending.call_result);
  }

  void start_trial() {
    start_ = Clock::now();
    trial_.emplace(source_, index_, [this] {
      return failures_++ < kShrunkFailures && !device_lost_ ? report_.options.shrink_time : Seconds(0);
    });
  }

  void finish_trial() {
    OperationReport& operation = report_.operations[0];
    CaseRecord& record =
        operation.cases.emplace_back(record_trial(source_, index_, trial_->result(), report_.options.out));
    record.time = Clock::now() - start_;
    operation.time += record.time;
    trial_.reset();
    index_ += report_.options.shards;
  }

  CaseSource source_;
  RunReport report_;
  int64_t index_;
  int failures_ = 0;
  bool device_lost_ = false;
  Clock::time_point start_;
  std::optional<Trial> trial_;
  std::optional<RunningFile> running_;
};

}  // namespace

std::unique_ptr<Session> generated_session(const Json& request) {
  return std::make_unique<GeneratedSession>(options_from(request));
}

}  // namespace attncheck::python
