// How a layer chooses its keys, and how it compresses them.
#pragma once

#include "harness/ops/model/config.h"
#include "harness/ops/model/model.h"

namespace attncheck {

bool has_known_indexer(const ModelConfig& config);

// These complete a layer whose sizes have been read.
void read_indexer(const ModelConfig& config, AttentionLayer& layer);
void read_entries(const ModelConfig& config, int64_t ratio, AttentionLayer& layer);  // of DeepSeek V4

}  // namespace attncheck
