#include "harness/ops/model/sparse_layers.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

constexpr int64_t kLongestGroup = 1024;  // of tokens, in a block or a compressed key

// DeepSeek V4 has an indexer, and overlapping groups, only at this ratio. V4.1 has an indexer at every ratio.
constexpr int64_t kIndexedRatio = 4;
constexpr int64_t kRotatedInEntry = 64;

AttentionLayer::Indexer deepseek_indexer(const ModelConfig& c) {
  return {c.required({"index_n_heads"}, 1, limits::kHeads),
          c.required({"index_head_dim"}, 1, limits::kHeadDim),
          c.required({"index_topk"}, 1, limits::kRequests), hidden_size_of(c),
          c.integer({"q_lora_rank"}, 1, kWidestHidden).value_or(hidden_size_of(c))};
}

// The file counts the tokens that a query may choose, and the indexer chooses them `ratio` at a time.
void pool_keys(int64_t ratio, AttentionLayer::Indexer& indexer) {
  if (indexer.topk % ratio != 0)
    reject("the indexer cannot choose {} in groups of {}", count_of(indexer.topk, "token"), ratio);
  indexer.topk /= ratio;
  indexer.ratio = ratio;
  indexer.expands = true;
  indexer.is_fused = false;
}

// Older files have these fields in a part of their own, under other names.
AttentionLayer::Blocks minimax_blocks(const ModelConfig& c) {
  const ModelConfig older = c.part({"sparse_attention_config"});
  const auto size_named = [&](const char* old_name, const char* name, int64_t least, int64_t most) {
    const auto given = older.integer({old_name}, least, most);
    return given ? *given : c.required({name}, least, most);
  };
  return {.size = size_named("sparse_block_size", "index_block_size", 1, kLongestGroup),
          .count = size_named("sparse_topk_blocks", "index_topk_blocks", 1, limits::kRequests),
          .head_dim = size_named("sparse_index_dim", "index_head_dim", 1, limits::kHeadDim),
          .first = older.integer({"sparse_init_block"}, 0, limits::kRequests).value_or(0),
          .local = size_named("sparse_local_block", "index_local_blocks", 0, limits::kRequests)};
}

}  // namespace

bool has_known_indexer(const ModelConfig& config) {
  return config.find({"kv_lora_rank", "indexer_budget"}) != nullptr || config.is(ModelTrait::chosen_blocks);
}

void read_indexer(const ModelConfig& config, AttentionLayer& layer) {
  if (config.is(ModelTrait::chosen_blocks)) {
    layer.blocks = minimax_blocks(config);
  } else if (const auto budget = config.integer({"indexer_budget"}, 1, limits::kRequests)) {  // Qwen4
    layer.indexer = {.heads = config.required({"indexer_n_heads"}, 1, limits::kHeads),
                     .head_dim = config.required({"indexer_head_dim"}, 1, limits::kHeadDim),
                     .topk = *budget,
                     .has_weights = false};
    pool_keys(config.required({"indexer_compress_ratio"}, 1, kLongestGroup), *layer.indexer);
    // Its norm and its rotation are not those of `compress_kv`, so only the mean is left.
    layer.compressors = {{.ratio = layer.indexer->ratio,
                          .head_dim = layer.indexer->head_dim,
                          .has_scores = false,
                          .has_bias = false,
                          .has_norm = false}};
  } else {
    layer.indexer = deepseek_indexer(config);
    const int64_t pool = config.integer({"index_kpool"}, 1, kLongestGroup).value_or(1);  // GLM-5 Next
    if (pool == 1) return;
    pool_keys(pool, *layer.indexer);
    layer.compressors = {{.ratio = pool, .head_dim = layer.indexer->head_dim, .has_norm = false}};
  }
}

void read_entries(const ModelConfig& config, int64_t ratio, AttentionLayer& layer) {
  if (layer.window_left < 0) config.reject_missing("sliding_window");
  layer.latent = {layer.head_dim, 0};
  layer.entry_ratio = ratio;
  if (ratio == 0) return;
  const bool is_plain = config.is(ModelTrait::plain_pooling);
  AttentionLayer::Compressor compressor{
      .ratio = ratio,
      .overlap = !is_plain && ratio == kIndexedRatio,
      .head_dim = layer.head_dim,
      .has_bias = !is_plain,
      .rope_dim = config.integer({"qk_rope_head_dim"}, 0, layer.head_dim).value_or(kRotatedInEntry)};
  layer.compressors = {compressor};
  if (!is_plain && ratio != kIndexedRatio) return;
  layer.indexer = deepseek_indexer(config);
  layer.indexer->ratio = ratio;
  layer.indexer->is_fused = false;
  compressor.head_dim = layer.indexer->head_dim;
  if (!is_plain) layer.compressors.push_back(compressor);
}

}  // namespace attncheck
