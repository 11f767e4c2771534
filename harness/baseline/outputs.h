// What a baseline keeps of a kernel's outputs on one case, and how new outputs differ from that.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/baseline/row_errors.h"
#include "harness/check/case_check.h"

namespace attncheck::baseline {

struct StoredOutput {
  std::string hash;             // of its type, its shape, and the bits of the part that is specified
  std::string bands;            // a short hash of each of a few parts of axis 0
  std::vector<int64_t> sample;  // the bits of a few elements, at places that depend only on its size
};

struct StoredOutputs {
  std::map<std::string, StoredOutput> outputs;
  double share = 0;  // of the bound
  ErrorSizes errors{};
};

struct OutputChange {
  std::string output;
  std::string text;  // "out[0,1,2] was 0.5 and is 0.25"
  bool is_gone = false;
};

// The specified parts of the outputs that the check's kernel gave.
Tensors defined_outputs(const CaseCheck& check, const Tensors& actual);

std::map<std::string, StoredOutput> stored_form(const Tensors& outputs);
std::vector<OutputChange> changes_between(const std::map<std::string, StoredOutput>& stored,
                                          const Tensors& outputs);

}  // namespace attncheck::baseline
