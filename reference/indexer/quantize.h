// `quantize` and `write_index_cache`.
#pragma once

#include "core/indexer/quantize.h"
#include "reference/codes.h"

namespace attncheck::reference {

// `codes` and `scales`.
inline Tensors quantize(const QuantizeArgs& a) {
  const Tensor codes = Tensor::zeros(a.scaling.format, {a.tokens(), a.scaling.code_bytes(a.x.shape[1])});
  const Tensor scales = Tensor::zeros(a.scaling.scale_type, {a.tokens(), a.blocks()});
  for (int64_t t = 0; t < a.tokens(); ++t) {
    const std::vector<double> row = row_of(a.x, a.x.at(t));
    for (int64_t b = 0; b < a.blocks(); ++b) {
      quantize_block(std::span(row).subspan(b * a.block, a.block), a.scaling,
                     codes.at(t, a.scaling.code_bytes(b * a.block)), scales.at(t, b));
    }
  }
  return {{"codes", codes}, {"scales", scales}};
}

// The cache afterwards, as a copy.
inline Tensor write_index_cache(const WriteIndexCacheArgs& a) {
  const bool shuffled = a.cache.form == IndexForm::shuffled;
  const IndexCache cache = a.cache.copy_as(shuffled ? IndexForm::rows : a.cache.form);
  for (const auto [token, slot] : a.mapping.stores()) {
    const std::vector<double> key = row_of(a.k, a.k.at(token));
    for (int64_t b = 0; b < cache.blocks(); ++b) {
      quantize_block(std::span(key).subspan(b * cache.block(), cache.block()), a.scaling,
                     cache.codes_at(slot, b), cache.scale_at(slot, b));
    }
  }
  return shuffled ? cache.copy_as(IndexForm::shuffled).bytes : cache.bytes;
}

}  // namespace attncheck::reference
