#include "harness/report/report_files.h"

#include <map>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "harness/report/html.h"
#include "harness/report/json.h"
#include "harness/report/junit.h"

namespace attncheck {

void expect_usable(const ReportPaths& paths, const RunOptions& options, std::string_view prefix) {
  std::map<std::filesystem::path, std::string> taken;
  for (const auto& [option, path] :
       {std::pair{"json", paths.json}, {"junit", paths.junit}, {"html", paths.html}}) {
    if (path.empty()) continue;
    expect_writable(path);
    if (std::error_code absent; equivalent(path, options.known_failures_file, absent))
      reject("{}{} would overwrite the list of known failures, {}", prefix, option, path.string());
    const auto [earlier, is_new] = taken.emplace(absolute(path).lexically_normal(), option);
    if (!is_new) reject("{0}{1} and {0}{2} name the same file", prefix, earlier->second, option);
  }
}

void write_reports(std::span<const RunReport> reports, const ReportPaths& paths, const JsonWriter& json_of) {
  if (!paths.json.empty()) {
    Names each;
    for (const RunReport& report : reports) each.push_back(json_of ? json_of(report) : to_json(report));
    write_text_file(paths.json, each.size() == 1 ? each[0] : "[\n" + join(each, ",\n") + "]\n");
  }
  if (!paths.junit.empty()) write_text_file(paths.junit, to_junit(reports));
  if (!paths.html.empty()) write_text_file(paths.html, to_html(reports));
}

}  // namespace attncheck
