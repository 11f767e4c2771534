// CaseSource::vary, on every operation.
#include <rapidcheck.h>

#include <map>
#include <set>

#include "harness/check/case_check.h"
#include "harness/generate/case_drawer.h"
#include "harness/ops/registry.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

std::map<std::string, std::vector<Value>> values_of(const AnySpec& spec) {
  std::map<std::string, std::vector<Value>> values;
  for (const auto& [name, chosen] : spec.origin->choices) values[name] = chosen.values;
  return values;
}

TEST(Variation, IsANearAndValidCaseThatCanBeVariedAndShrunk) {
  for (const Operation& operation : operations()) {
    SCOPED_TRACE(operation.name);
    const CaseSource source = source_of(operation.name);
    AnySpec parent = source.draw(0).value();
    for (int64_t index = 0; index < 12; ++index) {
      const rc::Shrinkable<AnySpec> child = source.vary(parent, index);
      auto before = values_of(parent);
      auto after = values_of(child.value());
      const auto changed = std::ranges::count_if(
          source.allowed.all(), [&](const Setting& each) { return before[each.name] != after[each.name]; });
      EXPECT_GE(changed, 1);
      EXPECT_LE(changed, 6);
      EXPECT_EQ(values_of(child.value()), values_of(source.vary(parent, index).value()));
      const CaseCheck check(source.build(child.value()), source.contract);
      EXPECT_EQ(source.allowed.first_outside(check.setting_values()), std::nullopt);
      EXPECT_TRUE(child.shrinks().next());
      parent = child.value();
    }
  }
}

TEST(Variation, KeepsPinsAndReachesTheOtherSettings) {
  const CaseSource source = source_of("attention", {"head_dim=64", "causal=true"});
  const AnySpec parent = source.draw(0).value();
  std::set<std::string> changed;
  for (int64_t index = 0; index < 300; ++index) {
    auto before = values_of(parent);
    for (const auto& [name, values] : values_of(source.vary(parent, index).value())) {
      if (values != before[name]) changed.insert(name);
    }
  }
  for (const char* name : {"lq", "lk", "batch", "group", "softcap", "sinks", "dtype", "strided"})
    EXPECT_TRUE(changed.contains(name)) << name;
  for (const char* name : {"head_dim", "causal"}) EXPECT_FALSE(changed.contains(name)) << name;
}

}  // namespace
}  // namespace attncheck::testing
