// The backend option `graph`: a call's launches are captured, and replayed for as long as the calls that
// follow differ only in what their tensors hold.
#pragma once

#include <tuple>
#include <utility>
#include <vector>

#include "optimized/common/call.h"

namespace attncheck::optimized {

class GraphRunner {
 public:
  // True if the last call's graph served again.
  bool run(const Launcher& launcher, Call call) {
    Key key{launcher.op, call.params, {}};
    for (const Tensors& tensors : {call.inputs, call.outputs, Tensors{{"", call.workspace}}}) {
      for (const auto& [name, t] : tensors)
        std::get<2>(key).emplace_back(name, t.data, t.dtype, t.shape, t.strides);
    }
    const bool kept = graph_ && key == key_;
    if (!kept) {
      const HiddenIndices hidden(call.inputs);
      graph_ = gpu::capture([&](void* stream) {
        call.stream = stream;
        launcher.run(call);
      });
      key_ = std::move(key);
    }
    graph_();
    return kept;
  }

 private:
  using Place = std::tuple<std::string, const std::byte*, DType, Shape, Shape>;
  using Key = std::tuple<std::string, Params, std::vector<Place>>;

  // A device refuses to be read during a capture. The emulator's memory is the host's, so there the index
  // tensors hold zeros meanwhile: a launcher that looks at them captures an idle batch, and its case fails.
  class HiddenIndices {
   public:
    explicit HiddenIndices([[maybe_unused]] const Tensors& inputs) {
#ifdef GPU_EMULATED
      for (const auto& [name, tensor] : inputs) {
        if (tensor.dtype == DType::i32 || tensor.dtype == DType::i64)
          saved_.emplace_back(tensor, tensor.clone());
      }
      for (const auto& [tensor, values] : saved_) tensor.fill(0);
#endif
    }
    HiddenIndices(const HiddenIndices&) = delete;
    HiddenIndices& operator=(const HiddenIndices&) = delete;
    ~HiddenIndices() {
      for (const auto& [tensor, values] : saved_) tensor.copy_from(values);
    }

   private:
    std::vector<std::pair<Tensor, Tensor>> saved_;
  };

  Key key_;
  gpu::Graph graph_;
};

}  // namespace attncheck::optimized
