// The reports of a run, and the list of known failures.
#include <fmt/core.h>

#include "core/json.h"
#include "harness/run/known_failures.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

class Reports : public ::testing::Test {
 protected:
  // Each of the plug-in's faults that are used here needs three tokens, or an empty row.
  Ran run(const Names& faults, const std::string& known = "") const {
    Names arguments{"run",
                    "--cases",
                    "13",
                    "--set",
                    "head_dim_v=8",
                    "--out",
                    folder_ / "saved",
                    "--json",
                    folder_ / "run.json",
                    "--junit",
                    folder_ / "run.xml",
                    "--html",
                    folder_ / "run.html"};
    for (const std::string& fault : faults)
      arguments.insert(arguments.end(), {"--backend", library("faulty") + ":" + fault});
    if (!known.empty()) {
      write_text_file(folder_ / "known.json", R"({"known_failures": [)" + known + "]}");
      arguments.insert(arguments.end(), {"--known-failures", folder_ / "known.json"});
    }
    return attncheck(arguments);
  }

  Json json() const { return Json::parse(read_text_file(folder_ / "run.json")); }
  bool holds(const char* file, const std::string& text) const {
    return read_text_file(folder_ / file).find(text) != std::string::npos;
  }

  ScratchFolder folder_;
};

TEST_F(Reports, HoldSeveralBackendsAndEachDiagnosis) {
  const Ran ran = run({"right", "skips-empty-rows"});
  ASSERT_EQ(ran.status, 1) << ran.output;
  ASSERT_EQ(json().size(), 2);
  EXPECT_EQ(json()[0]["counts"]["fail"], 0);
  const Json cases = json()[1]["operations"][0]["cases"];
  const auto failed =
      std::find_if(cases.begin(), cases.end(), [](const Json& c) { return c.contains("failure"); });
  ASSERT_NE(failed, cases.end());
  const Json& failure = failed->at("failure");
  EXPECT_EQ(failure["diagnosis"]["cause"], "unwritten");
  EXPECT_EQ(failure["diagnosis"]["passes"], "without empty_states");
  EXPECT_EQ(failure["path"],
            folder_ / fmt::format("saved/2/merge_states-1-{}.safetensors", failed - cases.begin()));
  for (const char* file : {"run.xml", "run.html"}) {
    EXPECT_TRUE(holds(file, "faulty.so:right")) << file;
    EXPECT_TRUE(holds(file, failure["diagnosis"]["likely"])) << file;
    EXPECT_TRUE(holds(file, failure["replay"])) << file;
  }
  EXPECT_TRUE(holds("run.html", "<rect class=\"h5\""));
  for (const char* outside : {"<script", "<link", "src=", "url(", "://"})
    EXPECT_FALSE(holds("run.html", outside)) << outside;

  EXPECT_EQ(run({"right", "unsupported"}).status, 3);
  EXPECT_TRUE(run({"right", "right"}).said("is given twice"));
  EXPECT_TRUE(attncheck({"run", "--html", folder_ / "a", "--json", folder_ / "a"})
                  .said("--json and --html name the same file"));
}

// From a backend's name, its messages, and a file.
TEST_F(Reports, KeepTextAsText) {
  const Ran ran = run({"<b>\"\x1b[1m", "error"},
                      R"({"op": "merge_states", "when": {"tokens": {"min": 9}}, "kind": "error",
              "reason": "<i>a&b</i>\u001b[2J"})");
  EXPECT_TRUE(ran.said(R"(<not> "today" & \x1b[2J)") && ran.said(R"(<i>a&b</i>\x1b[2J)")) << ran.output;
  EXPECT_FALSE(ran.said("\x1b"));
  for (const char* file : {"run.xml", "run.html"}) {
    for (const char* raw : {"<not>", "<i>a", ":<b>", "\x1b", "a&b", "\"today\""})
      EXPECT_FALSE(holds(file, raw)) << file << raw;
    for (const char* escaped :
         {"&#60;not&#62; &#34;today&#34; &#38; \\x1b[2J", ":&#60;b&#62;", "&#60;i&#62;a&#38;b"})
      EXPECT_TRUE(holds(file, escaped)) << file << escaped;
  }
}

TEST_F(Reports, AKnownFailureRunsButDoesNotFailTheRun) {
  const auto entry = [](const std::string& fields) {
    return R"({"op": "merge_states", "reason": "bug 7", )" + fields + "}";
  };
  const std::string usual = R"("when": {"tokens": {"min": 3}})";
  const Ran known = run({"overrun"}, entry(usual + R"(, "kind": "memory")"));
  EXPECT_EQ(known.status, 0) << known.output;
  const int64_t failed = json()["counts"]["fail"];
  EXPECT_GT(failed, 0);
  EXPECT_EQ(json()["known_failures"][0]["failed"], failed);
  EXPECT_TRUE(known.said("known   bug 7: ") && !known.said("FAIL")) << known.output;
  EXPECT_TRUE(holds("run.xml", "known failure: bug 7") && !holds("run.xml", "<failure"));

  const std::string narrower = R"("when": {"tokens": {"min": 3}, "empty_states": true}, "kind": "memory")";
  for (const std::string& other : {usual, usual + R"(, "kind": "wrong")", narrower})
    EXPECT_EQ(run({"overrun"}, entry(other)).status, 1) << other;
  const Ran mistyped = run({"overrun"}, entry(usual + R"(, "kind": "memory", "backend": "cdua")"));
  EXPECT_EQ(mistyped.status, 1);
  EXPECT_TRUE(mistyped.said("not used, since its backend 'cdua' is not in this run")) << mistyped.output;

  const Ran without_fault = run({"right"}, entry(usual));
  EXPECT_EQ(without_fault.status, 0);
  EXPECT_TRUE(without_fault.said("FIXED?  bug 7: 0 of its ")) << without_fault.output;
  EXPECT_EQ(json()["known_failures"][0]["fixed"], true);

  // A saved case speaks for a failure that no case of the run meets.
  const std::string saved = entry(R"("when": {"tokens": 999}, "case": "saved/merge_states-1-1.safetensors")");
  EXPECT_TRUE(run({"right"}, saved).said("merge_states-1-1.safetensors now passes"));
  EXPECT_TRUE(run({"overrun"}, saved).said("merge_states-1-1.safetensors still fails"));
}

TEST(KnownFailure, ExcusesOnlyWhatItDescribes) {
  const ScratchFolder folder;
  write_text_file(folder / "known.json", R"({"known_failures": [
      {"op": "attention", "reason": "r", "when": {"lq": {"max": 1}, "lk": {"min": 65}}}]})");
  KnownFailure known = read_known_failures(folder / "known.json").at(0);
  const auto excuses = [&](FailureKind kind, int64_t first_keys) {
    CaseResult result;
    result.verdict = Verdict::failure(kind, "");
    result.setting_values = {
        {"lq", int64_t{1}}, {"lk", first_keys}, {"lq", int64_t{5}}, {"lk", int64_t{104}}};
    return known.excuses(result);
  };
  EXPECT_TRUE(excuses(FailureKind::wrong, 65) && excuses(FailureKind::not_finite, 65));
  EXPECT_FALSE(excuses(FailureKind::wrong, 3));
  for (const FailureKind kind : {FailureKind::crash, FailureKind::hang, FailureKind::memory})
    EXPECT_FALSE(excuses(kind, 65));
  known.saved_verdict = Verdict::failure(FailureKind::wrong, "");
  EXPECT_TRUE(excuses(FailureKind::wrong, 65));
  known.saved_verdict = Verdict{};
  EXPECT_FALSE(excuses(FailureKind::wrong, 65));
}

TEST_F(Reports, ABadListOfKnownFailuresIsNamed) {
  const std::vector<std::pair<std::string, std::string>> lists{
      {R"({"op": "merge_states", "reason": "r"})", "'when'"},
      {R"({"op": "merge_states", "reason": "", "when": {}})", "reason is empty"},
      {R"({"op": "merge_states", "reason": "r", "when": {"token": 1}})", "tokens"},
      {R"({"op": "merge_states", "reason": "r", "when": {}, "seed": 1})", "seed"},
      {R"({"op": "merge_states", "reason": "r", "when": {}, "kind": "none"})", "kind"},
      {R"({"op": "merge_states", "reason": "r", "when": {}, "case": "gone"})", "gone"},
      {"3", "object"}};
  for (const auto& [list, words] : lists) {
    const Ran ran = run({"right"}, list);
    EXPECT_EQ(ran.status, 2) << list;
    EXPECT_TRUE(ran.said("known.json: known_failures[0]: ") && ran.said(words)) << ran.output;
  }
}

TEST(Summary, AnExactOperationHasNoShareOfABound) {
  const Ran ran = attncheck({"run", "--backend", "emu-cuda", "--op", "kv_indices", "--cases", "3"});
  EXPECT_EQ(ran.status, 0);
  EXPECT_FALSE(ran.said("of their bound")) << ran.output;
}

}  // namespace
}  // namespace attncheck::testing
