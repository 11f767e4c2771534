// A call's tensors in the backend's memory, from before the kernel runs until its results are read.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "harness/backend/worker/placed_tensor.h"
#include "harness/types/call.h"

namespace attncheck {

class PlacedCall {
 public:
  // Rejects a call that is too large to map. The call must outlive this object.
  PlacedCall(const attncheck_backend& backend, const Call& call);

  // The allocations: of the outputs that are no aliases, then of the inputs that are not updated in place.
  const std::deque<PlacedTensor>& tensors() const { return tensors_; }

  // A tensor as the kernel sees it, and the allocation that it lies in.
  struct View {
    attncheck_tensor tensor;
    const PlacedTensor* holder;
  };

  // Of the call's inputs and outputs, each name once.
  std::vector<View> views() const;

  void* add_workspace(int64_t bytes);
  const std::optional<PlacedTensor>& workspace() const { return workspace_; }

  // The outputs; a failure too, if the kernel wrote anywhere else.
  CallResult read_back();

 private:
  // Takes the outputs that lie in `input`. Says where else the kernel changed it, or nothing.
  std::string read_aliases(const PlacedTensor& input, Tensors& outputs) const;

  const attncheck_backend& backend_;
  const Call& call_;
  Aliases aliases_;  // of the outputs that the call has
  std::deque<PlacedTensor> tensors_;
  std::optional<PlacedTensor> workspace_;
};

}  // namespace attncheck
