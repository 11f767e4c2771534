#include <algorithm>

#include "core/json.h"
#include "harness/backend/selftest.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

class CommandLine : public ::testing::Test {
 protected:
  // A small case that a wrong output cannot pass.
  std::string generate() const {
    const Ran ran = attncheck({"gen",
                               "--op",
                               "attention",
                               "--cases",
                               "1",
                               "--backend",
                               "emu-cuda",
                               "--set",
                               "lq=3",
                               "--set",
                               "lk=40",
                               "--set",
                               "batch=2",
                               "--set",
                               "dtype=f16",
                               "--set",
                               "family=needle",
                               "--set",
                               "empty_rows=false",
                               "--set",
                               "fp8_out=none",
                               "-o",
                               folder_ / "cases"});
    EXPECT_EQ(ran.status, 0) << ran.output;
    return folder_ / "cases/attention-1-0.safetensors";
  }

  Json run_to_json(const Names& more) const {
    Names arguments{"run", "--backend", "emu-hip", "--op",   "attention",         "--cases",
                    "14",  "--seed",    "5",       "--json", folder_ / "run.json"};
    arguments.insert(arguments.end(), more.begin(), more.end());
    EXPECT_EQ(attncheck(arguments).status, 0);
    Json cases = Json::parse(read_text_file(folder_ / "run.json"))["operations"][0]["cases"];
    for (Json& c : cases) c.erase("seconds");
    return cases;
  }

  ScratchFolder folder_;
};

TEST_F(CommandLine, GenEvalJudgeAndReplayWorkTogether) {
  const std::string file = generate();
  const std::string solved = folder_ / "solved.safetensors";
  EXPECT_TRUE(attncheck({"judge", file}).said("has no 'actual.out'"));
  EXPECT_EQ(attncheck({"replay", file, "--backend", "emu-hip"}).status, 0);
  ASSERT_EQ(attncheck({"eval", file, "-o", solved, "--backend", "emu-cuda"}).status, 0);
  ASSERT_EQ(attncheck({"eval", solved, "-o", solved}).status, 0);
  const Ran right = attncheck({"judge", solved});
  EXPECT_EQ(right.status, 0);
  EXPECT_TRUE(right.said("could be missed")) << right.output;

  Case c = load_case(solved);
  EXPECT_EQ(c.expected.at("out").dtype, DType::f64);
  const Tensor& out = c.actual.at("out");
  out.write(out.at(4, 0, 2), out.real(4, 0, 2) + 0.25);
  c.actual.erase("lse");
  save_case(c, solved);
  const Ran wrong = attncheck({"judge", solved});
  EXPECT_EQ(wrong.status, 1);
  EXPECT_TRUE(wrong.said("out[4,0,2] is") && wrong.said("; 1 of ")) << wrong.output;
}

TEST_F(CommandLine, GoldenUpdateShowsWhatChanged) {
  const std::string file = generate();
  EXPECT_EQ(attncheck({"golden", "check", folder_ / "cases"}).status, 2);
  EXPECT_TRUE(attncheck({"golden", "update", folder_ / "cases"}).said("expected.out is not stored"));
  EXPECT_EQ(attncheck({"golden", "check", folder_ / "cases", "--backend", "emu-hip"}).status, 0);

  const Case c = load_case(file);
  const Tensor& out = c.expected.at("out");
  out.write(out.at(1, 0, 3), out.real(1, 0, 3) + 1e-8);
  save_case(c, file);
  EXPECT_EQ(attncheck({"golden", "check", folder_ / "cases"}).status, 1);
  EXPECT_TRUE(attncheck({"golden", "update", folder_ / "cases"}).said("expected.out[1,0,3] is stored as"));
  EXPECT_TRUE(attncheck({"golden", "update", folder_ / "cases"}).said("0 updated, 1 unchanged"));
}

TEST_F(CommandLine, ShardsAddUpToTheWholeRun) {
  const Json whole = run_to_json({"--jobs", "1"});
  ASSERT_EQ(whole.size(), 14);
  Json joined = Json::array();
  for (const char* shard : {"0/3", "1/3", "2/3"}) {
    for (const Json& c : run_to_json({"--shard", shard})) joined.push_back(c);
  }
  std::sort(joined.begin(), joined.end(),
            [](const Json& a, const Json& b) { return a["index"] < b["index"]; });
  EXPECT_EQ(joined, whole);
}

TEST_F(CommandLine, AGoldenCheckSkipsOperationsThatTheContractDoesNotFit) {
  const Names check{"golden", "check", "--backend", "emu-cuda", "--contract", folder_ / "contract.json"};
  write_text_file(folder_ / "contract.json", R"({"supports": {"empty_states": "any"}})");
  const Ran fits = attncheck(check);
  EXPECT_EQ(fits.status, 0) << fits.output;
  EXPECT_TRUE(fits.said("--contract is for other operations")) << fits.output;
  write_text_file(folder_ / "contract.json", R"({"supports": {"empty_state": "any"}})");
  const Ran misspelt = attncheck(check);
  EXPECT_EQ(misspelt.status, 2);
  EXPECT_TRUE(misspelt.said("did you mean 'empty_states'")) << misspelt.output;
}

TEST_F(CommandLine, WithoutOpARunLeavesOutWhatDoesNotFit) {
  write_text_file(folder_ / "contract.json",
                  R"({"supports": {"states": 2, "head_dim_v": 64, "alignment": 8}})");
  const std::vector<std::pair<Names, std::string>> table{
      {{"--set", "states=3"}, "a setting that it lacks"},
      {{"--set", "dtype=f32"}, "contract rules that out"},
      {{"--contract", folder_ / "contract.json"}, "'states'"},
  };
  for (const auto& [options, reason] : table) {
    Names arguments{"run",    "--backend",          "emu-cuda", "--cases",          "2",
                    "--json", folder_ / "run.json", "--junit",  folder_ / "run.xml"};
    arguments.insert(arguments.end(), options.begin(), options.end());
    const Ran ran = attncheck(arguments);
    EXPECT_EQ(ran.status, 0) << ran.output;
    EXPECT_TRUE(ran.said("left out attention") && ran.said(reason) && ran.said("merge_states: 2 passed"))
        << ran.output;
    const Json report = Json::parse(read_text_file(folder_ / "run.json"));
    EXPECT_EQ(report["left_out"][0]["op"], "attention");
    EXPECT_EQ(report["left_out"].size() + report["operations"].size(), operations().size());
    EXPECT_NE(read_text_file(folder_ / "run.xml").find("name=\"left out\""), std::string::npos);
  }
}

TEST_F(CommandLine, EmptyCasesDecideNoRun) {
  const Ran ran =
      attncheck({"run", "--backend", "emu-cuda", "--op", "attention", "--cases", "4", "--set", "lq=0"});
  EXPECT_EQ(ran.status, 3);
  EXPECT_TRUE(ran.said("4 passed, 0 failed, 0 weak") && !ran.said("covered")) << ran.output;
}

TEST_F(CommandLine, ATimedRunEnds) {
  const Ran ran = attncheck({"run", "--backend", "emu-cuda", "--op", "merge_states", "--time", "0.2"});
  EXPECT_EQ(ran.status, 0);
  EXPECT_TRUE(ran.said(" passed, 0 failed")) << ran.output;
}

TEST_F(CommandLine, BadUsageGetsOneLineAndStatus2) {
  write_text_file(folder_ / "short.safetensors", read_text_file(generate()).substr(0, 3000));
  const std::vector<std::pair<Names, std::string>> table{
      {{}, "subcommand"},
      {{"rnu"}, "did you mean 'run'"},
      {{"run", "--op", "attn"}, "unknown operation"},
      {{"run", "--backend", "emu_cuda"}, "did you mean 'emu-cuda'"},
      {{"run", "--backend", "emu-cuda:fast"}, "unknown backend option"},
      {{"run", "--backend", "./absent.so"}, "absent.so"},
      {{"run", "--cases", "-1"}, "--cases is '-1'"},
      {{"run", "--cases", "3", "--time", "1"}, "excludes"},
      {{"run", "--shard", "3/3"}, "--shard"},
      {{"run", "--op", "attention", "--op", "merge_states", "--set", "family=needle"}, "for merge_states"},
      {{"run", "--set", "headdim=64"}, "did you mean 'head_dim'"},
      {{"run", "--set", "states=0"}, "for merge_states"},
      {{"run", "--op", "merge_states", "--set", "empty_rows=true", "--set", "empty_states=false"},
       "no case fits"},
      {{"run", "--json", ""}, "--json"},
      {{"run", "--json", folder_ / "same", "--junit", folder_ / "same"}, "the same file"},
      {{"golden", "check", "--saved-contract"}, "requires --backend"},
      {{"run", "--set", "head_dim=12"}, "contract rules that out"},
      {{"run", "--json", folder_ / "cases"}, "not a regular file"},
      {{"judge", folder_ / "short.safetensors"}, "truncated"},
      {{"eval", folder_ / "short.safetensors", "-o", folder_ / "never"}, "truncated"},
      {{"golden", "check", folder_ / "absent"}, "does not exist"},
  };
  for (const auto& [arguments, message] : table) {
    const Ran ran = attncheck(arguments);
    EXPECT_EQ(ran.status, 2) << ran.output;
    EXPECT_TRUE(ran.said(message)) << ran.output;
    EXPECT_EQ(std::count(ran.output.begin(), ran.output.end(), '\n'), 1) << ran.output;
  }
  EXPECT_FALSE(std::filesystem::exists(folder_ / "never"));
}

TEST_F(CommandLine, AMissingDeviceIs77UnlessItIsRequired) {
  const Names arguments{"run", "--backend", library("faulty") + ":no-device"};
  EXPECT_EQ(attncheck(arguments).status, 77);
  EXPECT_EQ(attncheck(arguments, {"ATTNCHECK_REQUIRE_DEVICE=1"}).status, 1);
}

TEST_F(CommandLine, ListShowsOperationsAndContracts) {
  const Ran table = attncheck({"list"});
  for (const Operation& operation : operations())
    EXPECT_TRUE(table.said(operation.name + " on ")) << table.output;
  const Json contract = Json::parse(attncheck({"list", "--op", "attention", "--backend", "emu-hip"}).output);
  EXPECT_EQ(contract["supports"]["alignment"], 8);
  EXPECT_EQ(contract["arithmetic"],
            Json::parse(attncheck({"list", "--op", "attention"}).output)["arithmetic"]);
}

// The emulators are what a device is compared with, so their own results are checked against plain loops.
TEST(Selftest, EmulatedPrimitivesComputeWhatTheyShould) {
  const Call call = primitives_call(1);
  for (const auto& [name, lanes] : {std::pair{"emu-cuda", 32}, {"emu-hip", 64}}) {
    const Tensors out = Backend(name).execute(call).outputs;
    const Tensor& words = call.inputs.at("words");
    int64_t sum = 0;
    for (int64_t t = 0; t < 256; ++t) {
      sum += words.integer(t);
      EXPECT_EQ(out.at("warp").integer(0, t), words.integer(t / lanes * lanes + words.integer(t) % lanes));
      EXPECT_EQ(out.at("warp").integer(2 + t % lanes / 32, t) >> (t % 32) & 1, words.integer(t) % 2);
      EXPECT_EQ(out.at("packed").integer(0, t) & 0xffff, encode(kF16, call.inputs.at("reals").real(t)));
      EXPECT_EQ(out.at("packed").integer(1, t) & 0xffff, encode(kBF16, call.inputs.at("reals").real(t)));
      for (int i = 0; i < 6; ++i) {
        const Tensor& codes = call.inputs.at(std::array{"e4m3fn", "e4m3fnuz", "e5m2"}[i % 3]);
        const int64_t at = t / codes.shape[1] * 64 + t % codes.shape[1];
        const double wanted = codes.real(at / 64, at % 64);
        const double got = decode(i < 3 ? kBF16 : kF16,
                                  out.at("staged").integer(i, at / 8, at % 8 / 2) >> (at % 2 * 16) & 0xffff);
        EXPECT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted)))
            << i << ": " << got << " for " << wanted;
      }
      double product = 0;
      for (int k = 0; k < 16; ++k)
        product += call.inputs.at("f16").real(t / 16, k) *
                   (k == 15 ? 0 : call.inputs.at("f16").real(16 + k, t % 16));
      EXPECT_EQ(out.at("products").real(0, t / 16, t % 16), product);
    }
    EXPECT_EQ(out.at("atomics").integer(0), sum);
    EXPECT_EQ(out.at("atomics").integer(2), sum);
  }
}

TEST(Selftest, AnEmulatorIsNoDefault) {
  const Names no_gpu{"CUDA_VISIBLE_DEVICES=-1", "HIP_VISIBLE_DEVICES=-1"};
  const Ran ran = attncheck({"selftest"}, no_gpu);
  EXPECT_EQ(ran.status, 77);
  EXPECT_TRUE(ran.said("selftest needs a GPU")) << ran.output;
  EXPECT_EQ(attncheck({"selftest", "--backend", "emu-cuda"}, no_gpu).status, 0);
}

TEST(Selftest, ADifferenceFromTheEmulatorIsFound) {
  const Call call = primitives_call(1);
  const auto differing = [&](const char* device, const char* emulator) {
    Names exact;
    Names rounded;
    for (const auto& [name, difference] :
         compare_primitives(Backend(device).execute(call).outputs, Backend(emulator).execute(call).outputs)) {
      if (!difference.empty())
        (name.find(" sums of ") == std::string::npos ? exact : rounded).push_back(name);
    }
    return std::pair(exact, contains(rounded, "f16 sums of numbers of many sizes") &&
                                contains(rounded, "bf16 sums of numbers of many sizes"));
  };
  EXPECT_EQ(differing("emu-hip:gfx90a", "emu-hip"), std::pair(Names{"f16 product of subnormals"}, true));
  EXPECT_EQ(differing("emu-cuda:sm_90", "emu-cuda"), std::pair(Names{}, true));
}

TEST(Selftest, ADeviceIsComparedWithItsOwnMatrixUnit) {
  EXPECT_EQ(emulator_of("NVIDIA A100 (sm_80)"), "emu-cuda");
  EXPECT_EQ(emulator_of("NVIDIA H100 (sm_90)"), "emu-cuda:sm_90");
  EXPECT_EQ(emulator_of("AMD Instinct MI250X (gfx90a:sramecc+:xnack-)"), "emu-hip:gfx90a");
  EXPECT_EQ(emulator_of("AMD Instinct MI300X (gfx942:sramecc+:xnack-)"), "emu-hip");
}

}  // namespace
}  // namespace attncheck::testing
