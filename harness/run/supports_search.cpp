#include "harness/run/supports_search.h"

#include <rapidcheck.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/generate/draw.h"
#include "harness/run/run_report.h"

namespace attncheck {
namespace {

constexpr size_t kCasesToCount = 100;   // as they are usually drawn, to learn which values are common
constexpr int64_t kEnoughTaken = 20;    // cases, for their values to say what the kernel takes
constexpr int kMostRounds = 3;          // of asking one question, each of up to kMostAnswersNeeded cases
constexpr int kTakenBeforeAsking = 3;   // in a row, or a refusal would too often have another cause
constexpr int64_t kLeastVerifying = 5;  // fresh cases that the kernel must take, however slow it is

// Shares of the time after which the search stops guessing, starts to hurry, and stops asking. The rest is
// for verifying.
constexpr double kGuessingShare = 0.5;
constexpr double kUnhurriedShare = 0.4;
constexpr double kAskingShare = 0.85;

// Refusals whose messages differ only in their numbers most likely come from one check. A Python kernel's
// message ends with a line's number, which is kept.
size_t check_of(std::string message) {
  const size_t kept = std::min(message.rfind(", line "), message.size());
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  message.erase(std::remove_if(message.begin(), message.begin() + kept, is_digit), message.begin() + kept);
  return std::hash<std::string>()(message);
}

// Python code checks its arguments with these exceptions, and gets a KeyError for an input that a case lacks.
// Any other, such as an IndexError, is more likely a bug. Only a Python kernel's message ends with a line.
bool seems_accidental(const std::string& message) {
  if (!message.ends_with(')') || message.find(", line ") == std::string::npos) return false;
  const std::string type = message.substr(0, message.find_first_of(": "));
  return !type.ends_with("AssertionFailure") &&
         !contains({"AssertionError", "NotImplementedError", "ValueError", "TypeError", "KeyError"}, type);
}

// Nothing for a skip, and for the pass of an empty case, from which many kernels return before their checks.
std::optional<KernelAnswer> answer_in(const Verdict& verdict, bool is_empty) {
  if (verdict.failed()) return verdict.refusal ? KernelAnswer::refused : KernelAnswer::faulty;
  if (verdict.outcome == Outcome::skip || is_empty) return std::nullopt;
  return KernelAnswer::took;
}

// CaseSource::draw goes on for much longer before it gives up, which can take seconds.
bool has_cases(const CaseSource& source, int64_t index) {
  constexpr int kAttempts = 100;
  const DrawContext context{source.contract, source.size, index, source.most_trials};
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Draw choices(Steering{KeyedRandom(index)[attempt].bits()}, source.allowed);
    source.operation->generator(choices, context);
    if (choices.conflict().empty()) return true;
  }
  return false;
}

// As a run under the narrower contract would, this drops the model's kinds of layer that it rules out.
CaseSource with_allowed_kinds(CaseSource source) {
  const auto is_ruled_out = [&](const CaseKind& kind) {
    try {
      AllowedSettings allowed = source.allowed;
      for (const std::string& pin : kind.pins) allowed.pin(pin);
      return false;
    } catch (const BadInput&) {
      return true;
    }
  };
  if (std::erase_if(source.kinds, is_ruled_out) > 0 && source.kinds.empty())
    reject("no kind of layer is left");
  return source;
}

class LimitSearch {
 public:
  LimitSearch(const CaseSource& source, const OperationReport& report, const KernelFn& kernel, Seconds time)
      : source_(source),
        settings_(source.operation->schema.settings),
        kernel_(kernel),
        time_(time),
        run_length_(std::clamp<int64_t>(std::ssize(report.cases), 50, 200)) {
    for (const CaseRecord& record : report.cases) {
      const CaseResult& result = record.result;
      const auto answer = answer_in(result.verdict, result.is_empty);
      if (answer && !result.setting_values.empty())
        add_case(result.setting_values, *answer, {}, result.verdict);
    }
  }

  FoundLimits run() {
    const auto recorded = std::ssize(cases_);
    if (!find_taken_case()) return {};
    vary_taken_cases();
    if (!refit()) return {};
    bool is_finished = false;
    while (has_time(1)) {
      const std::optional<SettingQuestion> question = next_question();
      is_finished = !question && verified_ >= kLeastVerifying;
      const bool asks =
          question && has_time(kAskingShare) && (has_sound_limits() || !has_time(kUnhurriedShare));
      if (!asks && in_a_row_ >= run_length_) break;
      if (!(asks ? ask(*question) : verify())) return {};
    }
    const SettingLimits confirmed = confirmed_limits(settings_, limits_, cases_, doubtful_questions());
    const auto verifies = [&](const TriedCase& c) {
      return c.answer != KernelAnswer::refused && !excludes(confirmed, c);
    };
    if (std::count_if(cases_.begin() + recorded, cases_.end(), verifies) < kLeastVerifying) return {};
    const auto is_faulty = [](const TriedCase& c) { return c.answer == KernelAnswer::faulty; };
    return {confirmed, is_finished, allow_a_refusal(confirmed, cases_),
            std::ranges::any_of(cases_, is_faulty), accidents_behind(confirmed)};
  }

 private:
  void add_case(const SettingValues& values, KernelAnswer answer, std::optional<SettingQuestion> question,
                const Verdict& verdict) {
    cases_.push_back({codes_of(settings_, values), answer, question, check_of(verdict.detail)});
    if (answer == KernelAnswer::refused && seems_accidental(verdict.detail))
      accidents_.try_emplace(cases_.back().check, verdict.detail);
  }

  std::map<size_t, std::string> accidents_behind(const SettingLimits& limits) const {
    std::map<size_t, std::string> by_setting;
    for (const TriedCase& c : cases_) {
      const auto leaves_out = [&](const SettingLimit& limit) { return limit.excludes(c); };
      if (accidents_.contains(c.check) && std::ranges::count_if(limits, leaves_out) == 1)
        by_setting.try_emplace(std::ranges::find_if(limits, leaves_out)->setting, accidents_.at(c.check));
    }
    return by_setting;
  }

  bool has_time(double share) const { return std::chrono::steady_clock::now() - start_ < time_ * share; }

  bool has_sound_limits() const { return taken_in_a_row_ >= kTakenBeforeAsking; }

  CaseSource within(const SettingLimits& limits) const {
    CaseSource narrow = source_;
    for (const SettingLimit& limit : limits) {
      const Setting& setting = settings_[limit.setting];
      narrow.allowed.restrict(setting.name, supports_entry(setting, limit, source_.allowed));
    }
    narrow.contract.supports = narrow.allowed;
    // The lengths of --shapes could neither keep to a limit nor answer a question.
    for (CaseKind& kind : narrow.kinds) kind.batches = nullptr;
    return narrow;
  }

  // A quick case that the run did not have.
  std::optional<KernelAnswer> try_new(const SettingLimits& limits,
                                      std::optional<SettingQuestion> question = {}) {
    return try_case(new_cases_++, question, [&] {
      CaseSource narrow = within(limits);
      narrow.size = Size::quick;
      narrow.seed = ~source_.seed;
      if (question) {
        const Setting& setting = settings_[question->setting];
        narrow.allowed.pin(setting.name + "=" + to_string(value_of(setting, question->code)));
        narrow.contract.supports = narrow.allowed;
      }
      return narrow;
    });
  }

  // Nothing if no case fits, or if the case tells nothing.
  std::optional<KernelAnswer> try_case(int64_t index, std::optional<SettingQuestion> question,
                                       const std::function<CaseSource()>& make_source) {
    std::optional<CaseCheck> check;
    SettingValues values;
    try {
      const CaseSource narrow = with_allowed_kinds(make_source());
      if (!has_cases(narrow, index)) return std::nullopt;
      const AnySpec spec = narrow.draw_unplanned(index).value();
      values = spec.setting_values;
      check.emplace(narrow.build(spec), narrow.contract);
    } catch (const BadInput&) {
      return std::nullopt;
    }
    for (const auto& value : check->setting_values()) values.push_back(value);
    const Verdict& verdict = check->run(kernel_);
    const auto answer = answer_in(verdict, check->is_empty());
    if (answer) add_case(values, *answer, question, verdict);
    return answer;
  }

  bool has_taken_case() const {
    return std::ranges::any_of(cases_, [](const TriedCase& c) { return c.answer != KernelAnswer::refused; });
  }

  // What a kernel that takes little is likeliest to take: no feature that many cases lack, and the commonest
  // types, forms and sizes.
  SettingLimits plain_limits() const {
    SettingLimits limits;
    for (size_t index = 0; index < settings_.size(); ++index) {
      std::map<SettingCode, int64_t> counts;
      int64_t total = 0;
      for (const TriedCase& c : cases_) {
        for (const SettingCode code : c.codes[index]) ++counts[code];
        total += std::ssize(c.codes[index]);
      }
      int64_t most = 0;
      for (const auto& entry : counts) most = std::max(most, entry.second);
      SettingLimit limit{index};
      if (const auto off = off_code(settings_[index])) {
        if (5 * counts[*off] > 2 * total) limit.only = {*off};
      } else if (10 * most > total) {
        for (const auto& [code, count] : counts) {
          if (2 * count >= most) limit.only.push_back(code);
        }
      }
      if (!limit.only.empty()) limits.push_back(limit);
    }
    return limits;
  }

  // The last case of the check that was met and varied least, which has probably passed the other checks.
  const TriedCase& case_to_vary() {
    std::map<size_t, std::pair<int, size_t>> by_check;  // how often; its last case
    for (size_t i = 0; i < cases_.size(); ++i) {
      auto& entry = by_check.try_emplace(cases_[i].check, varied_[cases_[i].check], i).first->second;
      entry = {entry.first + 1, i};
    }
    const auto& [check, entry] =
        *std::ranges::min_element(by_check, {}, [](const auto& e) { return e.second; });
    ++varied_[check];
    return cases_[entry.second];
  }

  // Two guesses in three are plain cases. The third keeps some settings of a case that came far.
  bool find_taken_case() {
    for (size_t n = cases_.size(); n < kCasesToCount && !has_taken_case() && has_time(kGuessingShare); ++n)
      try_new({});
    if (has_taken_case() || cases_.empty()) return has_taken_case();
    const SettingLimits plain = plain_limits();
    const int64_t guesses = std::ssize(settings_) * std::ssize(settings_) / 3;  // about 750 for attention
    for (int64_t guess = 0; guess < guesses && has_time(kGuessingShare); ++guess) {
      const KeyedRandom random = KeyedRandom(source_.seed)("guess")[guess];
      SettingLimits limits = plain;
      if (guess % 3 == 2) {
        limits.clear();
        for (std::vector<SettingCode> codes : case_to_vary().codes) {
          std::ranges::sort(codes);
          limits.push_back({limits.size(), codes});
        }
      }
      std::erase_if(limits, [&](const SettingLimit& limit) {
        return limit.only.empty() || random[limit.setting].chance(guess % 3 == 2 ? 0.25 : 0.1);
      });
      if (try_new(limits).value_or(KernelAnswer::refused) != KernelAnswer::refused) return true;
    }
    return false;
  }

  // Limits to the values that the kernel is known to take.
  SettingLimits known_values() const {
    SettingLimits limits;
    for (size_t index = 0; index < settings_.size(); ++index) {
      std::set<SettingCode> codes;
      for (const TriedCase& c : cases_) {
        if (c.answer != KernelAnswer::refused) codes.insert(c.codes[index].begin(), c.codes[index].end());
      }
      if (!codes.empty()) limits.push_back({index, {codes.begin(), codes.end()}});
    }
    return limits;
  }

  // While the kernel has taken only a few cases, their sizes would seem to explain every refusal. So each
  // setting in which most cases differ from them is set free in turn, and stays free if the kernel does not
  // object.
  void vary_taken_cases() {
    const std::vector<TriedCase> earlier = cases_;
    if (std::ranges::count_if(
            earlier, [](const TriedCase& c) { return c.answer != KernelAnswer::refused; }) >= kEnoughTaken)
      return;
    std::set<size_t> freed;
    for (size_t index = 0; index < settings_.size() && has_time(kUnhurriedShare); ++index) {
      SettingLimits limits = known_values();
      const auto own = std::ranges::find(limits, index, &SettingLimit::setting);
      const auto differs = [&](const TriedCase& c) { return own != limits.end() && own->excludes(c); };
      if (4 * std::ranges::count_if(earlier, differs) < std::ssize(earlier)) continue;
      freed.insert(index);
      std::erase_if(limits, [&](const SettingLimit& limit) { return freed.contains(limit.setting); });
      for (int attempt = 0; attempt < 2; ++attempt) {
        if (try_new(limits) == KernelAnswer::refused) freed.erase(index);
      }
    }
  }

  // False if no limit helps.
  bool refit() {
    const SettingLimits fitted = fit_limits(settings_, cases_);
    if (fitted != limits_) {
      in_a_row_ = verified_ = 0;
      taken_in_a_row_ = std::min(taken_in_a_row_, kTakenBeforeAsking - 1);
    }
    limits_ = fitted;
    return !limits_.empty();
  }

  std::optional<SettingQuestion> next_question() {
    const auto rounds = [&](const SettingQuestion& question) {
      return askings_[question] / kMostAnswersNeeded;
    };
    std::optional<SettingQuestion> next;
    for (const SettingQuestion& question : open_questions(settings_, limits_, cases_)) {
      if (rounds(question) < (next ? rounds(*next) : kMostRounds)) next = question;
    }
    return next;
  }

  // The open ones, except those that no case can answer, since the contract or the other limits rule them
  // out.
  std::vector<SettingQuestion> doubtful_questions() {
    std::vector<SettingQuestion> questions = open_questions(settings_, limits_, cases_);
    std::erase_if(questions, [&](const SettingQuestion& question) {
      const Setting& setting = settings_[question.setting];
      const Value value = value_of(setting, question.code);
      if (value != Value(true) && !source_.allowed.allows(setting.name, value)) return true;
      return askings_[question] > 0 &&
             std::ranges::none_of(cases_, [&](const TriedCase& c) { return c.question == question; });
    });
    return questions;
  }

  // These two try one case, and return false if no limit helps any more.
  bool ask(const SettingQuestion& question) {
    const auto ask_within = [&](SettingLimits others) {
      std::erase_if(others, [&](const SettingLimit& limit) { return limit.setting == question.setting; });
      return try_new(others, question);
    };
    std::optional<KernelAnswer> answer;
    if (!has_sound_limits() && !needs_new_values_.contains(question.setting)) {
      answer = ask_within(known_values());
      if (!answer) needs_new_values_.insert(question.setting);
    }
    if (!answer) answer = ask_within(limits_);
    askings_[question] += answer ? 1 : kMostAnswersNeeded;
    return !answer || (*answer == KernelAnswer::refused && excludes(limits_, cases_.back())) || refit();
  }

  // With the run's own size, these are like the cases that the user will meet under the new contract.
  bool verify() {
    const auto answer = try_case(next_index_++ % run_length_, {}, [&] { return within(limits_); });
    ++in_a_row_;
    if (!answer) return true;
    if (answer == KernelAnswer::refused) {
      const SettingLimits before = limits_;
      if (!refit()) return false;
      if (limits_ != before) taken_in_a_row_ = 0;
      return true;
    }
    ++verified_;
    ++taken_in_a_row_;
    return !excludes(limits_, cases_.back()) || refit();
  }

  const CaseSource& source_;
  const Settings& settings_;
  const KernelFn& kernel_;
  Seconds time_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t run_length_;

  std::vector<TriedCase> cases_;
  int64_t new_cases_ = 0;
  std::map<size_t, std::string> accidents_;  // messages, by check
  std::map<size_t, int> varied_;             // by check
  std::map<SettingQuestion, int> askings_;
  std::set<size_t> needs_new_values_;  // settings that cannot change while the others keep to known values

  SettingLimits limits_;
  int64_t next_index_ = 0;
  int64_t in_a_row_ = 0;    // cases inside these limits since they last changed
  int64_t verified_ = 0;    // those of them that the kernel took
  int taken_in_a_row_ = 0;  // also inside earlier limits
};

}  // namespace

FoundLimits search_limits(const CaseSource& source, const OperationReport& report, const KernelFn& kernel,
                          Seconds time) {
  return LimitSearch(source, report, kernel, time).run();
}

}  // namespace attncheck
