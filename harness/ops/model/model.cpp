#include "harness/ops/model/model.h"

#include <fmt/core.h>

#include <cmath>

namespace attncheck {

bool AttentionLayer::has_own_scale() const {
  return std::abs(scale * std::sqrt(static_cast<double>(head_dim)) - 1) > 1e-6;  // as custom_scale has it
}

std::string layer_numbers(const std::vector<int64_t>& numbers) {
  constexpr size_t kShown = 3;
  if (numbers.size() > 2 && numbers.back() - numbers.front() + 1 == std::ssize(numbers))
    return fmt::format("layers {} to {}", numbers.front(), numbers.back());
  Names shown;
  for (size_t i = 0; i < numbers.size() && i < kShown; ++i) shown.push_back(std::to_string(numbers[i]));
  if (numbers.size() > kShown) shown.push_back(fmt::format("... ({} in all)", numbers.size()));
  return (numbers.size() == 1 ? "layer " : "layers ") + join(shown);
}

std::string LayerKind::name() const {
  return numbers.empty() ? "the encoder and cross-attention" : layer_numbers(numbers);
}

std::string LayerKind::description() const {
  const AttentionLayer& l = layer;
  Names parts{fmt::format("{} of {}", count_of(l.heads, "head"), l.head_dim)};
  if (l.head_dim_v != l.head_dim) parts.push_back(fmt::format("values of {}", l.head_dim_v));
  parts.push_back(l.latent ? fmt::format("MLA entries of {}+{}", l.latent->latent_dim, l.latent->rope_dim)
                           : count_of(l.kv_heads, "KV head"));
  parts.emplace_back(l.causal ? "causal" : "not causal");
  if (l.window_right >= 0) {
    parts.push_back(fmt::format("a window of {} to each side", count_of(l.window_right, "key")));
  } else if (l.window_left >= 0) {
    parts.push_back(fmt::format("a window of {}", count_of(l.window_left + 1, "key")));
  }
  if (l.has_own_scale()) parts.push_back(fmt::format("scale {:g}", l.scale));
  if (l.softcap > 0) parts.push_back(fmt::format("softcap {:g}", l.softcap));
  if (l.alibi) parts.emplace_back("ALiBi");
  if (l.sinks) parts.emplace_back("sinks");
  if (l.bias) parts.emplace_back("a bias");
  if (l.spans) parts.emplace_back("spans");
  if (l.chunk > 0)
    parts.push_back(fmt::format("chunks of {}{}", l.chunk, l.chunks_back > 0 ? ", and the one before" : ""));
  if (l.entry_ratio > 0)
    parts.push_back(fmt::format("an entry for every {}", count_of(*l.entry_ratio, "token")));
  if (l.blocks)
    parts.push_back(fmt::format("{} of {}", count_of(l.blocks->count, "chosen block"), l.blocks->size));
  if (l.indexer) {
    parts.push_back(
        fmt::format("an indexer with {} of {} that picks {}{}", count_of(l.indexer->heads, "head"),
                    l.indexer->head_dim, count_of(l.indexer->topk, "key"),
                    l.indexer->ratio > 1 ? fmt::format(" of {} tokens each", l.indexer->ratio) : ""));
  }
  return join(parts, "; ");
}

}  // namespace attncheck
