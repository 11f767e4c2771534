// The catalogue's faults of sampling, in the operations that it does not plant them in.
#include "faults/search.h"
#include "property_tests/speculative/acceptance_cases.h"

namespace attncheck::testing {
namespace {

SearchResult search_model(const std::string& op, const std::string& fault, const std::string& contract = "{}",
                          Seconds shrink_time = {}) {
  return find_failure(source_of(op, {}, contract),
                      Backend(faults::backend_name(faults::model_named(fault))).kernel_fn(),
                      faults::kRunCases, shrink_time);
}

TEST(AcceptanceModels, ADefaultRunCatchesEachFault) {
  struct Plant {
    const char* op;
    const char* fault;
    std::string contract = "{}";
  };
  const std::vector<Plant> plants{{"target_probs", "half-wave-total"},
                                  {"target_probs", "argmax-takes-last"},
                                  {"target_probs", "bias-ignored"},
                                  {"verify_greedy", "vocab-mask-ignored"},
                                  {"verify_sampling", "resampled-at-position-0"},
                                  {"verify_sampling", "one-coin"},
                                  {"verify_sampling", "rejected-token-kept"},
                                  {"verify_sampling", "half-wave-total", kOwnCoins},
                                  {"verify_chain", "half-wave-total"},
                                  {"verify_chain", "inclusive-acceptance"},
                                  {"verify_chain", "resampled-at-position-0", kOwnCoins},
                                  {"verify_chain", "one-coin", kOwnCoins}};
  for (const Plant& plant : plants) {
    const auto failure = search_model(plant.op, plant.fault, plant.contract).failure;
    EXPECT_TRUE(failure && failure->verdict.kind == FailureKind::wrong) << plant.op << ": " << plant.fault;
  }
}

TEST(AcceptanceModels, AFailureShrinksAndIsExplained) {
  const CaseResult result =
      search_model("verify_sampling", "inclusive-acceptance", "{}", Seconds(60)).failure.value();
  EXPECT_GT(result.shrink_steps, 0);
  EXPECT_NE(result.smallest_verdict.detail.find("of probability 0; the coin is 0,"), std::string::npos)
      << result.smallest_verdict.detail;
}

}  // namespace
}  // namespace attncheck::testing
