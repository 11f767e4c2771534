#include "harness/run/known_failures.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "core/json.h"
#include "core/spellings.h"
#include "harness/ops/registry.h"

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
    const CaseCheck checked(c, operation.contract(c.contract));
  });
}

KnownFailure entry_from(const Json& entry, const std::filesystem::path& folder) {
  expect_fields(entry, "entry", {"op", "reason", "when", "kind", "backend", "case", "race"});
  const Operation& operation = operation_named(required_text(entry, "op"));
  KnownFailure known{.op = operation.name,
                     .reason = required_text(entry, "reason"),
                     .when = AllowedSettings(operation.schema.settings)};
  if (entry.contains("backend")) known.backend = required_text(entry, "backend");
  if (entry.contains("race")) {
    known.race = json_names(entry.at("race"), "race");
    if (known.race.size() != 2) reject("race must be two call chains, as the failure prints them");
    for (const char* name : {"when", "kind", "case"}) {
      if (entry.contains(name))
        reject("an entry for a race goes by its call chains alone, and takes no {}", name);
    }
    return known;
  }
  if (entry.contains("kind")) {
    const std::string kind = known_spelling("kind", required_text(entry, "kind"),
                                            {kFailureKindNames.begin() + 1, kFailureKindNames.end()});
    known.kind = enum_named<FailureKind>("kind", kind, kFailureKindNames);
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

bool saved_case_passes(const KnownFailure& known) {
  return known.saved_verdict && known.saved_verdict->outcome == Outcome::pass;
}

// For each value that a case gives to the setting, in order.
std::vector<bool> allowed(const AllowedSettings& when, const SettingValues& setting_values,
                          const std::string& setting) {
  std::vector<bool> each;
  for (const auto& [name, value] : setting_values) {
    if (name == setting) each.push_back(when.allows(name, value));
  }
  return each;
}

}  // namespace

bool KnownFailure::applies_to(const std::string& operation, const std::string& backend_name) const {
  return op == operation && (backend.empty() || backend == backend_name);
}

// Of a setting with several values, one is enough to fail a case. Only `lq` and `lk` come in pairs, one for
// each request.
bool KnownFailure::covers(const SettingValues& setting_values) const {
  for (const std::string& name : settings) {
    if (std::ranges::none_of(allowed(when, setting_values, name), std::identity{})) return false;
  }
  if (!contains(settings, "lq") || !contains(settings, "lk")) return true;
  const std::vector<bool> queries = allowed(when, setting_values, "lq");
  const std::vector<bool> keys = allowed(when, setting_values, "lk");
  for (size_t b = 0; b < std::min(queries.size(), keys.size()); ++b) {
    if (queries[b] && keys[b]) return true;
  }
  return false;
}

bool KnownFailure::excuses(const CaseResult& result) const {
  if (!race.empty()) return false;
  const FailureKind found = result.verdict.kind;
  const bool is_its_kind =
      kind ? found == *kind : found == FailureKind::wrong || found == FailureKind::not_finite;
  return result.verdict.failed() && is_its_kind && !saved_case_passes(*this) && covers(result.setting_values);
}

bool KnownFailure::is_fixed() const {
  if (saved_verdict && saved_verdict->outcome != Outcome::skip)
    return saved_verdict->outcome == Outcome::pass;
  return failed == 0 && passed > 0;
}

std::string KnownFailure::text() const {
  if (saved_case_passes(*this))
    return fmt::format("{} now passes, so the entry excuses nothing; take it off the list", saved.string());
  Names parts{failed + passed == 0 ? "no generated case tested it"
                                   : fmt::format("{} of its {} {}", failed, count_of(failed + passed, "case"),
                                                 race.empty() ? "failed" : "had the race")};
  if (saved_verdict) {
    const bool is_skipped = saved_verdict->outcome == Outcome::skip;
    const char* outcome = saved_verdict->failed() ? " still fails" : " is weak";
    parts.push_back(saved.string() + (is_skipped ? " is skipped: " + saved_verdict->detail : outcome));
  }
  if (is_fixed()) parts.emplace_back("if it is fixed, take it off the list");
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

KernelFn excusing_races(KernelFn kernel, const std::vector<KnownFailure>& entries,
                        const std::string& backend) {
  return [kernel = std::move(kernel), entries, backend](const Call& call) {
    CallResult result = kernel(call);
    if (result.verdict.kind != FailureKind::race) return result;
    const auto unlisted = std::ranges::find_if(result.work.races, [&](const Race& race) {
      return std::ranges::none_of(entries, [&](const KnownFailure& known) {
        return known.applies_to(call.op, backend) && known.lists(race);
      });
    });
    result.verdict = unlisted == result.work.races.end() ? Verdict{} : race_verdict(*unlisted);
    return result;
  };
}

}  // namespace attncheck
