// What generated cases put in keys that no query sees, and which kernels that fails.
#include <cmath>

#include "core/attention/request.h"
#include "core/error.h"
#include "core/mla/mla.h"
#include "property_tests/support/first_failure.h"

namespace attncheck::testing {
namespace {

std::string poisoning(const char* keys) {
  return fmt::format(R"({{"supports": {{"poisoned_keys": "{}"}}}})", keys);
}

bool page_is_behind_every_window(const Request& request, int64_t j) {
  const AttentionArgs& args = *request.args;
  if (args.paging.form == KeyForm::ragged || request.queries == 0) return false;
  const int64_t last = round_up(j + 1, args.paging.page_size) - 1;
  return last < request.keys - request.queries - args.window_left;
}

TEST(UnseenKeys, TheContractSaysWhichHoldPoison) {
  for (const std::string level : {"none", "freed", "masked"}) {
    int64_t freed = 0;
    int64_t masked = 0;
    const CaseSource source = source_of("attention", {"poison=nan", "window_left=2", "shared_pages=false"},
                                        poisoning(level.c_str()));
    for_cases(source, 20, [&](const Case& c) {
      const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
      for (const Request& request : requests_of(args)) {
        for (int64_t j = 0; j < request.keys; ++j) {
          if (request.is_seen(j)) continue;
          const bool is_freed = page_is_behind_every_window(request, j);
          const bool poisoned = level == "masked" || (level == "freed" && is_freed);
          const Slot slot = args.paging.locate(request.index, j);
          const double value = args.v.real(slot.page, slot.offset, 0, 0);
          ASSERT_EQ(std::isnan(args.k.real(slot.page, slot.offset, 0, 0)), poisoned) << level;
          ASSERT_TRUE(poisoned ? std::isnan(value) : std::isfinite(value) && std::abs(value) > 64) << level;
          ++(is_freed ? freed : masked);
        }
      }
    });
    EXPECT_GT(freed, 0);
    EXPECT_GT(masked, 0);
  }
}

TEST(UnseenKeys, SlotsPastTheLengthKeepTheirPoison) {
  int64_t tails = 0;
  for_cases(source_of("attention", {"poison=nan", "page_size=16", "custom_mask=true"}, poisoning("none")), 10,
            [&](const Case& c) {
              const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
              for (const Request& request : requests_of(args)) {
                if (request.keys % 16 == 0) continue;
                const Slot last = args.paging.locate(request.index, request.keys - 1);
                ASSERT_TRUE(std::isnan(args.v.real(last.page, last.offset + 1, 0, 0)));
                ++tails;
              }
            });
  EXPECT_GT(tails, 0);
}

// The reference, but NaN if any of a request's keys holds NaN: a weight of 0 times that value.
CallResult multiply_every_key(const Call& call) {
  const AttentionArgs args = call.op == "attention"
                                 ? AttentionArgs::read(call.inputs, call.params)
                                 : MlaArgs::read_decode(call.inputs, call.params).attention;
  CallResult result{{}, reference_for(call)};
  for (const Request& request : requests_of(args)) {
    for (int64_t j = 0; request.queries > 0 && j < request.keys; ++j) {
      const Slot slot = args.paging.locate(request.index, j);
      if (std::isnan(args.v.real(slot.page, slot.offset, 0, 0))) result.outputs.at("out").fill(kNaN);
    }
  }
  return result;
}

TEST(UnseenKeys, AKernelThatMultipliesMaskedValuesByZeroPassesByDefault) {
  for (const char* op : {"attention", "mla_decode"}) {
    Names settings{"custom_mask=true", "poison=nan", "many_tiles=false", "far_offsets=false"};
    if (op == std::string("attention")) settings.emplace_back("form=ragged");
    const auto fails = [&](const std::string& contract) {
      return find_failure(source_of(op, settings, contract), multiply_every_key, 25, Seconds(0))
          .failure.has_value();
    };
    EXPECT_FALSE(fails("{}")) << op;
    EXPECT_TRUE(fails(poisoning("masked"))) << op;
  }
}

// Among thousands of keys with ordinary values, one more would change the output by less than its rounding.
TEST(UnseenKeys, OneLeakedKeyAmongThousandsShows) {
  const CaseSource source = source_of(
      "attention",
      {"form=ragged", "batch=1", "lq=1", "lk=8192", "window_left=8000", "family=normal", "poison=nan",
       "dtype=bf16", "kv_dtype=bf16", "alibi=false", "custom_mask=false", "sinks=false", "head_dim=64",
       "kv_heads=1", "group=4", "custom_scale=false", "far_offsets=false"},
      R"({"supports": {"omits": ["lse"]}})");
  const KernelFn too_wide = misreading([](Call& call) { call.params["window_left"] = int64_t{8001}; });
  for_cases(source, 5, [&](const Case& c) {
    EXPECT_EQ(CaseCheck(c, source.contract).run(too_wide).kind, FailureKind::wrong);
  });
}

TEST(UnseenKeys, ASavedCaseRunsWithNumbersWhereTheContractTakesNoPoison) {
  const std::map<std::string, Names> hiding{{"attention", {"custom_mask=true"}},
                                            {"dcp_attention", {"window_left=3"}},
                                            {"mla_decode", {"custom_mask=true"}},
                                            {"sparse_mla", {"topk_length=true"}}};
  const KernelFn right = misreading([](Call& /*call*/) {});
  for (auto [op, settings] : hiding) {
    settings.emplace_back("poison=nan");
    const Operation& operation = operation_named(op);
    const Contract none = operation.contract(poisoning("none"));
    for (const std::string level : {"none", "masked"}) {
      const CaseSource source = source_of(op, settings, poisoning(level.c_str()));
      int64_t poisoned = 0;
      for_cases(source, 12, [&](const Case& c) {
        const size_t rows = operation.excess_poison(c, none).size();
        poisoned += rows > 0 ? 1 : 0;
        EXPECT_TRUE(operation.excess_poison(c, source.contract).empty());
        CaseCheck check(c, none);
        const Verdict verdict = check.run([&](const Call& call) {
          EXPECT_TRUE(operation.excess_poison(*call.origin, none).empty());
          return right(call);
        });
        EXPECT_TRUE(verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak) << verdict.detail;
        if (verdict.outcome == Outcome::pass) {
          EXPECT_EQ(verdict.detail.find("poisoned_keys") != std::string::npos, rows > 0) << verdict.detail;
        }
        EXPECT_EQ(operation.excess_poison(c, none).size(), rows) << "the caller's case was changed";
      });
      EXPECT_EQ(poisoned > 0, level == "masked") << op << ", " << level;
    }
  }
}

TEST(UnseenKeys, ALeakStillShowsOnceItsPoisonIsReplaced) {
  const CaseSource source =
      source_of("attention",
                {"form=ragged", "batch=1", "lq=1", "lk=300", "window_left=100", "family=shifted",
                 "poison=nan", "dtype=bf16", "kv_dtype=bf16", "alibi=false", "custom_mask=false",
                 "sinks=false", "custom_scale=false", "group=1", "kv_heads=1"},
                poisoning("masked"));
  const KernelFn too_wide = misreading([](Call& call) { call.params["window_left"] = int64_t{101}; });
  for_cases(source, 10, [&](const Case& c) {
    EXPECT_EQ(CaseCheck(c, source.operation->contract("")).run(too_wide).kind, FailureKind::wrong);
  });
}

TEST(UnseenKeys, APackedCacheIsSearchedForPoison) {
  for (const std::string poison : {"nan", "stale"}) {
    const CaseSource source =
        source_of("sparse_mla", {"kv_dtype=packed", "page_size=64", "topk=5", "poison=" + poison});
    const Contract finite = source.operation->contract(R"({"supports": {"finite_unused": ["kv_cache"]}})");
    for_cases(source, 3, [&](const Case& c) {
      EXPECT_EQ(CaseCheck(c, finite).unsupported().empty(), poison == "stale");
    });
  }
}

}  // namespace
}  // namespace attncheck::testing
