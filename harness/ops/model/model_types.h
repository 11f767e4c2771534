// What a model's class knows, and its config.json does not say.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace attncheck {

enum class ModelTrait : uint8_t {
  known,              // its attention is as its fields and these traits say
  no_attention,       // every layer is recurrent
  sinks,              // in every layer
  wide_local_layers,  // those with a window have sinks, and twice the KV heads
  unit_scale,         // the logits are not scaled
  half_head_scale,    // as for a head of half the size
  head_scale,         // 1 / head size, with no root
  alibi,
  encoder,           // not causal, unless is_decoder
  global_first,      // a period of layers starts with the global one, where others end with it
  window_below_max,  // max_window_layers is where the windows end, and every second layer has one
  window_from_max,   // it is where they start
  compressed_keys,   // as DeepSeek V4 has them
  plain_pooling,     // and as V4.1 makes them: no overlap, no bias, and index keys that come from the entries
  full_is_indexed,   // its files may call a layer with an indexer "full_attention"
  chosen_blocks,     // as MiniMax M3 has them
  relative_bias,
  image_spans,   // an image's tokens, or a prefix's, all see each other
  lists_layers,  // nothing but layer_types says what its layers are
};

bool has_trait(const std::string& model_type, ModelTrait trait);

// Fields that files on the hub leave out when they have these values.
nlohmann::json default_fields(const std::string& model_type);

// What its attention has that no case will, or empty.
std::string unexpressed_in_type(const std::string& model_type);

}  // namespace attncheck
