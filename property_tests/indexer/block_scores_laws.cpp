// The law of `block_scores`. It holds for the reference and for every backend.
#include "core/indexer/block_scores.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

TEST(LawsOfBlockScores, ABlocksScoreIsTheLargestOfItsKeys) {
  KernelUnderTest kernel("block_scores");
  const CaseSource source = kernel.source(
      {"first_blocks=0", "local_blocks=0", "long_context=false", "lk=150", "heads=2", "batch=2"});
  for_cases(source, 6, [&](Case c) {
    const auto a = BlockScoresArgs::read(c.inputs, c.params);
    const Tensor of_blocks = kernel.outputs(c).at("scores");
    c.params["block"] = int64_t{1};
    const Tensor of_keys = kernel.outputs(c).at("scores");
    const std::vector<KeyWindow> windows = a.windows();
    for (int64_t row = 0; row < a.tokens() * a.heads(); ++row) {
      const int64_t t = row / a.heads();
      const int64_t h = row % a.heads();
      for (int64_t first = 0; first < windows[t].end; first += a.block) {
        double largest = -kInfinity;
        for (int64_t j = first; j < std::min(first + a.block, windows[t].end); ++j)
          largest = std::max(largest, of_keys.real(t, h, j));
        ASSERT_EQ(of_blocks.real(t, h, first / a.block), largest) << "token " << t << ", key " << first;
      }
    }
  });
}

}  // namespace
}  // namespace attncheck::testing
