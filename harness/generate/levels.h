// What a run combines. A factor is one way in which cases differ, such as `softcap` or the class of `lq`, and
// a level is one of its values: `softcap=off`, `lq=64..128`. All of them follow from the settings' rows.
#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <vector>

#include "harness/generate/draw.h"

namespace attncheck {

inline constexpr size_t kMostLevels = 256;
using LevelSet = std::bitset<kMostLevels>;

std::vector<size_t> members_of(const LevelSet& set);

class Levels {
 public:
  struct Factor {
    std::string setting;
    std::string times;         // if the factor is the product with this setting
    std::optional<Value> off;  // of a feature
    bool is_size = false;
    LevelSet levels;
    size_t first = 0;  // its levels follow each other, and a feature's first is "off"
  };

  struct Level {
    std::string name;
    size_t factor = 0;
    std::function<bool(const Value&)> holds;
  };

  // A setting that can have only one value gives no factor.
  explicit Levels(const AllowedSettings& allowed);

  size_t size() const { return levels_.size(); }
  const Level& operator[](size_t level) const { return levels_[level]; }
  const std::vector<Factor>& factors() const { return factors_; }
  const Factor& factor_of(size_t level) const { return factors_[levels_[level].factor]; }
  const LevelSet& features_on() const { return features_on_; }

  // A case has several levels of a factor if its requests differ, and none if the setting has no meaning in
  // it.
  LevelSet of(const Choices& choices) const;
  LevelSet of(const SettingValues& values) const;

  // Whether a wish can ask a draw with these choices for the level, and the wish that does.
  bool is_open(size_t level, const Choices& choices) const;
  Wish wish_for(size_t level, const Choices& choices, KeyedRandom random) const;

 private:
  using Tests = std::vector<std::pair<std::string, std::function<bool(const Value&)>>>;

  void add_factor(Factor factor, const Tests& tests);
  void add_setting(const Setting& setting, const AllowedSettings& allowed);

  std::vector<Factor> factors_;
  std::vector<Level> levels_;
  LevelSet features_on_;
};

}  // namespace attncheck
