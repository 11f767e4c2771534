#pragma once

#include "core/cache/pad_sequences.h"
#include "reference/exact.h"

namespace attncheck::reference {

inline Tensors pad_sequences(const PadSequencesArgs& a) {
  Tensors out = blank_outputs(a.outputs());
  for (int64_t b = 0; b < a.batch(); ++b) {
    const Tensor tokens = a.x.slice(0, a.cu_seqlens.integer(b), a.cu_seqlens.integer(b + 1));
    out["padded"].select(0, b).slice(0, 0, a.length(b)).copy_from(tokens);
    out["mask"].select(0, b).slice(0, 0, a.length(b)).fill(1);
  }
  return out;
}

}  // namespace attncheck::reference
