#include "harness/run/boundaries.h"

#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "core/error.h"
#include "harness/diagnose/rerunner.h"

namespace attncheck {
namespace {

using Pins = std::map<std::string, Value>;
using Outcomes = std::map<int64_t, bool>;  // whether a size fails

constexpr int64_t kLargestTried = 1 << 15;
constexpr int64_t kTrialsAtBoundary = 8;
constexpr int64_t kLeastEachWay = 3;  // sizes that must fail; and for a rule about multiples, that must pass

// Sizes on both sides of the failing one, and of the multiples at which a kernel may change path.
std::set<int64_t> sizes_around(int64_t size) {
  std::set<int64_t> sizes{size / 2,     size - 1, size + 1, size + 2,
                          2 * size - 2, 2 * size, 3 * size, 4 * size + 1};
  for (const int64_t tile : {8, 16, 32, 64, 128}) sizes.insert({round_up(size, tile), size / tile * tile});
  sizes.insert({48, 96});  // multiples that are no power of two
  std::erase_if(sizes, [&](int64_t n) { return n < 1 || n == size || n > kLargestTried; });
  return sizes;
}

class BoundarySearch {
 public:
  BoundarySearch(const CaseSource& source, const SettingValues& failing, const KernelFn& kernel, Seconds time)
      : source_(source), rerunner_(source.contract, kernel, time) {
    source_.kinds.clear();
    for (const auto& [name, value] : failing) {  // of a length, the largest in the batch
      if (!is_derived_setting(name))
        pins_[name] = pins_.contains(name) ? std::max(pins_[name], value) : value;
    }
  }

  // New values must fail as the shrunk case does, or a pass would say nothing of its size.
  bool reproduces() const { return fails(pins_, 0) == true && fails(pins_, 1) == true; }
  bool is_out_of_time() const { return rerunner_.is_out_of_time(); }

  std::map<std::string, std::string> rules() const {
    std::map<std::string, std::string> found;
    for (const auto& [name, value] : pins_) {
      const Setting& setting = source_.allowed.setting(name);
      if (setting.kind != Setting::Kind::integer || setting.off == value || follows_other(name)) continue;
      if (std::string rule = rule_of(name, std::get<int64_t>(value)); !rule.empty())
        found[name] = std::move(rule);
    }
    return found;
  }

  bool follows_other(const std::string& name) const {
    return name == "head_dim_v" && pins_.contains("head_dim") && pins_.at("head_dim") == pins_.at(name);
  }

 private:
  // Nothing if there is no such case, or its verdict decides nothing.
  std::optional<bool> fails(const Pins& pins, int64_t index) const {
    if (is_out_of_time()) return std::nullopt;
    CaseSource pinned = source_;
    try {
      for (const auto& [name, value] : pins) pinned.allowed.pin(name + "=" + to_string(value));
      const std::optional<JudgedCase> ran = rerunner_.run(pinned.build(pinned.draw_unplanned(index).value()));
      if (!ran || ran->verdict.outcome == Outcome::weak || ran->verdict.refusal) return std::nullopt;
      return ran->verdict.failed();
    } catch (const BadInput&) {
      return std::nullopt;
    }
  }

  // The sizes that must move with this one do.
  Pins with_size(const std::string& name, int64_t size) const {
    Pins pins = pins_;
    pins[name] = size;
    if (name == "head_dim" && pins.contains("head_dim_v") && follows_other("head_dim_v"))
      pins["head_dim_v"] = size;
    if (name == "lq" && pins.contains("lk") && pins_.at("lq") <= pins_.at("lk"))
      pins["lk"] = std::max(pins["lk"], pins["lq"]);
    if (name == "lk" && pins.contains("lq") && pins_.at("lq") <= pins_.at("lk"))
      pins["lq"] = std::min(pins["lk"], pins["lq"]);
    return pins;
  }

  // Every rule has a pass at one of these, so most sizes need no more trials.
  bool may_matter(const std::string& name, int64_t size) const {
    std::set<int64_t> sizes = sizes_around(size);
    std::erase_if(sizes, [&](int64_t n) { return !source_.allowed.allows(name, n); });
    if (sizes.empty()) return false;
    const int64_t roundest =
        std::ranges::max(sizes, {}, [](int64_t n) { return std::countr_zero(static_cast<uint64_t>(n)); });
    return std::ranges::any_of(std::set{*sizes.begin(), roundest},
                               [&](int64_t n) { return fails(with_size(name, n), 0) != true; });
  }

  // A pass may be luck with the values, the mask or the tree, so it must repeat. A boundary rests on the pass
  // just below it, which therefore must repeat most.
  Outcomes outcomes_of(const std::string& name, int64_t size) const {
    Outcomes outcomes{{size, true}};
    for (const int64_t other : sizes_around(size)) {
      if (!source_.allowed.allows(name, other)) continue;
      const int64_t trials = other == size - 1 ? kTrialsAtBoundary : 2;
      std::optional<bool> failed = false;
      for (int64_t n = 0; n < trials && failed == false; ++n) {
        const std::optional<bool> next = fails(with_size(name, other), n);
        if (next || n < 2) failed = next;
      }
      if (failed) outcomes[other] = *failed;
    }
    return outcomes;
  }

  std::string rule_of(const std::string& name, int64_t size) const {
    if (!may_matter(name, size)) return "";
    const Outcomes outcomes = outcomes_of(name, size);
    const auto failures = std::ranges::count(outcomes, true, &Outcomes::value_type::second);
    if (failures == std::ssize(outcomes) || failures < kLeastEachWay) return "";
    const auto holds = [&](const std::function<bool(int64_t)>& rule) {
      return std::ranges::all_of(outcomes,
                                 [&](const auto& tried) { return rule(tried.first) == tried.second; });
    };
    const std::string tried = fmt::format("(tried up to {})", outcomes.rbegin()->first);
    if (holds([&](int64_t n) { return n >= size; })) {
      const int64_t below = std::prev(outcomes.find(size))->first;
      return below == size - 1 ? fmt::format("from {} {} {}", name, size, tried)
                               : fmt::format("with {} above {} {}", name, below, tried);
    }
    if (std::ssize(outcomes) - failures < kLeastEachWay) return "";
    if (holds([&](int64_t n) { return !std::has_single_bit(static_cast<uint64_t>(n)); }))
      return fmt::format("where {} is not a power of two {}", name, tried);
    for (int64_t tile = 2; tile <= 128; tile *= 2) {
      if (holds([&](int64_t n) { return n % tile != 0; }))
        return fmt::format("where {} is not a multiple of {} {}", name, tile, tried);
      if (holds([&](int64_t n) { return n % tile == 0; }))
        return fmt::format("where {} is a multiple of {} {}", name, tile, tried);
      if (outcomes.contains(size - 1) && holds([&](int64_t n) { return n >= size && n % tile != 0; }))
        return fmt::format("from {} {} where that is not a multiple of {} {}", name, size, tile, tried);
    }
    return "";
  }

  CaseSource source_;
  Rerunner rerunner_;
  Pins pins_;
};

}  // namespace

std::string failure_boundaries(const CaseSource& source, const SettingValues& failing,
                               const std::vector<PassingChange>& passing, const KernelFn& kernel,
                               Seconds time) {
  const BoundarySearch search(source, failing, kernel, time);
  if (!search.reproduces()) return "";
  const std::map<std::string, std::string> rules = search.rules();
  if (rules.empty() || search.is_out_of_time()) return "";
  Names needs;
  Names others;
  for (const PassingChange& change : passing) {
    const auto has_rule = [&](const std::string& name) { return rules.contains(name); };
    if (change.turns_off) {
      needs.push_back("with " + change.settings[0]);
    } else if (std::ranges::none_of(change.settings, has_rule)) {
      others.push_back(change.text);
    }
  }
  for (const auto& rule : rules) needs.push_back(rule.second);
  return "only " + join(needs) + (others.empty() ? "" : "; not " + join(others, ", nor "));
}

}  // namespace attncheck
