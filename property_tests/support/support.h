// What the tests share: seeds, generated cases, scratch folders and the command line.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>

#include "harness/ops/registry.h"
#include "harness/run/runner.h"

namespace attncheck::testing {

bool is_long_run();  // ATTNCHECK_LONG=1

// Fixed, unless ATTNCHECK_LONG=1 draws a fresh one or ATTNCHECK_SEED names one.
uint64_t seed();

// `usual`, or 25 times that with ATTNCHECK_LONG=1.
int64_t cases(int64_t usual);

CaseSource source_of(const std::string& op, const Names& settings = {}, const std::string& contract = "{}");

// A law states itself with EXPECT_* and ASSERT_*, and is also broken if it throws. It runs again on each
// shrink, so what it varies from case to case must follow from `index`, which shrinks keep.
using Law = std::function<void(const Case&)>;
using IndexedLaw = std::function<void(const Case&, int64_t index)>;

struct LawOptions {
  Seconds shrink_time{20};
  std::filesystem::path out = "failures";  // where the shrunk case is saved
};

// Checks `law` as a RapidCheck property of the source's first cases(count) cases. While it holds, it sees
// each of them once and in order, so it may count them. The first case that breaks it is shrunk inside the
// source's settings, saved, and reported as one failure. Does nothing if the test has already failed.
void for_cases(const CaseSource& source, int64_t count, const Law& law, const LawOptions& options = {});
void for_cases(const CaseSource& source, int64_t count, const IndexedLaw& law,
               const LawOptions& options = {});

// The call's operation, parameters and inputs as a case, and the reference's outputs for that.
Case case_of(const Call& call);
Tensors reference_for(const Call& call);

Tensor tensor(DType dtype, const Shape& shape, const std::vector<double>& values);

// Within the tolerance of golden files, in every element.
::testing::AssertionResult close(const Tensors& a, const Tensors& b);

// Whether `action` throws BadInput with a message that holds `text`.
::testing::AssertionResult rejects(const std::function<void()>& action, const std::string& text);

class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();
  std::string operator/(const std::string& name) const { return (path_ / name).string(); }

 private:
  std::filesystem::path path_;
};

struct Ran {
  int status;
  std::string output;  // stdout and stderr

  bool said(const std::string& text) const { return output.find(text) != std::string::npos; }
};

// Runs the program. `environment` is a list of NAME=VALUE.
Ran attncheck(const Names& arguments, const Names& environment = {});

std::string library(const std::string& name);  // the path of libattncheck-NAME.so

}  // namespace attncheck::testing
