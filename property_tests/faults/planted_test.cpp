// The checker is checked: each planted fault must be reported, as what it is.
#include "core/json.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

struct Plant {
  std::string fault;
  std::string kind;
  std::string message;
};

std::string test_name(const ::testing::TestParamInfo<Plant>& test) {
  std::string name = test.param.fault;
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

class Planted : public ::testing::TestWithParam<Plant> {
 protected:
  // The results of every case. The run must go on after a failure.
  Json run(const std::string& backend, const std::string& op, int64_t count, const Names& more,
           const Names& environment = {}) const {
    Names arguments{"run",
                    "--backend",
                    backend,
                    "--op",
                    op,
                    "--cases",
                    std::to_string(count),
                    "--out",
                    folder_ / "saved",
                    "--json",
                    folder_ / "run.json",
                    "--junit",
                    folder_ / "run.xml"};
    arguments.insert(arguments.end(), more.begin(), more.end());
    const Ran ran = attncheck(arguments, environment);
    EXPECT_EQ(ran.status, 1) << ran.output;
    EXPECT_TRUE(ran.said("FAIL  " + op + " on ") && ran.said("replay  attncheck replay ")) << ran.output;
    EXPECT_FALSE(ran.said("\x1b"));
    Json cases = Json::parse(read_text_file(folder_ / "run.json"))["operations"][0]["cases"];
    EXPECT_EQ(cases.size(), count);
    return cases;
  }

  // The most shrunk failure of the expected kind.
  static Json expected_failure(const Json& cases) {
    Json best = {{"shrink_steps", -1}, {"path", ""}, {"case", ""}};
    for (const Json& c : cases) {
      const Json failure = c.value("failure", Json::object());
      const bool fits = failure.value("kind", "") == GetParam().kind &&
                        failure.value("detail", "").find(GetParam().message) != std::string::npos;
      if (fits && failure["shrink_steps"] > best["shrink_steps"]) best = failure;
    }
    EXPECT_GE(best["shrink_steps"], 0) << cases.dump(1);
    return best;
  }

  ScratchFolder folder_;
};

using InTheAttentionKernel = Planted;

TEST_P(InTheAttentionKernel, IsReportedShrunkAndReplayed) {
  const Names plant{"ATTNCHECK_PLANT=" + GetParam().fault};
  const Json failure = expected_failure(run(library("planted"), "attention", 20, {}, plant));
  EXPECT_TRUE(failure["case"].get<std::string>().starts_with("1 request")) << failure;
  EXPECT_EQ(failure["diagnosis"]["cause"] == "overrun", GetParam().fault == "overrun") << failure;
  EXPECT_FALSE(Json::parse(read_text_file(folder_ / "run.json"))["operations"][0].contains("advice"));
  EXPECT_LT(load_case(failure["path"].get<std::string>()).inputs.at("q").numel(), 1024) << failure;
  EXPECT_EQ(attncheck({"replay", failure["path"], "--backend", library("planted")}, plant).status, 1);
  EXPECT_EQ(attncheck({"replay", failure["path"], "--backend", library("planted")}).status, 0);
}

INSTANTIATE_TEST_SUITE_P(Planted, InTheAttentionKernel,
                         ::testing::Values(Plant{"missing-barrier", "error", "shared-memory race"},
                                           Plant{"missing-wait", "error", "missing wait"},
                                           Plant{"overrun", "error", "out of bounds: writes"},
                                           Plant{"mask-off-by-one", "wrong", "out["}),
                         test_name);

using InAPlugin = Planted;

TEST_P(InAPlugin, IsReportedAndTheRunGoesOn) {
  const bool hangs = GetParam().fault == "hang";
  const Names options{"--set",         "head_dim_v=8",    "--timeout", hangs ? "1" : "60",
                      "--shrink-time", hangs ? "0" : "10"};
  const Json failure = expected_failure(
      run(library("faulty") + ":" + GetParam().fault, "merge_states", hangs ? 5 : 400, options));
  if (GetParam().fault == "crash") {
    EXPECT_EQ(failure["case"], "1 state; 3 tokens; 1 head of 8; f32");
  }
  EXPECT_EQ(attncheck({"replay", failure["path"], "--backend", library("faulty")}).status, 0);
  const std::string junit = read_text_file(folder_ / "run.xml");
  EXPECT_NE(junit.find("<failure type=\"" + GetParam().kind + "\""), std::string::npos);
  EXPECT_EQ(junit.find("<not>"), std::string::npos);
}

INSTANTIATE_TEST_SUITE_P(
    Planted, InAPlugin,
    ::testing::Values(Plant{"crash", "crash", "died of signal 9"},
                      Plant{"exit", "crash", "exited with status 0"}, Plant{"hang", "hang", "within 1 s"},
                      Plant{"error", "error", "today"}, Plant{"overrun", "memory", "past the end of out"},
                      Plant{"underrun", "memory", "before out"},
                      Plant{"overruns-workspace", "memory", "past the end of the workspace"},
                      Plant{"writes-input", "memory", "to its input outs"},
                      Plant{"unrepeatable", "unrepeatable", "second call"},
                      Plant{"skips-empty-rows", "unwritten", "never written"},
                      Plant{"multiplies-empty-states", "not-finite", "nan"},
                      Plant{"ignores-strides", "memory", "between the rows"},
                      Plant{"wraps-offsets", "unwritten", "out["}),
    test_name);

TEST(Plugin, WithoutAFaultItPassesInEitherConvention) {
  for (const char* option : {"", ":other-conventions"}) {
    const Ran ran = attncheck({"run", "--backend", library("faulty") + option, "--cases", "60"});
    EXPECT_EQ(ran.status, 0);
    EXPECT_TRUE(ran.said("merge_states: 60 passed, 0 failed, 0 weak, 0 skipped")) << ran.output;
  }
}

TEST(Plugin, ARunOfSkipsIsNoPass) {
  const Ran ran = attncheck({"run", "--backend", library("faulty") + ":unsupported", "--cases", "5"});
  EXPECT_EQ(ran.status, 3);
  EXPECT_TRUE(ran.said("0 passed, 0 failed, 0 weak, 5 skipped")) << ran.output;
}

// The default contract allows FP8 weights with an FP8 query, and ALiBi by position. Ours do better.
TEST(OurKernels, PassATighterContractThanTheyDeclare) {
  const ScratchFolder folder;
  write_text_file(
      folder / "tight.json",
      R"({"supports": {"dtype": ["e4m3fn", "e4m3fnuz", "e5m2"], "alignment": 8}, "arithmetic": {"weights": "bf16", "alibi": "distance"}})");
  for (const char* backend : {"emu-cuda", "emu-hip"}) {
    const Ran ran = attncheck({"run", "--backend", backend, "--op", "attention", "--cases", "30", "--set",
                               "alibi=true", "--contract", folder / "tight.json"});
    EXPECT_EQ(ran.status, 0) << ran.output;
  }
}

}  // namespace
}  // namespace attncheck::testing
