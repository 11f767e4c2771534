// A run's results as text. Whatever comes from files and backends is made printable.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "harness/run/runner.h"

namespace attncheck {

// "  label   text", as in a failure's block.
std::string detail_line(std::string_view label, std::string_view text);

// The label of the line that describes a failure.
std::string_view label_of(FailureKind kind);

// A command that a shell reads back unchanged.
std::string shell_command(const Names& words);

// The verdict on a single case.
std::string verdict_text(std::string_view title, std::string_view summary, const Verdict& verdict,
                         const Diagnosis& diagnosis = {});

std::string run_title(const RunReport& report);
std::string case_title(const RunReport& report, const CaseRecord& record);
std::string replay_command(const RunReport& report, const CaseRecord& record);

using Lines = std::vector<std::pair<std::string, std::string>>;  // labels and texts
Lines failure_lines(const RunReport& report, const CaseRecord& record);

std::string failure_text(const RunReport& report, const std::string& op, const CaseRecord& record);
std::string selection_text(const RunReport& report);  // its notes, and the operations that were left out
std::string known_text(const RunReport& report, const std::string& op);
std::string counters_text(const RunReport& report,
                          const OperationReport& operation);  // if they were asked for
std::string operation_text(const OperationReport& operation);

// The known failures that name a backend outside `backends`. One may be meant for another run, so this is no
// error. But its backend may also be mistyped.
std::string unused_entries_text(const RunOptions& options, const Names& backends);

}  // namespace attncheck
