// `indexer`, as the chain of its stages. The quantized forms differ only in how a kernel arranges its work,
// so they have one reference.
#pragma once

#include "core/indexer/indexer.h"
#include "core/indexer/topk.h"
#include "reference/indexer/index_project.h"

namespace attncheck::reference {

// Rejects inputs so large that q or k passes bf16's range: their blocks would have no scale.
Projections projection_stage(const IndexerArgs& args, const ProjectionArithmetic& arithmetic = {},
                             const QueryNoise* noise = nullptr);

// The arguments of the last two stages, given what came before them. The top-k has no padding rows.
IndexLogitsArgs logits_stage(const IndexerArgs& args, const Tensor& q, const Tensor& weights,
                             const Tensor& cache);
TopkArgs topk_stage(const IndexerArgs& args, const Tensor& logits);

// Every output, the optional ones too.
Tensors indexer(const IndexerArgs& args);

}  // namespace attncheck::reference
