// Models of faulty kernels around draft trees, each of which a default run must catch.
#include "core/speculative/build_tree.h"
#include "core/speculative/commit.h"
#include "property_tests/support/first_failure.h"
#include "reference/exact.h"

namespace attncheck::testing {
namespace {

using reference::put;

// Looks for a node's parent in n entries of a row of n - 1, so the last is the next request's first. Only
// next_token shows here which parent it found.
KernelFn overrunning_parent_search(bool stops_at_first) {
  return [stops_at_first](const Call& call) {
    const auto a = BuildTreeArgs::read(call.inputs, call.params);
    Tensors out = reference_for(call);
    const int64_t n = a.nodes();
    const Tensor selected = a.selected_index.reshaped({a.selected_index.numel()});
    out["next_token"].fill(-1);
    for (int64_t b = 0; b < a.batch(); ++b) {
      for (int64_t m = n - 1; m > 0; --m) {
        const int64_t group = a.selected_index.integer(b, m - 1) / a.topk;
        int64_t parent = 0;
        for (int64_t i = 0; group > 0 && i < n && b * (n - 1) + i < selected.numel(); ++i) {
          if (selected.integer(b * (n - 1) + i) != a.parent_list.integer(b, group)) continue;
          parent = i + 1;
          if (stops_at_first) break;
        }
        if (parent < n) put(out["next_token"], m, b, parent);
      }
    }
    return CallResult{{}, out};
  };
}

// A search that stops at its first match overruns only for a parent that was not selected, and that input is
// rejected (see Bookkeeping.BadInputIsNamed).
TEST(TreeFaults, AParentSearchThatRunsIntoTheNextRequest) {
  const CaseResult result = first_failure(source_of("build_tree"), overrunning_parent_search(false));
  ASSERT_TRUE(result.verdict.failed());
  EXPECT_TRUE(result.smallest_summary.starts_with("2 requests of length 0, 0;")) << result.smallest_summary;
  EXPECT_FALSE(first_failure(source_of("build_tree"), overrunning_parent_search(true)).verdict.failed());
}

// Copies each row straight to its place.
KernelFn moving_at_once(bool backwards) {
  return [backwards](const Call& call) {
    const auto a = MoveKvArgs::read(call.inputs, call.params);
    const Tensor cache = call.outputs.at("cache");
    const int64_t moves = a.source_slots.shape[1];
    for (int64_t n = 0; n < a.source_slots.numel(); ++n) {
      const int64_t i = backwards ? moves - 1 - n % moves : n % moves;
      const int64_t source = a.source_slots.integer(n / moves, i);
      if (source >= 0)
        cache.select(0, a.kept_slots.integer(n / moves, i)).copy_from(cache.select(0, source).clone());
    }
    return CallResult{{}, call.outputs};
  };
}

TEST(TreeFaults, AMoveThatWritesBeforeItHasRead) {
  for (const bool backwards : {false, true}) {
    const CaseResult result = first_failure(source_of("move_kv"), moving_at_once(backwards));
    ASSERT_TRUE(result.verdict.failed());
    EXPECT_NE(result.smallest_summary.find("overlap"), std::string::npos) << result.smallest_summary;
  }
  // Each is right for the lists that its contract keeps.
  const CaseSource ordered = source_of("move_kv", {}, R"({"supports": {"unordered": false}})");
  EXPECT_FALSE(first_failure(ordered, moving_at_once(false)).verdict.failed());
  EXPECT_TRUE(first_failure(ordered, moving_at_once(true)).verdict.failed());
  const CaseSource disjoint = source_of("move_kv", {}, R"({"supports": {"overlap": false}})");
  EXPECT_FALSE(first_failure(disjoint, moving_at_once(true)).verdict.failed());
}

TEST(TreeFaults, SlipsInBookkeepingAreCaughtAndShrunkToOneRequest) {
  const auto ignoring = [](const char* name) { return [name](Call& c) { c.inputs.erase(name); }; };
  const auto unpaged = [](Call& c) { c.params["page_size"] = int64_t{1}; };
  const std::vector<std::pair<std::string, std::function<void(Call&)>>> slips{
      {"commit", ignoring("stop_tokens")},
      {"commit", ignoring("tokens_left")},
      {"commit", unpaged},
      {"commit",
       [](Call& c) {  // only the first stop token
         if (c.inputs.contains("stop_tokens") && c.inputs["stop_tokens"].numel() > 1)
           c.inputs["stop_tokens"] = c.inputs["stop_tokens"].slice(0, 0, 1);
       }},
      {"kv_indices", ignoring("starts")},
      {"draft_kv_indices", unpaged}};
  for (const auto& [op, slip] : slips) {
    const CaseResult result = first_failure(source_of(op), misreading(slip));
    EXPECT_TRUE(result.verdict.failed()) << op;
    EXPECT_TRUE(result.smallest_summary.starts_with("1 request ")) << result.smallest_summary;
  }
}

TEST(TreeFaults, OnlyTheListedPartOfADraftRowIsJudged) {
  const auto leaving = [](int64_t extra) -> KernelFn {
    return [extra](const Call& call) {
      Tensors out = reference_for(call);
      const Tensor first_row = out["kv_indices"].select(0, 0);
      const int64_t end = out["kv_indptr"].integer(0, out["kv_indptr"].shape[1] - 1);
      fill_unwritten(first_row.slice(0, std::max<int64_t>(end - extra, 0), first_row.shape[0]));
      return CallResult{{}, out};
    };
  };
  EXPECT_FALSE(first_failure(source_of("draft_kv_indices"), leaving(0)).verdict.failed());
  EXPECT_EQ(first_failure(source_of("draft_kv_indices", {"steps=3"}), leaving(1)).verdict.kind,
            FailureKind::unwritten);
}

}  // namespace
}  // namespace attncheck::testing
