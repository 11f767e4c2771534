#include "reference/cache/compress_steps.h"

#include "reference/indexer/hadamard.h"

namespace attncheck::reference {

PooledTokens::PooledTokens(const CompressKvArgs& stored, const CompressKvArgs::Token& closing) {
  const int64_t d = stored.head_dim();
  const int64_t start = stored.group_start(closing);
  const int64_t first = first_live_token(start, stored.ratio, stored.overlap);
  x.resize(d, closing.position + 1 - first);
  scores.resizeLike(x);
  const Tensor part = stored.state_cache.slice(2, 0, d);
  const int64_t number_bytes = part.strides[2] * size_of(part.dtype);
  for (int64_t j = first; j <= closing.position; ++j) {
    const int64_t channel = stored.overlap && j >= start ? d : 0;
    const std::byte* row = stored.state_row(closing.request, j);
    part.read_row(row + channel * number_bytes, x.col(j - first).data());
    part.read_row(row + (stored.width() + channel) * number_bytes, scores.col(j - first).data());
  }
}

EntryRotation::EntryRotation(const CompressKvArgs& args, const CompressKvArgs::Token& closing)
    : own(args.rope_dim()), other(args.rope_dim()) {
  const std::vector<double> row = row_of(*args.cos_sin, args.cos_sin->at(args.group_start(closing)));
  const int64_t pairs = args.rope_dim() / 2;
  for (int64_t i = 0; i < pairs; ++i) {
    own[2 * i] = own[2 * i + 1] = row[i];
    other[2 * i] = -row[pairs + i];
    other[2 * i + 1] = row[pairs + i];
  }
}

Eigen::ArrayXd EntryRotation::partners(const Eigen::ArrayXd& y) const {
  Eigen::ArrayXd exchanged = y.tail(own.size());
  for (int64_t i = 0; i < exchanged.size(); i += 2) std::swap(exchanged[i], exchanged[i + 1]);
  return exchanged;
}

EntrySteps::EntrySteps(const CompressKvArgs& args, const CompressKvArgs::Token& closing,
                       const PooledTokens& tokens) {
  const Eigen::ArrayXd top = tokens.scores.rowwise().maxCoeff();
  const Eigen::ArrayXXd weights = (tokens.scores.colwise() - top).exp();
  pooled = (weights * tokens.x).rowwise().sum() / weights.rowwise().sum();

  normed = pooled;
  if (args.norm_weight) {
    args.norm_weight->read_row(args.norm_weight->data, normed.data());
    normed *= pooled / std::sqrt(pooled.square().mean() + args.eps);
  }

  rotated = normed;
  if (args.cos_sin) {
    const EntryRotation by(args, closing);
    rotated.tail(args.rope_dim()) = normed.tail(args.rope_dim()) * by.own + by.partners(normed) * by.other;
  }

  result = rotated;
  if (args.hadamard) hadamard_row({result.data(), static_cast<size_t>(result.size())});
}

}  // namespace attncheck::reference
