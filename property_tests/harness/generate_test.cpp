// What the generators of all operations share: lengths, draws and rows of settings.
#include <set>

#include "core/json.h"
#include "harness/generate/draw.h"
#include "harness/generate/setting_table.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

TEST(Generator, LengthsMeetTheEdgesOfLargeTiles) {
  for (const char* operation : {"kv_indices", "index_logits"}) {
    const CaseSource source = source_of(operation);
    std::set<int64_t> lengths;
    for (int64_t index = 0; index < 1000; ++index) {
      for (const auto& [name, value] : CaseCheck(source.generate(index), source.contract).setting_values()) {
        if (name == "lk") lengths.insert(std::get<int64_t>(value));
      }
    }
    for (const int64_t length : {255, 256, 257, 511, 512, 513})
      EXPECT_TRUE(lengths.contains(length)) << operation << " never has " << length << " keys";
  }
}

TEST(Settings, AMisspeltChoiceIsAnError) {
  const AllowedSettings allowed({Setting::choice("form", {"ragged", "paged"})});
  Draw draw(Steering{}, allowed);
  EXPECT_EQ(draw.choice("form", {{"paged", 1}}), "paged");
  EXPECT_THROW(draw.choice("form", {{"ragged", 1}, {"pagde", 1}}), std::logic_error);
}

TEST(Settings, ANewParameterReachesOnlyTheKernelsThatAskForIt) {
  SettingTable table;
  table.add(Setting::real("softcap", 0, 100, 0.0)).is_parameter = true;
  table.add(Setting::opt_in(Setting::real("shift", 0, 100, 0.0), 0.0)).is_parameter = true;
  const auto passed = [&](const char* limit, double shift) {
    AllowedSettings allowed(table.settings());
    allowed.restrict("softcap", false);
    if (limit != nullptr) allowed.restrict("shift", limit);
    Params params{{"softcap", 0.0}, {"shift", shift}};
    table.drop_unasked_params(allowed, params);
    return params;
  };
  EXPECT_EQ(passed(nullptr, 0), (Params{{"softcap", 0.0}}));
  EXPECT_TRUE(passed("any", 0).contains("shift"));
  EXPECT_TRUE(passed(nullptr, 3).contains("shift"));  // a dump keeps what it was made with
}

}  // namespace
}  // namespace attncheck::testing
