// A run's results as text. Whatever comes from files and backends is made printable.
#pragma once

#include <map>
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

// Only the first few failures of each sort are printed, so that refusals do not hide a fault.
using FailureSort = std::pair<FailureKind, bool>;
inline FailureSort sort_of(const Verdict& verdict) { return {verdict.kind, verdict.refusal}; }

// A command that a shell reads back unchanged.
std::string shell_command(const Names& words);

// The verdict on a single case.
std::string verdict_text(std::string_view title, std::string_view summary, const Verdict& verdict,
                         const Diagnosis& diagnosis = {});

std::string run_title(const RunReport& report);
std::string case_title(const RunReport& report, const CaseRecord& record);
std::string replay_command(const RunReport& report, const CaseRecord& record);

using Lines = std::vector<std::pair<std::string, std::string>>;  // labels and texts
std::string text_of(const Lines& lines);
Lines failure_lines(const RunReport& report, const CaseRecord& record);
Lines all_failures_lines(const OperationReport& operation);  // what they share, and what would avoid them

std::string failure_text(const RunReport& report, const std::string& op, const CaseRecord& record);
std::string left_out_text(const RunReport& report);
std::string selection_text(const RunReport& report);  // its notes, and the operations that were left out
std::string known_text(const RunReport& report, const std::string& op);
std::string operation_text(const OperationReport& operation);
std::string more_failures_text(const RunReport& report, int64_t count);
std::string first_failures_text(const RunReport& report,
                                const OperationReport& operation);                    // of a finished run
std::string summary_text(const RunReport& report, const OperationReport& operation);  // all that follows them
std::string update_text(const RunReport& report);                                     // of its baseline

std::string case_list(const std::vector<int64_t>& indices);  // "3 cases: 1, 5, 8"
std::string changed_bits_text(int64_t cases, const std::map<std::string, int64_t>& cases_by_output);

// The known failures that name a backend outside `backends`. One may be meant for another run, so this is no
// error. But its backend may also be mistyped.
std::string unused_entries_text(const RunOptions& options, const Names& backends);

}  // namespace attncheck
