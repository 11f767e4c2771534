// attncheck-bench: the reference and the verdict beside float64 PyTorch, and the emulators' cases a second.
#include <benchmark/benchmark.h>
#include <malloc.h>

#include <cmath>
#include <ctime>
#include <fstream>
#include <iostream>
#include <utility>

#include "bench/cpu/peer.h"
#include "bench/cpu/suite.h"
#include "core/error.h"
#include "core/parallel.h"
#include "harness/ops/registry.h"
#include "harness/run/runner.h"
#include "reference/codes.h"

namespace attncheck::bench {
namespace {

using benchmark::Counter;
using benchmark::State;

constexpr double kAgreement = 1e-10;  // two float64 results of order 1, summed in different orders

struct Options {
  std::string python = "python3";
  bool smoke = false;
  bool cpu_clock = false;
};

void print_help() {
  std::cout << "attncheck-bench [--python=PROGRAM] [--smoke] [--cpu-clock] [Google Benchmark's options]\n"
               "  --python     a Python that has torch\n"
               "  --smoke      tiny sizes, to see that everything runs and agrees\n"
               "  --cpu-clock  time the reference and its peers in CPU seconds, for a busy machine\n"
               "ATTNCHECK_THREADS sets the threads of both sides.\n\n";
  benchmark::PrintDefaultHelp();
}

Options read_options(std::span<char*> words) {
  Options options;
  for (const std::string_view word : words) {
    if (word.starts_with("--python=")) {
      options.python = word.substr(word.find('=') + 1);
    } else if (word == "--smoke") {
      options.smoke = true;
    } else if (word == "--cpu-clock") {
      options.cpu_clock = true;
    } else {
      reject("unknown option '{}'; see --help", word);
    }
  }
  return options;
}

double status_megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kibibytes) return kibibytes * 1024 / 1e6;
  }
  reject("/proc/self/status has no {}", field);
}

// How far `work` raises the resident memory, at the most.
double peak_megabytes(const std::function<void()>& work) {
  malloc_trim(0);
  if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush))
    reject("cannot reset this process's peak memory");
  const double before = status_megabytes("VmRSS:");
  work();
  return status_megabytes("VmHWM:") - before;
}

void expect_close(const std::string& name, const Tensor& theirs, const Tensor& ours) {
  if (theirs.shape != ours.shape)
    reject("the peer's {} is {}, and ours {}", name, to_string(theirs.shape), to_string(ours.shape));
  const auto a = reference::row_of(theirs.reshaped({theirs.numel()}), theirs.data);
  const auto b = reference::row_of(ours.reshaped({ours.numel()}), ours.data);
  for (size_t i = 0; i < a.size(); ++i) {
    const bool close = std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= kAgreement * (1 + std::abs(b[i]));
    if (!close && a[i] != b[i])
      reject("the peer's {}{} is {}, and ours {}", name, to_string(unravel(i, ours.shape)), a[i], b[i]);
  }
}

// Holds one workload at a time, since some take gigabytes.
class Bench {
 public:
  explicit Bench(const Options& options) : options_(options) {
    benchmark::AddCustomContext("threads", std::to_string(thread_count()));
    benchmark::AddCustomContext("clock", options.cpu_clock ? "cpu" : "wall");
    benchmark::AddCustomContext("sizes", options.smoke ? "smoke" : "full");
    for (const Workload& w : workloads(options.smoke)) {
      add(w, "reference", [this](State& state) { time_reference(state); });
      if (!w.peers.empty()) add(w, "verdict", [this](State& state) { time_verdict(state); });
      for (const std::string& route : w.peers)
        add(w, route, [this, route](State& state) { time_peer(state, route); });
    }
    for (const std::string backend : {"emu-cuda", "emu-hip"})
      add_row(backend + "/cases", true, [this, backend](State& state) { time_emulator(state, backend); });
  }

  bool failed() const { return failed_; }

 private:
  using Row = std::function<void(State&)>;

  void add_row(const std::string& name, bool once, const Row& row) {
    auto* added = benchmark::RegisterBenchmark(name.c_str(), [this, row](State& state) {
      try {
        while (state.KeepRunning()) row(state);
      } catch (const std::exception& error) {
        state.SkipWithError(error.what());
        failed_ = true;
      }
    });
    added->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
    if (once) added->Repetitions(1);
  }

  void add(const Workload& workload, const std::string& kind, const Row& row) {
    add_row(workload.name + "/" + kind, workload.once, [this, workload, row](State& state) {
      if (held_ != workload.name) hold(workload);
      row(state);
      int64_t bytes = 0;
      for (const auto& [name, tensor] : case_.inputs) bytes += tensor.bytes();
      state.SetBytesProcessed(bytes);
      if (workload.flops > 0) state.counters["FLOP/s"] = Counter(workload.flops, Counter::kIsRate);
    });
  }

  void hold(const Workload& workload) {
    case_ = {};
    case_ = workload.make();
    operation_ = &operation_named(case_.op);
    contract_ = operation_->contract("{}");
    held_ = workload.name;
  }

  // PyTorch takes seconds to start, so that waits for a row that needs it.
  Peer::Result ask_peer(const std::string& route) {
    if (!peer_) peer_.emplace(options_.python, thread_count(), options_.cpu_clock);
    if (std::exchange(held_by_peer_, held_) != held_) peer_->load(case_);
    return peer_->run(route);
  }

  // Whoever calls the reference or the verdict validates the case first, so that is timed too.
  void time_validated(State& state, const std::function<void()>& work) const {
    const auto now = [&] {
      timespec time{};
      clock_gettime(options_.cpu_clock ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC, &time);
      return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
    };
    const double start = now();
    operation_->validate(case_, contract_);
    state.counters["validation_ms"] = 1000 * (now() - start);
    work();
    state.SetIterationTime(now() - start);
  }

  void time_reference(State& state) {
    case_.expected.clear();
    state.counters["peak_MB"] = peak_megabytes(
        [&] { time_validated(state, [&] { case_.expected = operation_->reference(case_); }); });
  }

  void time_verdict(State& state) {
    if (case_.actual.empty()) case_.actual = ask_peer("kernel").outputs;
    time_validated(state, [&] { state.counters["share"] = expect_pass(case_.actual).share; });
  }

  void time_peer(State& state, const std::string& route) {
    const auto [outputs, seconds] = ask_peer(route);
    state.SetLabel(peer_->description());
    state.SetIterationTime(seconds);
    if (case_.expected.empty()) case_.expected = operation_->reference(case_);
    if (outputs.empty()) reject("the peer gave no output");
    for (const auto& [name, tensor] : outputs) {
      if (name != "indices") expect_close(name, tensor, case_.expected.at(name));
    }
    if (outputs.contains("indices")) expect_pass(outputs);  // their order and their ties are free
  }

  Verdict expect_pass(const Tensors& outputs) const {
    Verdict verdict = operation_->judge(case_, contract_, outputs);
    if (verdict.outcome != Outcome::pass)
      reject("PyTorch's output: {}: {}", name_of(verdict.outcome), verdict.detail);
    return verdict;
  }

  // As `attncheck run` does it, from generating a case to its verdict. Kernels run in other processes, so
  // this is wall time.
  void time_emulator(State& state, const std::string& backend) const {
    RunOptions run;
    run.backend = backend;
    run.cases = options_.smoke ? 1 : 50;
    if (options_.smoke) run.ops = {"merge_states"};
    RunObserver silent;
    const RunReport report = run_backend(run, silent);
    if (report.count(Outcome::fail) > 0) reject("{} failed {} cases", backend, report.count(Outcome::fail));
    Seconds time{};
    for (const OperationReport& operation : report.operations) time += operation.time;
    state.SetIterationTime(time.count());
    state.counters["cases/s"] = Counter(
        static_cast<double>(report.count(Outcome::pass) + report.count(Outcome::weak)), Counter::kIsRate);
  }

  Options options_;
  std::optional<Peer> peer_;
  std::string held_;
  std::string held_by_peer_;
  Case case_;
  const Operation* operation_ = nullptr;
  Contract contract_;
  bool failed_ = false;
};

}  // namespace
}  // namespace attncheck::bench

int main(int argc, char** argv) {
  using namespace attncheck::bench;
  benchmark::Initialize(&argc, argv, print_help);
  try {
    Bench bench(read_options({argv + 1, argv + argc}));
    if (benchmark::RunSpecifiedBenchmarks() == 0) return 2;
    return bench.failed() ? 1 : 0;
  } catch (const std::exception& error) {
    std::cerr << "attncheck-bench: " << error.what() << '\n';
    return 2;
  }
}
