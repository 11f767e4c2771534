// A run's results as text, JSON and JUnit XML. Text from files and backends is made printable in all three.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "harness/run/runner.h"

namespace attncheck {

// "  label   text", as in a failure's block.
std::string detail_line(std::string_view label, std::string_view text);

// The label of the line that describes a failure.
std::string_view label_of(FailureKind kind);

// A command that a shell reads back unchanged.
std::string shell_command(const Names& words);

// Text as it must stand in XML or HTML, in an element or an attribute.
std::string markup(std::string_view text);

// The verdict on a single case.
std::string verdict_text(std::string_view title, std::string_view summary, const Verdict& verdict,
                         const Diagnosis& diagnosis = {});

std::string run_title(const RunReport& report);
std::string case_title(const RunReport& report, const CaseRecord& record);

using Lines = std::vector<std::pair<std::string, std::string>>;  // labels and texts
Lines failure_lines(const RunReport& report, const CaseRecord& record);

std::string failure_text(const RunReport& report, const std::string& op, const CaseRecord& record);
std::string left_out_text(const RunReport& report);
std::string known_text(const RunReport& report, const std::string& op);
std::string operation_text(const OperationReport& operation);

nlohmann::json to_json(const Diagnosis& diagnosis);
std::string to_json(const RunReport& report);
std::string to_junit(std::span<const RunReport> reports);

}  // namespace attncheck
