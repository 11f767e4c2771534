#include "core/speculative/target_probs.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

void expect_rows_of_tokens(const Tensor& rows) {
  expect_size("the number of requests", rows.shape[0], 0, limits::kRequests);
  expect_size(fmt::format("a request's number of rows in {}", rows.name), rows.shape[1], 1,
              limits::kTreeNodes);
  expect_size("the number of rows in the batch", rows.shape[0] * rows.shape[1], 0, limits::kTokens);
  expect_size("the vocabulary", rows.shape[2], 1, limits::kVocabulary);
}

TargetLogits TargetLogits::read(const Arguments& in) {
  TargetLogits a;
  a.logits = in.tensor("logits", kOutputTypes, {{"B"}, {"n"}, {"V"}});
  expect_rows_of_tokens(a.logits);
  a.bias = in.optional_tensor("bias", kOutputTypes, {{"B", a.batch()}, {"V", a.vocab()}});
  a.vocab_mask =
      in.optional_tensor("vocab_mask", {DType::i32},
                         {{"B", a.batch()}, {"n", a.nodes()}, {"ceil(V/32)", ceil_div(a.vocab(), 32)}});
  return a;
}

std::vector<double> TargetLogits::scores(int64_t request, int64_t node) const {
  std::vector<double> row(vocab());
  logits.read_row(logits.at(request, node), row.data());
  if (bias) {
    std::vector<double> added(vocab());
    bias->read_row(bias->at(request), added.data());
    for (int64_t x = 0; x < vocab(); ++x) row[x] += added[x];
  }
  for (int64_t x = 0; vocab_mask && x < vocab(); ++x) {
    if ((vocab_mask->integer(request, node, x / 32) >> x % 32 & 1) == 0) row[x] = -kInfinity;
  }
  return row;
}

void TargetLogits::check_row(int64_t request, int64_t node) const {
  const std::vector<double> row = scores(request, node);
  for (int64_t x = 0; x < vocab(); ++x) {
    if (row[x] < kInfinity) continue;
    const double logit = logits.real(request, node, x);
    if (logit < kInfinity) reject_non_finite("bias", {request, x}, bias->real(request, x));
    reject_non_finite("logits", {request, node, x}, logit);
  }
  const double most = *std::max_element(row.begin(), row.end());
  if (most == -kInfinity) {
    reject("node {} of request {} allows no token: {}", node, request,
           vocab_mask ? "each is off in vocab_mask, or has a logit or bias of -inf"
                      : "each has a logit or bias of -inf");
  }
  if (std::abs(most) > largest(kF32))
    reject("logits[{},{}] plus bias peaks at {:g}, which does not fit in fp32", request, node, most);
}

TargetProbsArgs TargetProbsArgs::read(const Tensors& inputs, const Params& params) {
  const Arguments in(inputs, params,
                     {"logits", "bias", "vocab_mask", "temperature", "top_k", "top_p", "min_p"}, {});
  const TargetLogits target = TargetLogits::read(in);
  const Axes each_request{{"B", target.batch()}};
  return {target, in.tensor("temperature", {DType::f32}, each_request),
          in.optional_tensor("top_k", kIndexTypes, each_request),
          in.optional_tensor("top_p", {DType::f32}, each_request),
          in.optional_tensor("min_p", {DType::f32}, each_request)};
}

void TargetProbsArgs::check_values() const {
  expect_finite(temperature);
  for (int64_t b = 0; b < batch(); ++b) {
    if (temperature.real(b) < 0)
      reject("temperature[{}] is {:g}, but must be at least 0", b, temperature.real(b));
    if (top_p && !(top_p->real(b) > 0)) reject("top_p[{}] is {:g}, but must be above 0", b, top_p->real(b));
    if (const double share = min_p ? min_p->real(b) : 0; std::isnan(share) || share < 0 || share > 1)
      reject("min_p[{}] is {:g}, but must be from 0 to 1", b, share);
    for (int64_t node = 0; node < nodes(); ++node) check_row(b, node);
  }
}

}  // namespace attncheck
