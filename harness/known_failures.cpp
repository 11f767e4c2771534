#include "harness/known_failures.h"

#include <algorithm>

#include "core/error.h"
#include "core/json.h"

namespace attncheck {
namespace {

std::string required_text(const Json& entry, const std::string& name) {
  std::string text = json_text(field(entry, name, "the entry"), name);
  if (text.empty()) reject("{} is empty", name);
  return text;
}

void expect_case_of(const Operation& operation, const std::filesystem::path& path) {
  const Case c = load_case(path);
  in_context(path.string(), [&] {
    if (c.op != operation.name) reject("the case is of {}, but the entry is of {}", c.op, operation.name);
    const Examination checked(c, operation.contract(c.contract));
  });
}

KnownFailure entry_from(const Json& entry, const std::filesystem::path& folder) {
  expect_fields(entry, "entry", {"op", "reason", "when", "kind", "backend", "case"});
  const Operation& operation = operation_named(required_text(entry, "op"));
  KnownFailure known{
      .op = operation.name, .reason = required_text(entry, "reason"), .when = Domain(operation.schema.knobs)};
  if (entry.contains("backend")) known.backend = required_text(entry, "backend");
  if (entry.contains("kind")) {
    const std::string kind = required_text(entry, "kind");
    expect_known("kind", kind, {kFaultNames.begin() + 1, kFaultNames.end()});
    known.kind = enum_named<Fault>("kind", kind, kFaultNames);
  }
  // Required, so that excusing a whole operation takes saying so.
  const Json& when = field(entry, "when", "the entry");
  expect_object(when, "when");
  for (const auto& item : when.items()) {
    known.when.restrict(item.key(), item.value());
    known.settings.push_back(item.key());
  }
  if (entry.contains("case")) {
    known.saved = folder / required_text(entry, "case");
    expect_case_of(operation, known.saved);
  }
  return known;
}

}  // namespace

// A trait such as `lk` has a value for each request, and one request is enough to fail a case.
bool KnownFailure::covers(const Traits& traits) const {
  return std::ranges::all_of(settings, [&](const std::string& name) {
    return std::ranges::any_of(
        traits, [&](const auto& trait) { return trait.first == name && when.allows(name, trait.second); });
  });
}

bool KnownFailure::excuses(const TrialResult& result) const {
  return result.verdict.failed() && kind.value_or(result.verdict.fault) == result.verdict.fault &&
         covers(result.traits);
}

bool KnownFailure::is_fixed() const {
  if (saved_verdict && saved_verdict->outcome != Outcome::skip)
    return saved_verdict->outcome == Outcome::pass;
  return failed == 0 && passed > 0;
}

std::string KnownFailure::text() const {
  Names parts{failed + passed == 0
                  ? "no generated case tested it"
                  : fmt::format("{} of its {} failed", failed, count_of(failed + passed, "case"))};
  if (saved_verdict) {
    const Names outcomes{"now passes", "is weak", "is skipped: " + saved_verdict->detail, "still fails"};
    parts.push_back(
        fmt::format("{} {}", saved.string(), outcomes[static_cast<size_t>(saved_verdict->outcome)]));
  }
  if (is_fixed() && failed == 0) parts.emplace_back("if it is mended, take it off the list");
  return join(parts, "; ");
}

std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path) {
  const std::string text = read_text_file(path);
  return in_context(path.string(), [&] {
    const Json json = parse_json_object(text, "the list of known failures");
    expect_fields(json, "top-level", {"known_failures"});
    const Json& entries = field(json, "known_failures", "the file");
    if (!entries.is_array()) reject("known_failures must be a list");
    std::vector<KnownFailure> all;
    for (const Json& entry : entries) {
      all.push_back(in_context(fmt::format("known_failures[{}]", all.size()),
                               [&] { return entry_from(entry, path.parent_path()); }));
    }
    return all;
  });
}

}  // namespace attncheck
