// `import`: recorded calls as case files.
#include "harness/cli/commands.h"
#include "harness/import/bench_workloads.h"
#include "harness/import/flashinfer_dumps.h"

namespace attncheck::cli {

int import_calls(const Path& source, const Path& folder) {
  const auto list_call = [](const std::string& call, const std::string& reason) {
    fmt::print("not converted  {}\n  {}\n", printable(call), printable(reason));
  };
  const importing::SourceFolder from(source);
  importing::CaseFolder cases(folder, {list_call, complain});
  const bool has_dumps = importing::import_flashinfer_dumps(from, cases);
  const bool has_workloads = importing::import_bench_workloads(from, cases);
  if (!has_dumps && !has_workloads) {
    reject(
        "{} holds neither FlashInfer's dumps, which are folders named TIME_pidPID_FUNCTION_callNNNN, nor "
        "flashinfer-bench's definitions/ and workloads/",
        source.string());
  }

  const importing::CaseFolder::Counts& counts = cases.counts();
  for (const auto& [function, calls] : counts.passed_over)
    fmt::print("passed over {} of {}\n", count_of(calls, "call"), printable(function));
  fmt::print("wrote {} to {}; {} not converted, {} damaged\n", count_of(counts.written, "case"),
             printable(folder.string()), counts.not_converted, counts.damaged);
  if (counts.damaged > 0) return kBadInput;
  if (counts.not_converted > 0)
    return exit_status(0, count_of(counts.not_converted, "call was", "calls were") + " not converted");
  return exit_status(0, counts.written == 0 ? "the folder has no call of attention" : "");
}

}  // namespace attncheck::cli
