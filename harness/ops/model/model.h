// A Hugging Face model, as far as it decides what its attention kernels are given.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/text.h"

namespace attncheck {

// One rank's share of an attention layer.
struct AttentionLayer {
  struct Latent {
    int64_t latent_dim = 0;
    int64_t rope_dim = 0;
    bool operator==(const Latent&) const = default;
  };

  // Engines give every rank the whole indexer.
  struct Indexer {
    int64_t heads = 0;
    int64_t head_dim = 0;
    int64_t topk = 0;  // in keys, each of which may stand for several tokens
    int64_t hidden_dim = 0;
    int64_t latent_dim = 0;  // of the query; the hidden size if the query has no latent
    int64_t ratio = 1;       // tokens to a key
    bool expands = false;    // attention takes the chosen keys' tokens, and not compressed entries
    bool has_weights = true;
    bool is_fused = true;  // as in DeepSeek V3.2, so that `index_project` and `indexer` describe it
    bool operator==(const Indexer&) const = default;

    int64_t listed() const { return expands ? topk * ratio + ratio - 1 : topk; }  // places in a query's list
  };

  // Makes one entry or index key of `ratio` tokens.
  struct Compressor {
    int64_t ratio = 1;
    bool overlap = false;
    int64_t head_dim = 0;
    bool has_scores = true;
    bool has_bias = true;
    bool has_norm = true;
    int64_t rope_dim = 0;
    bool operator==(const Compressor&) const = default;
  };

  // Each KV head attends to the blocks with its best scores.
  struct Blocks {
    int64_t size = 0;
    int64_t count = 0;
    int64_t head_dim = 0;  // of the scores' queries and keys
    int64_t first = 0;
    int64_t local = 0;
    bool operator==(const Blocks&) const = default;
  };

  int64_t heads = 1;
  int64_t kv_heads = 1;  // in MLA, as after the projection: one for each head
  int64_t head_dim = 0;
  int64_t head_dim_v = 0;
  bool causal = true;
  int64_t window_left = -1;
  int64_t window_right = -1;
  double scale = 0;
  double softcap = 0;
  bool alibi = false;
  bool sinks = false;
  bool bias = false;   // for each head, from relative positions
  bool spans = false;  // a request may have an image, whose tokens all see each other
  int64_t chunk = 0;
  int64_t chunks_back = 0;
  std::optional<Latent> latent;
  std::optional<Indexer> indexer;
  std::optional<Blocks> blocks;
  std::vector<Compressor> compressors;

  // As in DeepSeek V4: an entry is both key and value, and a query lists those of its window. With a ratio
  // above 0, it has a second list, of compressed entries.
  std::optional<int64_t> entry_ratio;

  bool operator==(const AttentionLayer&) const = default;
  bool has_own_scale() const;  // other than 1 / sqrt(head_dim)
};

struct LayerKind {
  AttentionLayer layer;
  std::vector<int64_t> numbers;  // of the layers that are alike; none for an encoder's

  std::string name() const;  // "layers 0, 2, 4, ... (13 in all)"
  std::string description() const;
};

struct ServedModel {
  std::string type;
  std::vector<LayerKind> kinds;  // at least one
  int64_t vocab = 0;             // 0 if it is not given
  Names unexpressed;             // what the model has and no case will
  Names assumed;                 // what the file does not say
};

// `path` is a config.json or its folder. `tp` ranks share the heads.
ServedModel read_model(const std::filesystem::path& path, int64_t tp);

std::string layer_numbers(const std::vector<int64_t>& numbers);

}  // namespace attncheck
