// Users have committed baselines, so what a release wrote must give the same cases in every later one.
#include <gtest/gtest.h>

#include "core/error.h"
#include "harness/baseline/element_text.h"
#include "harness/baseline/file.h"
#include "harness/baseline/filler.h"
#include "harness/baseline/recipe.h"
#include "harness/ops/registry.h"

namespace attncheck::baseline {
namespace {

// The file is never stored again, and the number never changes. Outputs are kept in the same form as these
// inputs, so it holds their hashes and samples too.
TEST(BaselineFormat, FirstFormatGivesTheSameCases) {
  const Baseline stored = read_baseline(ATTNCHECK_TEST_DATA "/baseline_format_1.json");
  uint64_t hash = 0;
  for (const auto& [op, cases] : stored.operations) {
    for (const StoredCase& entry : cases) {
      const Case c = case_from_recipe(op, Json::parse(entry.recipe));
      EXPECT_NO_THROW(CaseCheck(c, operation_named(op).contract("{}"))) << op << " " << entry.index;
      for (const auto& input : stored_form(c.inputs)) {
        hash = hash_of(input.second.hash + input.second.bands, hash);
        for (const int64_t bits : input.second.sample) hash = mix(hash, bits);
      }
    }
  }
  EXPECT_EQ(hash, 14021302154026733790U);
}

TEST(BaselineFormat, ElementsKeepTheirBits) {
  const auto round_trip = [](const Tensor& tensor) {
    std::string text = element_text(tensor, 1000).value();
    const Tensor read = Tensor::zeros(tensor.dtype, tensor.shape);
    read_elements(text, read);
    EXPECT_EQ(first_difference(tensor, read), -1) << text;
    return text;
  };
  EXPECT_EQ(round_trip(Tensor::of(DType::i32, {-2, -1, 0, 7, 7, 7, 3})), "-2:1 7x3 3");
  EXPECT_EQ(round_trip(Tensor::of(DType::u8, {1, 0, 0, 1, 0, 1, 0, 1, 1})), "bits 9a1");
  EXPECT_EQ(round_trip(Tensor::full(DType::bf16, {2}, -kInfinity)), "65408x2");
  EXPECT_EQ(round_trip(Tensor::zeros(DType::i64, {0})), "");
  for (const char* bad : {"1 2", "1x4", "0:9223372036854775807", "5:2", "1 2 x", "bits 77", "bits z"})
    EXPECT_THROW(read_elements(bad, Tensor::zeros(DType::i32, {3})), BadInput) << bad;
}

}  // namespace
}  // namespace attncheck::baseline
