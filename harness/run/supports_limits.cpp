#include "harness/run/supports_limits.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <map>
#include <numeric>
#include <set>

namespace attncheck {
namespace {

using TriedCases = std::vector<const TriedCase*>;
using Codes = std::vector<SettingCode>;

constexpr size_t kLongestList = 6;       // of integers, in a limit
constexpr size_t kCommonIntegers = 10;   // that are asked about, for each limited setting
constexpr size_t kMostCombinations = 3;  // that the limits may cut through
constexpr size_t kRefusalsToCutBy = 16;  // whose values are tried as the place of such a cut

bool is_integer(const Setting& setting) { return setting.kind == Setting::Kind::integer; }

Codes codes_in(const TriedCases& cases, size_t setting) {
  std::set<SettingCode> seen;
  for (const TriedCase* c : cases) seen.insert(c->codes[setting].begin(), c->codes[setting].end());
  return {seen.begin(), seen.end()};
}

// Of a setting that is not an integer.
Codes every_code(const Setting& setting) {
  Codes codes(setting.kind == Setting::Kind::choice ? setting.choices.size() : 2);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

int64_t count_excluded(const SettingLimit& limit, const TriedCases& cases) {
  return std::ranges::count_if(cases, [&](const TriedCase* c) { return limit.excludes(*c); });
}

// Limits that allow all of `taken`, the narrowest first.
SettingLimits integer_limits(const Setting& setting, size_t index, const Codes& taken) {
  if (const auto off = off_code(setting)) {
    SettingLimits limits{{.setting = index, .most = taken.back()}};
    if (taken.front() > *off) limits.push_back({.setting = index, .least = *off + 1});
    return limits;
  }
  SettingLimits limits;
  if (taken.size() <= kLongestList) limits.push_back({index, taken});
  if (std::ranges::all_of(taken,
                          [](SettingCode n) { return std::has_single_bit(static_cast<uint64_t>(n)); })) {
    Codes powers;
    for (SettingCode n = taken.front(); n <= taken.back(); n *= 2) powers.push_back(n);
    limits.push_back({index, powers});
  }
  SettingCode step = 0;
  for (const SettingCode n : taken) step = std::gcd(step, n);
  if (step > 1) limits.push_back({.setting = index, .step = step});
  limits.push_back({.setting = index, .least = taken.front()});
  limits.push_back({.setting = index, .most = taken.back()});
  return limits;
}

// Every limit that excludes none of `kept`. A kernel is likeliest to lack a feature, then a type or form, and
// least likely a size, so they come in the opposite order. A setting that follows from others is declared
// after them, and so comes before them here.
SettingLimits harmless_limits(const Settings& settings, const TriedCases& kept) {
  SettingLimits sizes;
  SettingLimits choices;
  SettingLimits features;
  for (size_t index = settings.size(); index-- > 0;) {
    const Setting& setting = settings[index];
    const Codes taken = codes_in(kept, index);
    if (taken.empty()) continue;
    const bool is_always_off = taken.size() == 1 && taken[0] == off_code(setting);
    if (is_integer(setting) && !is_always_off) {
      for (const SettingLimit& limit : integer_limits(setting, index, taken)) sizes.push_back(limit);
    } else if (is_integer(setting) || taken != every_code(setting)) {
      (is_always_off ? features : choices).push_back({index, taken});
    }
  }
  sizes.insert(sizes.end(), choices.begin(), choices.end());
  sizes.insert(sizes.end(), features.begin(), features.end());
  return sizes;
}

// The limits that exclude one value of a setting.
SettingLimits limits_against(const Setting& setting, size_t index, SettingCode code) {
  if (!is_integer(setting)) {
    Codes others = every_code(setting);
    std::erase(others, code);
    return others.empty() ? SettingLimits{} : SettingLimits{{index, others}};
  }
  if (const auto off = off_code(setting); off && code != *off) return {{index, {*off}}};
  return {{.setting = index, .most = code - 1}, {.setting = index, .least = code + 1}};
}

// For refusals that no single value explains: the limit that excludes most of them, at the least cost in
// cases that the kernel took. It excludes no faulty case. Questions gather at the edge of an earlier cut, so
// moving that edge may cost most of the cases.
std::optional<SettingLimit> cut_through(const Settings& settings, const TriedCases& refused,
                                        const TriedCases& kept, const SettingLimits& cuts) {
  TriedCases faulty = kept;
  std::erase_if(faulty, [](const TriedCase* c) { return c->answer != KernelAnswer::faulty; });
  const TriedCases some(refused.begin(), refused.begin() + std::min(refused.size(), kRefusalsToCutBy));
  std::optional<SettingLimit> best;
  double best_score = 0;
  for (size_t index = 0; index < settings.size(); ++index) {
    for (const SettingCode code : codes_in(some, index)) {
      for (const SettingLimit& limit : limits_against(settings[index], index, code)) {
        if (count_excluded(limit, faulty) > 0) continue;
        const double gain = static_cast<double>(count_excluded(limit, refused)) / std::ssize(refused);
        const double loss = static_cast<double>(count_excluded(limit, kept)) / std::ssize(kept);
        const bool moves_a_cut = gain == 1 && std::ranges::count(cuts, index, &SettingLimit::setting) > 0;
        if (loss > 0.75 * gain && !moves_a_cut) continue;  // it hardly tells refusals from other cases
        const double score = gain - loss / 2;
        if (score <= best_score) continue;
        best = limit;
        best_score = score;
      }
    }
  }
  return best;
}

// Drops, from first to last, each limit that excludes only refusals which the others exclude too.
SettingLimits without_redundant(const SettingLimits& limits, const TriedCases& refused) {
  std::vector<std::vector<size_t>> excluded(limits.size());
  std::vector<int> excluders(refused.size());
  for (size_t i = 0; i < limits.size(); ++i) {
    for (size_t r = 0; r < refused.size(); ++r) {
      if (!limits[i].excludes(*refused[r])) continue;
      excluded[i].push_back(r);
      ++excluders[r];
    }
  }
  SettingLimits needed;
  for (size_t i = 0; i < limits.size(); ++i) {
    if (std::ranges::any_of(excluded[i], [&](size_t r) { return excluders[r] == 1; })) {
      needed.push_back(limits[i]);
    } else {
      for (const size_t r : excluded[i]) --excluders[r];
    }
  }
  return needed;
}

SettingLimits one_for_each_setting(const SettingLimits& limits) {
  std::map<size_t, SettingLimit> by_setting;
  for (const SettingLimit& limit : limits) {
    SettingLimit& both = by_setting.try_emplace(limit.setting, limit).first->second;
    if (both.only.empty()) both.only = limit.only;
    both.least = std::max(both.least, limit.least);
    both.most = std::min(both.most, limit.most);
    both.step = std::lcm(both.step, limit.step);
    Codes only = both.only;
    std::erase_if(only, [&](SettingCode code) { return !both.allows(code) || !limit.allows(code); });
    both.only = only;
  }
  SettingLimits joined;
  for (const auto& entry : by_setting) joined.push_back(entry.second);
  return joined;
}

// The multiple of `step` strictly between the two that has the most zeros at its binary end.
std::optional<SettingCode> roundest_between(SettingCode low, SettingCode high, SettingCode step) {
  for (SettingCode unit = step << 31; unit >= step; unit /= 2) {
    const SettingCode multiple = round_up(std::max<SettingCode>(low + 1, 0), unit);
    if (multiple < high) return multiple;
  }
  return std::nullopt;
}

// The commonest values in the cases, and those that find where a range ends.
Codes integers_to_ask(const SettingLimit& limit, const std::vector<TriedCase>& cases,
                      const std::set<SettingCode>& refused) {
  std::map<SettingCode, int64_t> counts;
  for (const TriedCase& c : cases) {
    if (c.question) continue;
    for (const SettingCode code : c.codes[limit.setting]) ++counts[code];
  }
  Codes codes;
  for (const auto& entry : counts) codes.push_back(entry.first);
  if (codes.empty()) return {};
  const auto [lowest, highest] = std::pair(codes.front(), codes.back());
  std::ranges::stable_sort(codes, [&](SettingCode a, SettingCode b) { return counts[a] > counts[b]; });
  codes.resize(std::min(codes.size(), kCommonIntegers));
  if (!limit.only.empty()) return codes;
  for (const auto& [code, count] : counts) {  // one that only the step excludes
    if (code < limit.least || code > limit.most || limit.allows(code)) continue;
    codes.push_back(code);
    break;
  }
  if (limit.most < highest) {
    const auto above = refused.upper_bound(limit.most);
    if (const auto code =
            roundest_between(limit.most, above == refused.end() ? highest + 1 : *above, limit.step))
      codes.push_back(*code);
  }
  if (limit.least > lowest) {
    const auto above = refused.lower_bound(limit.least);
    const SettingCode below = above == refused.begin() ? lowest - 1 : *std::prev(above);
    if (const auto code = roundest_between(below, limit.least, limit.step)) codes.push_back(*code);
  }
  return codes;
}

// By setting: the values that questions have shown to be refused for their own sake. That is not so if
// another limit excludes the case too, or if the same check also refuses cases inside the limits.
std::map<size_t, std::set<SettingCode>> refused_values(const SettingLimits& limits,
                                                       const std::vector<TriedCase>& cases) {
  std::set<size_t> unexplained;
  bool has_faults = false;
  for (const TriedCase& c : cases) {
    has_faults = has_faults || c.answer == KernelAnswer::faulty;
    if (c.answer == KernelAnswer::refused && !excludes(limits, c)) unexplained.insert(c.check);
  }
  struct Answers {
    int taken = 0;
    int refused = 0;
    int discounted = 0;  // refusals that may have another cause
  };
  std::map<SettingQuestion, Answers> by_question;
  for (const TriedCase& c : cases) {
    if (!c.question) continue;
    const auto is_other_cause = [&](const SettingLimit& limit) {
      return limit.setting != c.question->setting && limit.excludes(c);
    };
    Answers& answers = by_question[*c.question];
    if (c.answer != KernelAnswer::refused) {
      ++answers.taken;
    } else if (unexplained.contains(c.check) || std::ranges::any_of(limits, is_other_cause)) {
      ++answers.discounted;
    } else {
      ++answers.refused;
    }
  }
  // A value may be refused only together with another. The more cases it gets, the likelier a fault in the
  // rest is to show.
  std::map<size_t, std::set<SettingCode>> refused;
  for (const auto& [question, answers] : by_question) {
    const int enough = has_faults || answers.taken > 0 || !unexplained.empty() ? kMostAnswersNeeded : 2;
    if (answers.refused > answers.discounted &&
        answers.taken + answers.refused + answers.discounted >= enough)
      refused[question.setting].insert(question.code);
  }
  return refused;
}

// `refused` has at least one value that the limit excludes.
SettingLimit widened(const Setting& setting, SettingLimit limit, const std::set<SettingCode>& refused,
                     const std::set<SettingCode>& doubtful) {
  if (!limit.only.empty()) {
    if (is_integer(setting) && limit.only == Codes{off_code(setting).value_or(INT64_MIN)}) return limit;
    Codes both;
    std::ranges::set_union(limit.only, doubtful, std::back_inserter(both));
    return {limit.setting, both};
  }
  const auto above = refused.upper_bound(limit.most);
  if (above == refused.end()) {
    limit.most = INT64_MAX;
  } else if (doubtful.upper_bound(limit.most) != doubtful.lower_bound(*above)) {
    limit.most = *above - 1;
  }
  const auto inside = refused.lower_bound(limit.least);
  if (inside == refused.begin()) {
    limit.least = INT64_MIN;
  } else if (doubtful.upper_bound(*std::prev(inside)) != doubtful.lower_bound(limit.least)) {
    limit.least = *std::prev(inside) + 1;
  }
  if (std::none_of(inside, above, [&](SettingCode code) { return code % limit.step != 0; })) limit.step = 1;
  return limit;
}

Json range_entry(const Setting& setting, const SettingLimit& limit, const Json& present) {
  const auto given = [&](const char* name, int64_t usual) {
    return present.is_object() ? present.at(name).get<int64_t>() : usual;
  };
  const std::optional<SettingCode> off = off_code(setting);
  const bool is_always_on = present == Json::array({true});
  const int64_t step = std::lcm(limit.step, given("multiple_of", 1));
  const int64_t least = std::max(limit.least, is_always_on ? *off + 1 : given("min", setting.least));
  const int64_t most = std::min(limit.most, given("max", setting.most));
  if (off && least == *off + 1 && most == setting.most && step == 1) return true;
  if (!off && (most - least) / step < 3) {
    Json few = Json::array();
    for (int64_t n = round_up(least, step); n <= most; n += step) few.push_back(n);
    return few;
  }
  Json range = Json::object();
  if (least > setting.least) range["min"] = least;
  if (most < setting.most) range["max"] = most;
  if (step > 1) range["multiple_of"] = step;
  return range;
}

}  // namespace

std::vector<Codes> codes_of(const Settings& settings, const SettingValues& values) {
  std::vector<Codes> codes(settings.size());
  for (const auto& [name, value] : values) {
    const auto setting = std::ranges::find(settings, name, &Setting::name);
    if (setting == settings.end()) continue;
    Codes& own = codes[setting - settings.begin()];
    if (is_integer(*setting)) {
      own.push_back(std::get<int64_t>(value));
    } else if (setting->kind == Setting::Kind::choice) {
      own.push_back(std::ranges::find(setting->choices, to_string(value)) - setting->choices.begin());
    } else if (setting->off) {
      own.push_back(value == *setting->off ? 0 : 1);
    }
  }
  return codes;
}

std::optional<SettingCode> off_code(const Setting& setting) {
  if (!setting.off) return std::nullopt;
  return codes_of({setting}, {{setting.name, *setting.off}})[0][0];
}

Value value_of(const Setting& setting, SettingCode code) {
  if (is_integer(setting)) return code;
  if (setting.kind == Setting::Kind::choice) return setting.choices.at(code);
  return code == 0 ? *setting.off : Value(true);
}

bool SettingLimit::allows(SettingCode code) const {
  return code >= least && code <= most && code % step == 0 &&
         (only.empty() || std::binary_search(only.begin(), only.end(), code));
}

bool SettingLimit::excludes(const TriedCase& c) const {
  const Codes& codes = c.codes[setting];
  return !std::all_of(codes.begin(), codes.end(), [this](SettingCode code) { return allows(code); });
}

bool excludes(const SettingLimits& limits, const TriedCase& c) {
  return std::ranges::any_of(limits, [&](const SettingLimit& limit) { return limit.excludes(c); });
}

bool allow_a_refusal(const SettingLimits& limits, const std::vector<TriedCase>& cases) {
  return std::ranges::any_of(
      cases, [&](const TriedCase& c) { return c.answer == KernelAnswer::refused && !excludes(limits, c); });
}

SettingLimits fit_limits(const Settings& settings, const std::vector<TriedCase>& cases) {
  TriedCases refused;
  TriedCases kept;
  for (const TriedCase& c : cases) (c.answer == KernelAnswer::refused ? refused : kept).push_back(&c);
  const SettingLimits without_cuts = harmless_limits(settings, kept);
  SettingLimits limits = without_cuts;
  for (SettingLimits cuts;;) {
    TriedCases unexplained = refused;
    for (auto limit = limits.rbegin(); limit != limits.rend(); ++limit)
      std::erase_if(unexplained, [&](const TriedCase* c) { return limit->excludes(*c); });
    if (unexplained.empty()) return one_for_each_setting(without_redundant(limits, refused));
    const std::optional<SettingLimit> cut = cut_through(settings, unexplained, kept, cuts);
    if (cut) cuts.push_back(*cut);
    if (!cut || one_for_each_setting(cuts).size() > kMostCombinations)
      return one_for_each_setting(without_redundant(without_cuts, refused));
    std::erase_if(kept, [&](const TriedCase* c) { return cut->excludes(*c); });
    limits = harmless_limits(settings, kept);
    limits.insert(limits.end(), cuts.begin(), cuts.end());
  }
}

std::vector<SettingQuestion> open_questions(const Settings& settings, const SettingLimits& limits,
                                            const std::vector<TriedCase>& cases) {
  std::map<size_t, std::set<SettingCode>> refused = refused_values(limits, cases);
  std::vector<SettingQuestion> questions;
  for (const SettingLimit& limit : limits) {
    const Setting& setting = settings[limit.setting];
    const std::set<SettingCode>& settled = refused[limit.setting];
    for (const SettingCode code :
         is_integer(setting) ? integers_to_ask(limit, cases, settled) : every_code(setting)) {
      if (!limit.allows(code) && !settled.contains(code)) questions.push_back({limit.setting, code});
    }
  }
  return questions;
}

SettingLimits confirmed_limits(const Settings& settings, const SettingLimits& limits,
                               const std::vector<TriedCase>& cases,
                               const std::vector<SettingQuestion>& doubtful) {
  std::map<size_t, std::set<SettingCode>> refused = refused_values(limits, cases);
  SettingLimits confirmed;
  for (const SettingLimit& limit : limits) {
    const std::set<SettingCode>& own = refused[limit.setting];
    if (std::ranges::all_of(own, [&](SettingCode code) { return limit.allows(code); })) continue;
    std::set<SettingCode> codes;
    for (const SettingQuestion& question : doubtful) {
      if (question.setting == limit.setting) codes.insert(question.code);
    }
    confirmed.push_back(widened(settings[limit.setting], limit, own, codes));
  }
  return confirmed;
}

Json supports_entry(const Setting& setting, const SettingLimit& limit, const AllowedSettings& present) {
  const std::vector<Value> listed = present.listed(setting.name);
  Json entry = Json::array();
  const auto add = [&](const Value& value) {
    if (present.allows(setting.name, value))
      entry.push_back(value == setting.off ? Json(false) : to_json(value));
  };
  if (!listed.empty()) {
    if (setting.off && limit.allows(*off_code(setting))) add(*setting.off);
    for (const Value& value : listed) {
      if (limit.allows(codes_of({setting}, {{setting.name, value}})[0].at(0))) add(value);
    }
  } else if (limit.only.empty()) {
    entry = range_entry(setting, limit, present.to_json().at(setting.name));
  } else {
    for (const SettingCode code : limit.only) add(value_of(setting, code));
  }
  return entry.is_array() && entry.size() == 1 ? entry[0] : entry;
}

}  // namespace attncheck
