// A Call as the C interface describes it.
#pragma once

#include <vector>

#include "attncheck/backend.h"
#include "harness/types/call.h"

namespace attncheck {

class DescribedCall {
 public:
  // `tensors` are the call's inputs and outputs in the backend's memory, each name once. The call must
  // outlive this object.
  DescribedCall(const Call& call, std::vector<attncheck_tensor> tensors);
  DescribedCall(const DescribedCall&) = delete;
  DescribedCall& operator=(const DescribedCall&) = delete;

  // It has no workspace until the caller adds one.
  attncheck_call& get() { return call_; }

 private:
  std::vector<attncheck_tensor> tensors_;
  std::vector<attncheck_param> params_;
  std::vector<const attncheck_tensor*> input_list_;
  std::vector<const attncheck_tensor*> output_list_;
  std::vector<const attncheck_param*> param_list_;
  attncheck_call call_{};
};

}  // namespace attncheck
