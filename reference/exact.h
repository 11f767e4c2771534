// For references whose outputs are indices, flags or copies.
#pragma once

#include "core/arguments.h"

namespace attncheck::reference {

// Each output before anything is put in it: -1 in a list of indices, and 0 in any other.
inline Tensors blank_outputs(const std::vector<Output>& outputs) {
  Tensors blank;
  for (const Output& output : outputs)
    blank[output.name] = Tensor::full(output.dtype, output.shape, output.dtype == DType::i32 ? -1 : 0);
  return blank;
}

// tensor[index...] = value
template <class... Index>
void put(const Tensor& tensor, int64_t value, Index... index) {
  tensor.write(tensor.at(index...), static_cast<double>(value));
}

}  // namespace attncheck::reference
