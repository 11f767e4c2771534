// The lengths that the shared generator of batches gives.
#include <set>

#include "harness/generate/draw.h"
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
  Draw draw(rc::Random(), allowed);
  EXPECT_EQ(draw.choice("form", {{"paged", 1}}), "paged");
  EXPECT_THROW(draw.choice("form", {{"ragged", 1}, {"pagde", 1}}), std::logic_error);
}

}  // namespace
}  // namespace attncheck::testing
