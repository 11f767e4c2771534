#include "property_tests/support/support.h"

#include <sys/wait.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "core/error.h"
#include "harness/report/text.h"
#include "harness/run/golden.h"

namespace attncheck::testing {

bool is_long_run() {
  const char* setting = std::getenv("ATTNCHECK_LONG");
  return setting != nullptr && std::string_view(setting) == "1";
}

uint64_t seed() {
  static const uint64_t chosen = [] {
    const char* setting = std::getenv("ATTNCHECK_SEED");
    const uint64_t value = setting != nullptr ? std::stoull(setting)
                           : is_long_run()    ? std::random_device()()
                                              : 1;
    fmt::print("ATTNCHECK_SEED={}\n", value);
    return value;
  }();
  return chosen;
}

int64_t cases(int64_t usual) { return is_long_run() ? 25 * usual : usual; }

CaseSource source_of(const std::string& op, const Names& settings, const std::string& contract) {
  return select_operations({.ops = {op}, .seed = seed(), .settings = settings},
                           [&](const std::string& /*op*/) { return contract; })
      .sources.at(0);
}

Case case_of(const Call& call) { return {call.op, call.params, call.inputs}; }

Tensors reference_for(const Call& call) { return operation_named(call.op).reference(case_of(call)); }

Tensor tensor(DType dtype, const Shape& shape, const std::vector<double>& values) {
  const Tensor flat = Tensor::zeros(dtype, {std::ssize(values)});
  flat.write_row(flat.data, values.data());
  return flat.reshaped(shape);
}

::testing::AssertionResult close(const Tensors& a, const Tensors& b) {
  const Names differences = golden_differences(a, b);
  return differences.empty() ? ::testing::AssertionSuccess()
                             : ::testing::AssertionFailure() << join(differences, "\n");
}

::testing::AssertionResult rejects(const std::function<void()>& action, const std::string& text) {
  try {
    action();
  } catch (const BadInput& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the message is: " << error.what() << "\nwanted: " << text;
  }
  return ::testing::AssertionFailure() << "accepted, instead of: " << text;
}

ScratchFolder::ScratchFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "attncheck-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Ran attncheck(const Names& arguments, const Names& environment) {
  Names words{"env", "-u", "ATTNCHECK_REQUIRE_DEVICE"};
  words.insert(words.end(), environment.begin(), environment.end());
  words.push_back((installation() / "bin" / "attncheck").string());
  words.insert(words.end(), arguments.begin(), arguments.end());
  // NOLINTNEXTLINE(bugprone-command-processor): the shell also tests how replay commands are quoted
  FILE* pipe = popen((shell_command(words) + " 2>&1").c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot start attncheck");
  std::string output;
  for (int letter = std::fgetc(pipe); letter != EOF; letter = std::fgetc(pipe))
    output += static_cast<char>(letter);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

std::string library(const std::string& name) {
  return (installation() / "lib" / fmt::format("libattncheck-{}.so", name)).string();
}

}  // namespace attncheck::testing
