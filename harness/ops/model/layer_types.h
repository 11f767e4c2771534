// Which layers of a model have full attention, which have a window, and which have something else.
#pragma once

#include <vector>

#include "harness/ops/model/config.h"

namespace attncheck {

struct LayerType {
  enum class Form : uint8_t { full, windowed, chunked, indexed, compressed, feed_forward, unexpressed };

  Form form = Form::full;
  std::string unexpressed;  // what the layer has instead of attention as we know it, or beside it
  int64_t ratio = 0;        // in a compressed layer, tokens to an entry
};

std::vector<LayerType> layer_types_of(const ModelConfig& config);

// In keys, the query's own included; 0 if the model has none. `config` may be one layer's.
int64_t window_of(const ModelConfig& config);

}  // namespace attncheck
