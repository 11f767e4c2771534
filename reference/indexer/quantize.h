// `quantize` and `write_index_cache`.
#pragma once

#include "core/indexer/quantize.h"
#include "reference/codes.h"

namespace attncheck::reference {

// `codes` and `scales`.
inline Tensors quantize(const QuantizeArgs& a) {
  const Tensor codes = Tensor::zeros(a.scaling.format, a.x.shape);
  const Tensor scales = Tensor::zeros(DType::f32, {a.tokens(), a.blocks()});
  for (int64_t t = 0; t < a.tokens(); ++t) {
    const std::vector<double> row = row_of(a.x, a.x.at(t));
    for (int64_t b = 0; b < a.blocks(); ++b) {
      quantize_block(std::span(row).subspan(b * a.block, a.block), a.scaling, codes.at(t, b * a.block),
                     scales.at(t, b));
    }
  }
  return {{"codes", codes}, {"scales", scales}};
}

// The cache afterwards, as a copy.
inline Tensor write_index_cache(const WriteIndexCacheArgs& a) {
  const IndexCache cache = a.cache.in(a.cache.bytes.clone());
  for (const auto [token, slot] : a.mapping.stores())
    quantize_block(row_of(a.k, a.k.at(token)), a.scaling, cache.codes_at(slot), cache.scale_at(slot));
  return cache.bytes;
}

}  // namespace attncheck::reference
