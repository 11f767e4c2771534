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
    int64_t topk = 0;
    int64_t hidden_dim = 0;
    int64_t latent_dim = 0;  // of the query; the hidden size if the query has no latent
    bool operator==(const Indexer&) const = default;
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
  std::optional<Latent> latent;
  std::optional<Indexer> indexer;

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
