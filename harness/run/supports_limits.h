// Finds limits on settings that part the cases which a kernel refused from those which it took.
#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "core/json.h"
#include "harness/types/settings.h"

namespace attncheck {

// A setting's value as a number: an integer itself, a choice's position, or 0 for off and 1 for on.
using SettingCode = int64_t;

// `faulty` is any failure but a refusal.
enum class KernelAnswer : uint8_t { took, refused, faulty };

// Would the kernel take this value of a setting?
struct SettingQuestion {
  size_t setting = 0;  // its position among the operation's
  SettingCode code = 0;

  auto operator<=>(const SettingQuestion&) const = default;
};

inline constexpr int kMostAnswersNeeded = 8;  // to settle one

struct TriedCase {
  std::vector<std::vector<SettingCode>> codes;  // by setting, which a case may lack or have for each request
  KernelAnswer answer = KernelAnswer::took;
  std::optional<SettingQuestion> question;  // if the case was drawn to answer one
  size_t check = 0;  // the same number for refusals that seem to come from one of the kernel's checks
};

std::vector<std::vector<SettingCode>> codes_of(const Settings& settings, const SettingValues& values);
std::optional<SettingCode> off_code(const Setting& setting);
Value value_of(const Setting& setting, SettingCode code);

struct SettingLimit {
  size_t setting = 0;
  std::vector<SettingCode> only;  // sorted; if empty, any that the range allows
  SettingCode least = INT64_MIN;
  SettingCode most = INT64_MAX;
  SettingCode step = 1;

  bool allows(SettingCode code) const;
  bool excludes(const TriedCase& c) const;
  bool operator==(const SettingLimit&) const = default;
};
using SettingLimits = std::vector<SettingLimit>;  // at most one for each setting

bool excludes(const SettingLimits& limits, const TriedCase& c);

// Whether the limits leave in a case that the kernel refused.
bool allow_a_refusal(const SettingLimits& limits, const std::vector<TriedCase>& cases);

// Limits that exclude no faulty case, and every refused one if that can be done. None is redundant. They
// exclude a case that the kernel took only if it refuses a combination of values which it takes singly.
SettingLimits fit_limits(const Settings& settings, const std::vector<TriedCase>& cases);

// Values that the limits exclude, although no case has shown that the kernel refuses them for their own sake.
std::vector<SettingQuestion> open_questions(const Settings& settings, const SettingLimits& limits,
                                            const std::vector<TriedCase>& cases);

// The limits as far as questions have confirmed them, and widened to allow the `doubtful` values. A limit
// that only seems to explain some refusals could hide a wrong answer.
SettingLimits confirmed_limits(const Settings& settings, const SettingLimits& limits,
                               const std::vector<TriedCase>& cases,
                               const std::vector<SettingQuestion>& doubtful);

// The entry of `supports` that allows what both `limit` and `present` do.
Json supports_entry(const Setting& setting, const SettingLimit& limit, const AllowedSettings& present);

}  // namespace attncheck
