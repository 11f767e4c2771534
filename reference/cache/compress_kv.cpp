#include "reference/cache/compress_kv.h"

#include "core/parallel.h"
#include "reference/cache/compress_steps.h"
#include "reference/codes.h"

namespace attncheck::reference {

CompressKvArgs with_new_states(const CompressKvArgs& args, int64_t end) {
  CompressKvArgs stored = args;
  stored.state_cache = args.state_cache.clone();
  Eigen::ArrayXd given(args.width());
  Eigen::ArrayXf row = Eigen::ArrayXf::Zero(2 * args.width());
  const auto in_fp32 = [&](const Tensor& rows, int64_t index) {
    rows.read_row(rows.at(index), given.data());
    return given.cast<float>();
  };
  auto scores = row.tail(args.width());
  for (const CompressKvArgs::Token& token : args.new_tokens()) {
    if (token.row >= end) break;
    row.head(args.width()) = in_fp32(args.x, token.row);
    scores.setZero();
    if (args.scores) scores = in_fp32(*args.scores, token.row);
    if (args.score_bias) scores += in_fp32(*args.score_bias, token.position % args.ratio);
    std::memcpy(stored.state_row(token.request, token.position), row.data(), row.size() * sizeof(float));
  }
  return stored;
}

void store_compressed_entry(const EntryCache& cache, int64_t slot, std::span<const double> entry) {
  const EntryBytes bytes = cache.at(slot);
  std::vector<double> numbers(entry.size());
  for (int64_t i = 0; i < cache.head_dim; ++i) {
    const auto code = static_cast<uint16_t>(encode(kBF16, static_cast<float>(entry[i])));
    numbers[i] = std::bit_cast<float>(uint32_t{code} << 16U);
    if (i >= cache.coded) std::memcpy(&bytes.tail[(i - cache.coded) * sizeof code], &code, sizeof code);
  }
  const BlockScaling& rule = cache.rule;
  for (int64_t b = 0; b < cache.blocks(); ++b) {
    quantize_block(std::span(numbers).subspan(b * rule.block, rule.block), rule,
                   &bytes.codes[rule.code_bytes(b * rule.block)], &bytes.scales[b * rule.scale_bytes()]);
  }
  std::ranges::fill(bytes.spare, std::byte{0});
}

std::vector<double> entry_with_rounded_weights(const CompressKvArgs& stored,
                                               const CompressKvArgs::Token& closing,
                                               const std::function<double(double)>& weight,
                                               const std::function<double(double)>& product) {
  PooledTokens tokens(stored, closing);
  const Eigen::ArrayXXd powers = (tokens.scores.colwise() - tokens.scores.rowwise().maxCoeff()).exp();
  const Eigen::ArrayXXd weights = (powers.colwise() / powers.rowwise().sum()).unaryExpr(weight);
  const Eigen::ArrayXd sums = (weights * tokens.x).unaryExpr(product).rowwise().sum();
  tokens.x = sums.unaryExpr(product);  // as one token, whose weight is 1
  tokens.scores = Eigen::ArrayXd::Zero(sums.size());
  const EntrySteps steps(stored, closing, tokens);
  return {steps.result.begin(), steps.result.end()};
}

Tensors compress_kv(const CompressKvArgs& args) {
  const CompressKvArgs stored = with_new_states(args);
  const Tensor out = Tensor::zeros(DType::f64, {args.tokens(), args.head_dim()});
  const std::vector<CompressKvArgs::Token> closing = args.closing_tokens();
  parallel_for(std::ssize(closing), [&](int64_t i) {
    const EntrySteps steps(args, closing[i], PooledTokens(stored, closing[i]));
    out.write_row(out.at(closing[i].row), steps.result.data());
  });
  Tensors outputs{{"out", out}, {"state_cache", stored.state_cache}};
  if (!args.cache) return outputs;
  const EntryCache cache = args.cache->in(outputs["cache"] = args.cache->tensor.clone());
  for (const auto [token, slot] : args.closing_slots().stores())
    store_compressed_entry(cache, slot, row_of(out, out.at(token)));
  return outputs;
}

}  // namespace attncheck::reference
