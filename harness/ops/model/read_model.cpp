// From a config.json to the kinds of layer that one rank computes.
#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/files.h"
#include "core/limits.h"
#include "harness/generate/python_json.h"
#include "harness/ops/model/layer_types.h"
#include "harness/ops/model/model.h"
#include "harness/ops/model/sparse_layers.h"

namespace attncheck {
namespace {

constexpr double kLeastFactor = 1e-9;  // for a scale, and for what one is computed from
constexpr double kMostFactor = 1e9;

// Fields that change attention in a way that no case has.
constexpr std::pair<const char*, const char*> kUnexpressedFields[] = {
    {"dual_chunk_attention_config", "dual chunk attention"},
    {"rswa_window", "a window that also keeps the prompt's keys"},
    {"blocksparse_block_size", "block-sparse attention"},
    {"sparse_config", "block-sparse attention"},
    {"sparse_attention_config", "block-sparse attention"}};

std::optional<int64_t> stated_kv_heads(const ModelConfig& c, int64_t heads) {
  if (const auto group = c.integer({"n_heads_in_group"}, 1, heads)) {
    if (heads % *group != 0) reject("n_heads_in_group is {}, which does not divide {} heads", *group, heads);
    return heads / *group;
  }
  if (c.flag({"multi_query_attention"})) return c.required({"multi_query_group_num"}, 1, limits::kHeads);
  if (c.flag({"multi_query"}) && !c.flag({"new_decoder_architecture"})) return 1;
  if (c.text({"attn_type"}) == "multiquery_attention") return 1;
  return c.integer({"kv_n_heads", "num_attention_groups", "num_key_value_heads", "num_kv_heads", "n_head_kv",
                    "n_kv_heads"},
                   1, limits::kHeads);
}

void read_sizes(const ModelConfig& c, AttentionLayer& layer) {
  layer.heads = c.required({"num_attention_heads", "decoder_attention_heads", "n_head", "n_heads",
                            "num_heads", "attention_heads", "num_decoder_attention_heads"},
                           1, limits::kHeads);
  // DeepSeek's models without MLA, such as DeepSeek-OCR, give its sizes as 0.
  const bool lacks_latent = c.integer({"qk_nope_head_dim"}, 0, limits::kHeadDim / 2) == 0 &&
                            c.integer({"qk_rope_head_dim"}, 0, limits::kHeadDim / 2) == 0;
  if (const auto rank = lacks_latent ? std::nullopt : c.integer({"kv_lora_rank"}, 1, limits::kHeadDim / 2)) {
    layer.latent = {*rank, c.required({"qk_rope_head_dim"}, 0, limits::kHeadDim / 2)};
    layer.kv_heads = layer.heads;
    layer.head_dim = c.required({"qk_nope_head_dim"}, 1, limits::kHeadDim / 2) + layer.latent->rope_dim;
    layer.head_dim_v = c.type() == "minicpm3" && c.find({"v_head_dim"}) == nullptr
                           ? std::clamp<int64_t>(hidden_size_of(c) / layer.heads, 1, limits::kHeadDim)
                           : c.required({"v_head_dim"}, 1, limits::kHeadDim);
    return;
  }
  layer.kv_heads = stated_kv_heads(c, layer.heads).value_or(layer.heads);
  const auto stated = c.integer(
      {"head_dim", "attention_head_dim", "d_kv", "kv_channels", "d_head", "dim_head"}, 1, limits::kHeadDim);
  layer.head_dim = stated ? *stated : hidden_size_of(c) / layer.heads;
  if (layer.head_dim < 1 || layer.head_dim > limits::kHeadDim) {
    reject("a hidden size of {} and {} give heads of {}, but the limit is 1 to {}", hidden_size_of(c),
           count_of(layer.heads, "head"), layer.head_dim, limits::kHeadDim);
  }
  layer.head_dim_v =
      lacks_latent ? layer.head_dim : c.integer({"v_head_dim"}, 1, limits::kHeadDim).value_or(layer.head_dim);
}

// MLA multiplies its scale by the square of YaRN's factor. Other models put that into their rotary tables.
double yarn_gain(const ModelConfig& c) {
  const ModelConfig rope = c.part({"rope_scaling", "rope_parameters"});
  if (contains({"", "default"}, rope.text({"rope_type", "type"}))) return 1;
  const double weight = rope.real({"mscale_all_dim"}, 0, 100).value_or(0);
  const double stretch = weight == 0 ? 1 : rope.real({"factor"}, 0, kMostFactor).value_or(1);
  return std::pow(1 + 0.1 * weight * std::log(std::max(stretch, 1.0)), 2);
}

double scale_of(const ModelConfig& c, const AttentionLayer& layer) {
  const auto size = static_cast<double>(layer.head_dim);
  if (c.is(ModelTrait::unit_scale) || !c.flag({"scale_attn_weights"}, true)) return 1;
  if (c.is(ModelTrait::head_scale)) return 1 / size;
  if (c.is(ModelTrait::half_head_scale)) return 1 / std::sqrt(size / 2);
  if (const auto own = c.real({"attention_multiplier", "softmax_scale"}, kLeastFactor, kMostFactor))
    return *own;
  const double usual =
      1 / std::sqrt(c.real({"query_pre_attn_scalar"}, kLeastFactor, kMostFactor).value_or(size));
  return layer.latent ? usual * yarn_gain(c) : usual;
}

bool is_causal_model(const ModelConfig& c) {
  const Json* both_ways = c.find({"use_bidirectional_attention"});
  if (both_ways != nullptr && (*both_ways == true || *both_ways == "all")) return false;
  return c.is(ModelTrait::encoder) ? c.flag({"is_decoder"}) : c.flag({"is_causal", "causal"}, true);
}

bool has_alibi(const ModelConfig& c) {
  constexpr int64_t kHiddenOfBaichuan7B = 4096;  // it has RoPE, and the 13B of the same type has ALiBi
  if (c.type() == "baichuan") return hidden_size_of(c) != kHiddenOfBaichuan7B;
  return c.is(ModelTrait::alibi) || c.flag({"alibi", "use_alibi"}) ||
         c.text({"position_embedding_type"}) == "alibi";
}

void read_window(const ModelConfig& c, AttentionLayer& layer) {
  const int64_t window = window_of(c);
  if (window == 0) return;
  if (layer.causal) {
    const bool is_halved = c.find({"sliding_window"}) == nullptr && c.find({"local_attention"}) != nullptr;
    layer.window_left = std::max<int64_t>(is_halved ? window / 2 : window, 1) - 1;
  } else {
    layer.window_left = layer.window_right =
        c.integer({"local_attention"}, 1, window * 2 + 1).value_or(window) / 2;
  }
}

// Rnj-1 gives the length as its window, and also sees the chunk before.
void read_chunks(const ModelConfig& c, AttentionLayer& layer) {
  const bool looks_back = c.find({"attention_chunk_size"}) == nullptr && window_of(c) > 0;
  layer.chunk = looks_back ? window_of(c) : c.required({"attention_chunk_size"}, 1, limits::kPosition);
  layer.chunks_back = looks_back ? 1 : 0;
}

bool has_spans(const ModelConfig& c) {
  return has_trait(c.outer_type(), ModelTrait::image_spans) || c.flag({"prefix_lm"}) ||
         c.text({"use_bidirectional_attention"}) == "vision";
}

AttentionLayer read_layer(const ModelConfig& general, int64_t number, const LayerType& type) {
  const bool windowed = type.form == LayerType::Form::windowed || type.form == LayerType::Form::compressed;
  const ModelConfig c = general.for_layer(number, windowed);
  AttentionLayer layer;
  read_sizes(c, layer);
  layer.causal = is_causal_model(c);
  if (windowed) read_window(c, layer);
  layer.scale = scale_of(c, layer);
  if (c.flag({"scale_attn_by_inverse_layer_idx"})) layer.scale /= static_cast<double>(number + 1);
  layer.softcap = c.real({"attn_logit_softcapping"}, 0, 1 << 20).value_or(0);
  layer.alibi = has_alibi(c);
  const bool is_wide = windowed && c.is(ModelTrait::wide_local_layers);
  if (is_wide && c.find({"swa_num_key_value_heads"}) == nullptr) layer.kv_heads *= 2;
  layer.sinks = c.flag({windowed ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias"},
                       is_wide || c.is(ModelTrait::sinks));
  layer.bias =
      c.is(ModelTrait::relative_bias) || c.text({"position_embedding_type"}).starts_with("relative_key");
  layer.spans = layer.causal && has_spans(general);
  if (type.form == LayerType::Form::chunked) read_chunks(c, layer);
  if (type.form == LayerType::Form::indexed) read_indexer(c, layer);
  if (c.is(ModelTrait::compressed_keys)) read_entries(c, type.ratio, layer);
  return layer;
}

// With more ranks than KV heads, engines give each rank a copy of one.
AttentionLayer share_of_rank(AttentionLayer layer, int64_t tp) {
  if (layer.heads % layer.kv_heads != 0)
    reject("{} cannot share {} evenly", count_of(layer.heads, "head"), count_of(layer.kv_heads, "KV head"));
  if (layer.heads % tp != 0) reject("--tp {} does not divide its {}", tp, count_of(layer.heads, "head"));
  if (layer.kv_heads % tp != 0 && tp % layer.kv_heads != 0)
    reject("--tp {} neither divides its {} KV heads nor is a multiple of them", tp, layer.kv_heads);
  layer.heads /= tp;
  layer.kv_heads = std::max<int64_t>(layer.kv_heads / tp, 1);
  return layer;
}

void add_layers(const ModelConfig& config, int64_t tp, ServedModel& model) {
  std::map<std::string, std::vector<int64_t>> unexpressed;
  const std::vector<LayerType> types = layer_types_of(config);
  for (int64_t number = 0; number < std::ssize(types); ++number) {
    const LayerType& type = types[number];
    if (!type.unexpressed.empty()) unexpressed[type.unexpressed].push_back(number);
    if (type.form == LayerType::Form::unexpressed || type.form == LayerType::Form::feed_forward) continue;
    const AttentionLayer layer = share_of_rank(read_layer(config, number, type), tp);
    auto kind = std::ranges::find(model.kinds, layer, &LayerKind::layer);
    if (kind == model.kinds.end()) kind = model.kinds.insert(kind, {layer, {}});
    kind->numbers.push_back(number);
  }
  for (const auto& [what, numbers] : unexpressed)
    model.unexpressed.push_back(fmt::format("{}, in {}", what, layer_numbers(numbers)));
  if (model.kinds.empty())
    reject("has no attention that attncheck can express{}{}", unexpressed.empty() ? "" : ", only ",
           join(model.unexpressed, "; "));
}

// Cross-attention has the decoder's heads, and sees every key.
void add_encoder(const ModelConfig& config, ServedModel& model) {
  AttentionLayer layer = model.kinds.back().layer;
  layer.causal = false;
  layer.window_left = -1;
  model.kinds.push_back({layer, {}});
  if (config.integer({"encoder_attention_heads"}, 1, limits::kHeads) !=
      config.integer({"decoder_attention_heads"}, 1, limits::kHeads))
    model.unexpressed.emplace_back("the encoder's own number of heads; it is checked with the decoder's");
}

void add_caveats(const ModelConfig& config, ServedModel& model) {
  for (const std::string& type : {config.type(), config.outer_type()}) {
    if (const std::string what = unexpressed_in_type(type);
        !what.empty() && !contains(model.unexpressed, what))
      model.unexpressed.push_back(what);
  }
  if (config.find({"block_configs"}) != nullptr && !config.attention_block(0).mentions("n_heads_in_group"))
    model.unexpressed.emplace_back("'block_configs': the sizes that it gives for each layer");
  for (const auto& [name, what] : kUnexpressedFields) {
    if (const Json* value = config.find({name});
        value != nullptr && *value != false && !config.is(ModelTrait::chosen_blocks))
      model.unexpressed.push_back(fmt::format("'{}': {}", name, what));
  }
  if (config.text({"use_bidirectional_attention"}) == "vision")
    model.unexpressed.emplace_back("that the window still applies inside an image");
  for (const std::string& part : config.other_parts())
    model.unexpressed.push_back(fmt::format("'{}', which is no part of the language model", part));
  if (!config.is(ModelTrait::known)) {
    model.assumed.push_back(fmt::format(
        "{}, so its fields are read in the usual way. Its code may add a scale, sinks, ALiBi or a window "
        "that they do not show",
        config.type().empty() ? "the file has no model_type"
                              : fmt::format("attncheck does not know the model type '{}'", config.type())));
  }
  if (config.is_nested() && !model.kinds[0].layer.latent &&
      model.kinds[0].layer.kv_heads == model.kinds[0].layer.heads &&
      config.find({"num_key_value_heads"}) == nullptr && config.find({"num_attention_heads"}) != nullptr)
    model.assumed.emplace_back("each head has its own KV head, since the file lacks 'num_key_value_heads'");
}

}  // namespace

ServedModel read_model(const std::filesystem::path& path, int64_t tp) {
  std::error_code ignored;
  const std::filesystem::path file =
      std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  if (!path.has_root_path() && path.extension() != ".json" && !std::filesystem::exists(path, ignored))
    reject("there is no file or folder {}; if that names a model on the hub, download its config.json",
           path.string());
  const Json json = parse_json_object(with_non_finite_quoted(read_text_file(file)), file.string());
  return in_context(file.string(), [&] {
    const ModelConfig config(json);
    ServedModel model{config.type()};
    add_layers(config, tp, model);
    if (config.flag({"is_encoder_decoder"})) add_encoder(config, model);
    model.vocab = config.integer({"vocab_size", "padded_vocab_size"}, 1, INT32_MAX).value_or(0);
    add_caveats(config, model);
    return model;
  });
}

}  // namespace attncheck
