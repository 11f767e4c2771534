// The reference's own inner loops, against plain ones.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/keyed_random.h"
#include "property_tests/support/support.h"
#include "reference/exponential.h"
#include "reference/indexer/topk.h"

namespace attncheck::testing {
namespace {

TEST(Reference, ExponentialIsGoodToTheLastPlace) {
  std::vector<double> given{0, reference::kNegligible, std::nextafter(reference::kNegligible, -kInfinity),
                            -kInfinity};
  for (int64_t i = 0; i < 40000; ++i) given.push_back(KeyedRandom(1)[i].uniform(i % 2 == 0 ? -340 : -2, 0));
  std::vector<double> results = given;
  reference::exponentiate(results);
  EXPECT_EQ(results[0], 1);
  for (size_t i = 0; i < given.size(); ++i) {
    const long double exact =
        given[i] < reference::kNegligible ? 0 : std::exp(static_cast<long double>(given[i]));
    ASSERT_LE(std::abs(results[i] - exact), 0x1p-52 * exact) << given[i];
  }
}

// The sample is taken at a stride, which scores with a period can mislead either way.
TEST(Reference, TopPlacesMatchAStableSort) {
  for (int64_t period = 1; period <= 40; ++period) {
    const KeyedRandom random = KeyedRandom(2)[period];
    std::vector<double> scores(3000);
    for (int64_t j = 0; j < std::ssize(scores); ++j)
      scores[j] = static_cast<double>(random[j].below(period * period) + (j % period == 0 ? 2000 : 0));
    std::vector<int64_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t i, int64_t j) { return scores[i] > scores[j]; });
    for (const int64_t k : {1, 200, 2999}) {
      std::vector<int64_t> best(order.begin(), order.begin() + k);
      std::sort(best.begin(), best.end());
      ASSERT_EQ(reference::top_places(scores, k), best) << period << ", " << k;
    }
  }
}

// With one thread, thin blocks share tasks that they do not share with many.
TEST(Reference, ResultsDoNotDependOnTheThreadCount) {
  const ScratchFolder folder;
  save_case(source_of("attention", {"batch=5", "lq=1", "lk=70", "kv_heads=8", "group=3"}).generate(1),
            folder / "case");
  for (const std::string threads : {"1", "7"})
    ASSERT_EQ(
        attncheck({"eval", folder / "case", "-o", folder / threads}, {"ATTNCHECK_THREADS=" + threads}).status,
        0);
  for (const char* name : {"out", "lse"})
    EXPECT_EQ(first_difference(load_case(folder / "1").expected.at(name),
                               load_case(folder / "7").expected.at(name)),
              -1);
}

}  // namespace
}  // namespace attncheck::testing
