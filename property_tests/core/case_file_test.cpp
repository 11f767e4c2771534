#include <random>

#include "harness/run/golden.h"
#include "property_tests/fuzz/exercise.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

std::string file_of(const std::string& header, size_t data_bytes, uint64_t claimed = 0) {
  const uint64_t length = claimed == 0 ? header.size() : claimed;
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\0');
}

std::string one_tensor(const std::string& entry, size_t data_bytes) {
  return file_of(R"({"__metadata__": {"op": "attention"}, "q": )" + entry + "}", data_bytes);
}

TEST(Tensor, ViewsShareElements) {
  const Tensor t = tensor(DType::bf16, {2, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_EQ(t.transposed(0, 1).real(2, 1), 6);
  EXPECT_EQ(t.select(1, 1).real(1), 5);
  EXPECT_EQ(t.slice(1, 1, 3).span(), 5);
  EXPECT_EQ(first_difference(t.transposed(0, 1), tensor(DType::bf16, {3, 2}, {1, 4, 2, 5, 3, 6})), -1);
  t.slice(1, 1, 2).fill(9);
  EXPECT_EQ(first_difference(t, tensor(DType::bf16, {2, 3}, {1, 9, 3, 4, 9, 7})), 5);
}

TEST(CaseFile, EverythingSurvivesARoundTrip) {
  const ScratchFolder folder;
  const Case saved{"attention",
                   {{"causal", true}, {"scale", 0.1}, {"window_left", int64_t{-1}}, {"layout", "HND"}},
                   {{"q", tensor(DType::e4m3fnuz, {1, 3}, {1, kNaN, -240}).transposed(0, 1)},
                    {"empty", Tensor::zeros(DType::i64, {0, 4})}},
                   {{"out", tensor(DType::f64, {}, {0.1})}},
                   {{"out", tensor(DType::f16, {1}, {2})}},
                   "{}",
                   R"({"seed": 3})",
                   {{"format", "pt"}}};
  save_case(saved, folder / "new/case.safetensors");
  const Case loaded = load_case(folder / "new/case.safetensors");
  EXPECT_EQ(std::tie(loaded.op, loaded.params, loaded.contract, loaded.placement, loaded.notes),
            std::tie(saved.op, saved.params, saved.contract, saved.placement, saved.notes));
  EXPECT_TRUE(close(loaded.inputs, saved.inputs));
  EXPECT_TRUE(close(loaded.expected, saved.expected));
  EXPECT_TRUE(close(loaded.actual, saved.actual));
}

TEST(CaseFile, DamageIsNamed) {
  const std::vector<std::pair<std::string, std::string>> table{
      {"", "truncated"},
      {file_of("{}", 0, 100), "truncated: the header claims 100 bytes"},
      {file_of("{}", 0, uint64_t{1} << 42U), "header claims 4398046511104 bytes"},
      {std::string("PK\3\4....."), "zip file"},
      {file_of("{\"q\": ", 0), "not valid JSON"},
      {file_of("[1]", 0), "must be a JSON object"},
      {file_of(std::string(100000, '['), 0), "nests deeper"},
      {file_of(R"({"a": 1, "a": 2})", 0), "the key 'a' twice"},
      {file_of("{}", 0), "names no operation"},
      {file_of(R"({"__metadata__": {"op": "attention", "attncheck": "2"}})", 0), "version '2'"},
      {file_of(R"({"__metadata__": {"op": "attention", "params": "{'causal': True}"}})", 0),
       "params is not valid JSON"},
      {file_of(R"({"__metadata__": {"op": "attention", "params": {}}})", 0), "must be a string"},
      {one_tensor(R"({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]})", 15), "tensor 'q': truncated"},
      {one_tensor(R"({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]})", 17), "1 stray byte"},
      {one_tensor(R"({"dtype": "F32", "shape": [4], "data_offsets": [0, 12]})", 12), "takes 16 bytes"},
      {one_tensor(R"({"dtype": "F32", "shape": [1099511627776], "data_offsets": [0, 4398046511104]})", 0),
       "past the limit"},
      {one_tensor(R"({"dtype": "U8", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]})", 0),
       "past the limit"},
      {one_tensor(R"({"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]})", 0), "at least 0"},
      {one_tensor(R"({"dtype": "C64", "shape": [0], "data_offsets": [0, 0]})", 0), "unknown dtype 'C64'"},
      {one_tensor(
           R"({"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}, "k": {"dtype": "U8", "shape": [2], "data_offsets": [1, 3]})",
           3),
       "overlaps"},
  };
  const ScratchFolder folder;
  for (const auto& [bytes, message] : table) {
    write_text_file(folder / "bad", bytes);
    EXPECT_TRUE(rejects([&] { load_case(folder / "bad"); }, message));
  }
  EXPECT_TRUE(rejects([&] { load_case(folder / "absent"); }, "No such file"));
  EXPECT_TRUE(rejects([&] { load_case(folder / "."); }, "not a regular file"));
}

TEST(CaseFile, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const ScratchFolder folder;
  write_text_file(folder / "kept", "old");
  const auto fail_midway = [](const ByteSink& sink) {
    sink("new", 3);
    reject("the disk is full");
  };
  EXPECT_TRUE(rejects([&] { write_file(folder / "kept", fail_midway); }, "full"));
  EXPECT_EQ(read_text_file(folder / "kept"), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "."), {}), 1);
}

TEST(CaseFile, ARewrittenFileKeepsItsPermissions) {
  const ScratchFolder folder;
  write_text_file(folder / "private", "old");
  std::filesystem::permissions(folder / "private", std::filesystem::perms::owner_all);
  write_text_file(folder / "private", "new");
  EXPECT_EQ(std::filesystem::status(folder / "private").permissions(), std::filesystem::perms::owner_all);
}

TEST(CaseFile, MutatedFilesAreReadOrRejected) {
  std::mt19937_64 random(seed());
  int64_t accepted = 0;
  int64_t tried = 0;
  for (const auto& path : find_cases(installation() / "share" / "golden")) {
    const std::string original = read_text_file(path);
    ASSERT_TRUE(exercise_case_reader(original)) << path;
    const size_t header = original.find("}}") + 2;
    for (int64_t i = 0; i < cases(150); ++i, ++tried) {
      std::string bytes = original;
      for (uint64_t edits = 1 + random() % 3; edits > 0; --edits) {
        char& byte = bytes[random() % (i % 2 == 0 ? std::min(2 * header, bytes.size()) : bytes.size())];
        byte = static_cast<char>(std::isdigit(static_cast<unsigned char>(byte)) != 0 ? '0' + random() % 10
                                                                                     : random());
      }
      if (i % 16 == 0) bytes.resize(random() % bytes.size());
      accepted += exercise_case_reader(bytes) ? 1 : 0;
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, tried);
}

TEST(Text, OnlyPrintableCharactersReachATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\n±\xff\xc2\x9b"), "a\\x1b[2J\\x0a±\\xff\\xc2\\x9b");
}

}  // namespace
}  // namespace attncheck::testing
