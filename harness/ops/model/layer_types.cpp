#include "harness/ops/model/layer_types.h"

#include <algorithm>

#include "core/error.h"
#include "core/limits.h"
#include "harness/ops/model/sparse_layers.h"

namespace attncheck {
namespace {

using Form = LayerType::Form;

constexpr int64_t kMostLayers = 4096;
constexpr int64_t kLargestRatio = 1024;
constexpr const char* kRecurrent = "linear attention, Mamba or another recurrence";

LayerType full_if(bool is_full, LayerType otherwise = {Form::unexpressed, kRecurrent}) {
  return is_full ? LayerType{} : std::move(otherwise);
}

LayerType type_named(const std::string& name, const ModelConfig& config) {
  if (name == "attention" && config.find({"attention_window_size"}) != nullptr) return {Form::windowed};
  if (contains({"full_attention", "attention", "global", "*"}, name)) return {};
  if (contains({"sliding_attention", "local"}, name)) return {Form::windowed};
  if (contains({"hybrid", "hybrid_sliding"}, name))
    return {name == "hybrid" ? Form::full : Form::windowed,
            "the recurrence or convolution beside the attention"};
  if (contains({"indexed_attention", "deepseek_sparse_attention"}, name)) return {Form::indexed};
  if (contains({"mlp", "moe", "-", "E"}, name)) return {Form::feed_forward};
  if (contains({"linear_attention", "mamba", "recurrent", "M"}, name)) return {Form::unexpressed, kRecurrent};
  if (name == "conv") return {Form::unexpressed, "a convolution"};
  if (name == "chunked_attention") return {Form::chunked};
  if (config.is(ModelTrait::compressed_keys)) {
    if (const auto ratio = config.part({"compress_rates"}).integer({name.c_str()}, 1, kLargestRatio))
      return {.form = Form::compressed, .ratio = *ratio};
  }
  return {Form::unexpressed, fmt::format("the layer type '{}'", name.substr(0, 60))};
}

// The names of the layers' types, if the file lists them. A list that is too short repeats.
Names listed_types(const ModelConfig& config) {
  for (const char* name :
       {"layer_types", "layers_block_type", "attention_layers", "attn_layers", "block_types"}) {
    if (const Json* list = config.find({name})) return json_names(*list, name);
  }
  Names letters;
  for (const char letter : config.text({"hybrid_override_pattern"}).substr(0, kMostLayers + 1))
    letters.emplace_back(1, letter);
  return letters;
}

bool lists_layer(const Json* numbers, int64_t number) {
  return numbers != nullptr && numbers->is_array() &&
         std::find(numbers->begin(), numbers->end(), Json(number)) != numbers->end();
}

// The layer's entry in such a list, if there is one.
std::optional<int64_t> entry_of(const ModelConfig& config, const char* name, int64_t number,
                                int64_t most = INT32_MAX) {
  const Json* list = config.find({name});
  if (list == nullptr || !list->is_array() || number >= std::ssize(*list)) return std::nullopt;
  return json_integer((*list)[number], fmt::format("an entry of {}", name), 0, most);
}

// Each family of hybrids had its own fields before Transformers wrote layer_types.
std::optional<LayerType> hybrid_type(const ModelConfig& config, int64_t number) {
  if (config.is(ModelTrait::no_attention)) return full_if(false);
  if (lists_layer(config.find({"cross_attention_layers"}), number))
    return LayerType{Form::unexpressed, "cross-attention to an image"};
  if (const auto period = config.integer({"attn_layer_period"}, 1, kMostLayers))
    return full_if(number % *period == config.integer({"attn_layer_offset"}, 0, kMostLayers).value_or(0));
  if (config.type() != "falcon_h1" && config.mentions("attn_layer_indices"))
    return full_if(lists_layer(config.find({"attn_layer_indices"}), number));
  if (const Json* full = config.find({"full_attn_idxs"}))
    return full_if(lists_layer(full, number), type_named("conv", config));
  if (const Json* linear = config.find({"linear_attn_config"});
      linear != nullptr && linear->contains("full_attn_layers"))
    return full_if(lists_layer(&linear->at("full_attn_layers"), number + 1));
  if (const auto period = config.integer({"full_attention_interval", "layer_group_size"}, 1, kMostLayers))
    return full_if((number + 1) % *period == 0);
  if (const auto is_full = entry_of(config, "attn_type_list", number)) return full_if(*is_full != 0);
  if (const auto is_local = entry_of(config, "hybrid_layer_pattern", number))
    return full_if(*is_local == 0, {Form::windowed});
  if (config.is(ModelTrait::compressed_keys)) {
    if (config.find({"compress_ratios"}) == nullptr) config.reject_missing("compress_ratios");
    const int64_t ratio = entry_of(config, "compress_ratios", number, kLargestRatio).value_or(0);
    return LayerType{.form = ratio > 0 ? Form::compressed : Form::windowed, .ratio = ratio};
  }
  if (const auto is_sparse =
          entry_of(config.part({"sparse_attention_config"}), "sparse_attention_freq", number))
    return full_if(*is_sparse == 0, {Form::indexed});
  if (config.find({"attention_chunk_size"}) != nullptr) {
    const bool has_rope = entry_of(config, "no_rope_layers", number).value_or((number + 1) % 4) != 0;
    return full_if(!has_rope, type_named("chunked_attention", config));
  }
  return std::nullopt;
}

bool layer_has_window(const ModelConfig& config, int64_t number) {
  if (window_of(config.for_layer(number, true)) == 0) return false;
  const ModelConfig::Spellings pattern{"_sliding_window_pattern", "sliding_window_pattern",
                                       "global_attn_every_n_layers", "global_attention_every_n_layers"};
  if (const std::string letters = config.text(pattern); !letters.empty())
    return letters[number % letters.size()] == 'L';
  if (const int64_t period = config.integer(pattern, 0, kMostLayers).value_or(0); period > 0)
    return (number + (config.is(ModelTrait::global_first) ? 0 : 1)) % period != 0;
  const int64_t bound = config.integer({"max_window_layers"}, 0, INT32_MAX).value_or(28);
  if (config.is(ModelTrait::window_below_max)) return number < bound && number % 2 == 0;
  return !config.is(ModelTrait::window_from_max) || number >= bound;
}

LayerType unlisted_type(const ModelConfig& config, int64_t number) {
  if (const ModelConfig block = config.attention_block(number);
      block.flag({"no_op"}) || block.flag({"replace_with_linear"}))
    return {Form::feed_forward};
  if (const std::optional<LayerType> type = hybrid_type(config, number)) return *type;
  if (config.is(ModelTrait::lists_layers)) config.reject_missing("layer_types");
  if (layer_has_window(config, number)) return {Form::windowed};
  return {config.find({"index_topk"}) != nullptr ? Form::indexed : Form::full};
}

}  // namespace

int64_t window_of(const ModelConfig& config) {
  if (!config.flag({"use_sliding_window"}, true)) return 0;
  const int64_t most = 2 * limits::kPosition;
  const auto window = config.integer(
      {"sliding_window", "sliding_window_size", "attention_window_size", "window_size", "local_attention"},
      -1, INT64_MAX);
  return window > 0 && window <= most ? *window : 0;  // a larger one stands for none
}

std::vector<LayerType> layer_types_of(const ModelConfig& config) {
  const Names listed = listed_types(config);
  if (std::ssize(listed) > kMostLayers) reject("lists more than {} layers", kMostLayers);
  const ModelConfig::Spellings depth{"num_hidden_layers", "num_decoder_layers", "decoder_layers",
                                     "n_layer",           "n_layers",           "num_layers"};
  const int64_t count = std::max(std::ssize(listed), config.integer(depth, 1, kMostLayers).value_or(0));
  std::vector<LayerType> types;
  // Without a number of layers, there are enough to show every kind that a pattern makes.
  const int64_t shown =
      count > 0 ? count : config.integer({"sliding_window_pattern"}, 1, kMostLayers).value_or(1);
  for (int64_t number = 0; number < shown; ++number) {
    LayerType type =
        listed.empty() ? unlisted_type(config, number) : type_named(listed[number % listed.size()], config);
    if (type.form == Form::full && config.is(ModelTrait::full_is_indexed) &&
        config.find({"index_topk", "indexer_budget"}) != nullptr)
      type.form = Form::indexed;
    if (type.form == Form::indexed && !has_known_indexer(config))
      type = {Form::unexpressed, "sparse attention with an indexer that attncheck does not know"};
    types.push_back(std::move(type));
  }
  return types;
}

}  // namespace attncheck
