#include "harness/report/html.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/error.h"
#include "harness/ops/registry.h"
#include "harness/report/baseline.h"
#include "harness/report/heat.h"
#include "harness/report/html_style.h"
#include "harness/report/markup.h"
#include "harness/report/text.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using Reports = std::span<const RunReport>;

constexpr size_t kMostFailures = 200;  // of an operation on a backend; the others are counted

// A library's folder says little, and takes much room.
std::string short_name(const RunReport& report) {
  const std::string& name = report.options.backend;
  const size_t slash = name.rfind('/', name.find(':'));
  return markup(slash == std::string::npos ? name : name.substr(slash + 1));
}

const OperationReport* operation_of(const RunReport& report, const std::string& op) {
  const auto found = std::ranges::find(report.operations, op, &OperationReport::op);
  return found == report.operations.end() ? nullptr : &*found;
}

// Those that any of the runs has, in the order of the table of operations.
Names operations_of(Reports reports) {
  Names names;
  for (const Operation& operation : operations()) {
    const auto has = [&](const RunReport& report) { return operation_of(report, operation.name) != nullptr; };
    if (std::ranges::any_of(reports, has)) names.push_back(operation.name);
  }
  return names;
}

std::string warning(std::string_view label, const std::string& text) {
  return fmt::format("<p><b class=\"warn\">{}</b> {}</p>\n", label, markup(text));
}

std::string heading(Reports reports) {
  int64_t passed = 0;
  int64_t failed = 0;
  int64_t known = 0;
  RunResult result = RunResult::pass;
  bool is_incomplete = false;
  bool fails_baseline = false;
  std::string runs;
  for (const RunReport& report : reports) {
    passed += report.count(Outcome::pass);
    failed += report.count(Outcome::fail) - report.known();
    known += report.known();
    runs += fmt::format("<small>{}{}</small><br>\n", markup(run_title(report)),
                        report.options.settings.empty() ? "" : "; " + markup(join(report.options.settings)));
    for (const std::string& note : report.notes) runs += fmt::format("<small>{}</small><br>\n", markup(note));
    result = std::max(result, report.result());
    is_incomplete = is_incomplete || !report.incomplete.empty();
    if (!report.incomplete.empty()) runs += warning("Incomplete", report.incomplete);
    for (const OperationReport& operation : report.operations) {
      if (const std::string why = operation.undecided(); !why.empty())
        runs += warning("Undecided", operation.op + ": " + why);
      fails_baseline = fails_baseline || (operation.baseline && !operation.baseline->failure().empty());
    }
  }
  const char* state = is_incomplete                    ? "incomplete; "
                      : fails_baseline                 ? "fails its baseline; "
                      : result == RunResult::undecided ? "undecided; "
                                                       : "";
  const std::string title = fmt::format("{}{} failed, {} passed{}", state, failed, passed,
                                        known == 0 ? "" : ", " + count_of(known, "known failure"));
  return fmt::format(
      "<title>attncheck: {0}</title>\n</head>\n<body>\n<h1>attncheck: <span "
      "class=\"{1}\">{0}</span></h1>\n{2}",
      title, std::array{"good", "warn", "bad"}[static_cast<size_t>(result)], runs);
}

// A histogram of the passes, from no error on the left to the whole bound on the right.
std::string shares(const OperationReport& operation) {
  constexpr int kBins = 16;
  std::array<int64_t, kBins> counts{};
  double largest = 0;
  for (const CaseRecord& record : operation.cases) {
    if (record.result.verdict.outcome != Outcome::pass) continue;
    largest = std::max(largest, record.result.verdict.share);
    ++counts[std::clamp(static_cast<int>(record.result.verdict.share * kBins), 0, kBins - 1)];
  }
  if (largest == 0)
    return operation.count(Outcome::pass) > 0 ? R"(<small class="shares">no error</small>)" : "";
  std::string bars;
  for (int bin = 0; bin < kBins; ++bin) {
    if (counts[bin] == 0) continue;
    const int64_t height = 2 + 18 * counts[bin] / std::ranges::max(counts);
    bars += fmt::format(R"(<rect x="{}" y="{}" width="4" height="{}"/>)", 5 * bin, 20 - height, height);
  }
  return fmt::format(
      R"(<small class="shares"><svg viewBox="0 0 80 20" aria-hidden="true">{}</svg>≤ {:.2f}</small>)", bars,
      largest);
}

std::string anchor(size_t backend, const std::string& op) { return fmt::format("{}-{}", op, backend); }

std::string result_cell(const RunReport& report, size_t backend, const std::string& op) {
  const OperationReport* operation = operation_of(report, op);
  if (operation == nullptr) {
    const bool is_left_out = std::ranges::count(report.left_out, op, &LeftOut::op) > 0;
    if (is_left_out) return "<small>left out</small>";
    return report.incomplete.empty() ? "<small>not offered</small>" : "<small>not run</small>";
  }
  Names parts;
  const auto add = [&](int64_t count, const char* what, const char* style, bool links) {
    const std::string target = links ? fmt::format(R"( href="#{}")", anchor(backend, op)) : "";
    if (count > 0)
      parts.push_back(fmt::format(R"(<a class="{}"{}>{}&nbsp;{}</a>)", style, target, count, what));
  };
  add(operation->count(Outcome::fail) - operation->known(), "failed", "bad", true);
  add(operation->known(), "known", "warn", true);
  add(operation->count(Outcome::pass), "passed", "good", false);
  add(operation->count(Outcome::weak), "weak", "faint", false);
  add(operation->count(Outcome::skip), "skipped", "faint", false);
  if (operation->baseline && !operation->baseline->failure().empty())
    parts.emplace_back(R"(<b class="bad">fails its baseline</b>)");
  if (!operation->undecided().empty()) parts.emplace_back(R"(<b class="warn">undecided</b>)");
  return fmt::format(R"(<div class="cell"><span>{}</span>{}</div>)", join(parts), shares(*operation));
}

std::string results(Reports reports) {
  std::string html = "<h2>Results</h2>\n<div class=\"scroll\"><table>\n<thead><tr><td></td>";
  for (const RunReport& report : reports) html += fmt::format("<th>{}</th>", short_name(report));
  html += "</tr></thead>\n<tbody>\n";
  for (const std::string& op : operations_of(reports)) {
    html += fmt::format("<tr><th>{}</th>", op);
    for (size_t i = 0; i < reports.size(); ++i)
      html += fmt::format("<td>{}</td>", result_cell(reports[i], i, op));
    html += "</tr>\n";
  }
  html +=
      "</tbody></table></div>\n<p><small>Bars count the passes by their error as a share of its bound, from "
      "0 to 1. The figure is the largest.</small></p>\n";
  for (const RunReport& report : reports) {
    if (report.left_out.empty()) continue;
    html += fmt::format(
        "<details><summary><small>{} left out on {}</small></summary><small>{}</small></details>\n",
        count_of(std::ssize(report.left_out), "operation"), short_name(report),
        markup(left_out_text(report)));
  }
  return html;
}

std::string known_failures(Reports reports) {
  std::string html;
  for (const RunReport& report : reports) {
    for (const KnownFailure& known : report.known_failures) {
      html += fmt::format("<p><b class=\"{}\">{}</b> {} on {}: {} <small>{}</small></p>\n",
                          known.is_fixed() ? "good" : "warn", known.is_fixed() ? "Now passes" : "Known",
                          known.op, short_name(report), markup(known.reason), markup(known.text()));
    }
  }
  return html.empty() ? "" : "<h2>Known failures</h2>\n" + html;
}

// Rows run across, since there are more tokens than heads. Neighbours of one colour share a rectangle.
std::string heat_map(const ErrorMap& map, const std::string& summary) {
  const int64_t width = map.cell_rows();
  const int64_t height = map.cell_columns();
  std::string cells;
  for (int64_t y = 0; y < height; ++y) {
    const auto heat = [&](int64_t x) { return heat_of(map.cells[x * height + y]); };
    for (int64_t x = 0, end = 0; x < width; x = end) {
      while (end < width && heat(end) == heat(x)) ++end;
      cells +=
          fmt::format(R"(<rect class="h{}" x="{}" y="{}" width="{}" height=".9"/>)", heat(x), x, y, end - x);
    }
  }
  const auto axis = [](const char* style, const std::string& name, int64_t count) {
    return fmt::format(R"(<small class="axis{}"><span>{} 0</span><span>{}</span></small>)", style, name,
                       count > 1 ? std::to_string(count - 1) : "");
  };
  std::string key;
  for (size_t i = 0; i < kHeat.size(); ++i)
    key += fmt::format(R"(<span class="key"><i class="h{}"></i>{}</span> )", i, kHeat[i].second);
  return fmt::format(
      R"(<figure><div class="map">{}<svg viewBox="0 0 {} {}" height="{}" preserveAspectRatio="none" role="img" )"
      R"(aria-label="errors of {}">{}</svg><span></span>{}</div><figcaption>{}<br>The error of {} as a share )"
      R"(of its bound, before shrinking: {}</figcaption></figure>)",
      axis(" down", map.column_name, map.columns), width, height, std::clamp<int64_t>(16 * height, 40, 128),
      markup(map.output), cells, axis("", map.row_name, map.rows), key, markup(map.output), markup(summary));
}

std::string definitions(const Lines& lines) {
  std::string html;
  for (const auto& [label, text] : lines) {
    html += fmt::format(R"(<dt>{0}</dt><dd class="{0}">{1}</dd>)", label,
                        label == "replay" ? "<code>" + markup(text) + "</code>" : markup(text));
  }
  return html;
}

std::string failure(const RunReport& report, const std::string& op, const CaseRecord& record) {
  const CaseResult& result = record.result;
  const std::string lines = definitions(failure_lines(report, record));
  return fmt::format(
      "<article{}><h3>{} on {} <small>{}</small></h3>\n<div "
      "class=\"parts\"><dl>{}</dl>\n{}</div></article>\n",
      record.known.empty() ? "" : R"( class="known")", op, short_name(report), case_title(report, record),
      lines, result.verdict.map ? heat_map(*result.verdict.map, result.summary) : "");
}

// The new ones first, and of those the best explained. One for each cause is open, and the rest folded.
std::string failures(const RunReport& report, size_t backend, const OperationReport& operation) {
  std::vector<const CaseRecord*> failed;
  for (const CaseRecord& record : operation.cases) {
    if (record.result.verdict.failed()) failed.push_back(&record);
  }
  if (failed.empty()) return "";
  std::ranges::stable_sort(failed, {}, [](const CaseRecord* record) {
    return std::tuple(!record->known.empty(), record->result.diagnosis.cause.empty(),
                      record->result.shrink_steps == 0);
  });
  std::string open;
  std::string folded;
  size_t hidden = 0;
  std::set<std::string> causes;
  for (size_t i = 0; i < failed.size(); ++i) {
    const Diagnosis& diagnosis = failed[i]->result.diagnosis;
    const bool is_diagnosed = !diagnosis.likely.empty() || !diagnosis.unsure.empty();
    const bool is_open =
        failed[i]->known.empty() && (i == 0 || is_diagnosed) && causes.insert(diagnosis.cause).second;
    hidden += is_open ? 0 : 1;
    if (i < kMostFailures) (is_open ? open : folded) += failure(report, operation.op, *failed[i]);
  }
  if (failed.size() > kMostFailures)
    folded += fmt::format("<p>The other {} are saved in {}.</p>", failed.size() - kMostFailures,
                          markup(report.options.out.string()));
  if (hidden > 0) {
    open += fmt::format("<details><summary>{} of {} on {}</summary>\n{}</details>\n",
                        count_of(hidden, open.empty() ? "known failure" : "more failure"), operation.op,
                        short_name(report), folded);
  }
  const Lines together = all_failures_lines(operation);
  return fmt::format("<section id=\"{}\">\n{}{}</section>\n", anchor(backend, operation.op),
                     together.empty() ? "" : "<dl>" + definitions(together) + "</dl>\n", open);
}

std::string all_failures(Reports reports) {
  std::string html;
  for (size_t i = 0; i < reports.size(); ++i) {
    for (const OperationReport& operation : reports[i].operations) html += failures(reports[i], i, operation);
  }
  return html.empty() ? "" : "<h2>Failures</h2>\n" + html;
}

std::string baselines(Reports reports) {
  std::string html;
  for (const RunReport& report : reports) {
    for (const OperationReport& operation : report.operations) {
      if (!operation.baseline || operation.baseline->is_missing) continue;
      const std::string why = operation.baseline->failure();
      html +=
          fmt::format("<h3>{}</h3>\n{}<dl>{}</dl>\n", markup(baseline_title(report, operation)),
                      why.empty() ? "" : fmt::format("<p><b class=\"bad\">Fails</b> {}</p>\n", markup(why)),
                      definitions(baseline_lines(*operation.baseline)));
      int shown = 0;
      for (const BaselineRecord& stored : operation.baseline->cases) {
        if (stored.is_broken() && shown++ < kShownChanges)
          html += failure(report, operation.op, stored.record);
      }
    }
  }
  return html.empty() ? "" : "<h2>Baseline</h2>\n" + html;
}

std::string coverage(Reports reports) {
  std::string html = "<h2>Feature coverage</h2>\n<p><small>The passes that had each feature.</small></p>\n";
  for (const std::string& op : operations_of(reports)) {
    Names totals;
    std::string lists;
    for (const RunReport& report : reports) {
      const OperationReport* operation = operation_of(report, op);
      if (operation == nullptr) continue;
      const std::map<std::string, int64_t> passes = operation->coverage();
      size_t covered = 0;
      std::string items;
      for (const std::string& feature : operation->features) {
        const int64_t count = passes.at(feature);
        covered += count > 0 ? 1 : 0;
        items += fmt::format("<li{}>{} <b>{}</b></li>", count > 0 ? "" : R"( class="warn")", markup(feature),
                             count);
      }
      const size_t all = operation->features.size();
      totals.push_back(
          fmt::format(R"(<span class="{}">{} of {}</span>)", covered == all ? "good" : "warn", covered, all));
      lists += fmt::format("<small>{}</small><ul class=\"features\">{}</ul>\n", short_name(report), items);
    }
    if (!totals.empty())
      html +=
          fmt::format("<details><summary>{}: {}</summary>\n{}</details>\n", op, join(totals, " · "), lists);
  }
  return html;
}

}  // namespace

std::string to_html(Reports reports) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>{}</style>
{}{}{}{}{}{}</body>
</html>
)",
                     kHtmlStyle, heading(reports), results(reports), known_failures(reports),
                     all_failures(reports), baselines(reports), coverage(reports));
}

}  // namespace attncheck
