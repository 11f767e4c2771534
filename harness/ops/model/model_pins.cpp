#include "harness/ops/model/model_pins.h"

#include <algorithm>

namespace attncheck {
namespace {

// Each gives one set of pins for each way in which the layer uses its operations, which may be none.
using Uses = std::vector<LayerPins>;
using UsesOfLayer = Uses (*)(const AttentionLayer& l);

void append(SettingValues& values, const SettingValues& more) {
  values.insert(values.end(), more.begin(), more.end());
}

void add_head_dims(const AttentionLayer& l, SettingValues& values) {
  values.emplace_back("head_dim", l.head_dim);
  if (l.head_dim_v != l.head_dim) values.emplace_back("head_dim_v", l.head_dim_v);
  values.emplace_back("unequal_head_dims", l.head_dim_v != l.head_dim);
}

LayerPins with_softmax(const AttentionLayer& l, SettingValues values) {
  values.insert(values.end(), {{"window_left", l.window_left},
                               {"window_right", l.window_right},
                               {"softcap", l.softcap},
                               {"alibi", std::string(l.alibi ? "head" : "none")},
                               {"sinks", l.sinks},
                               {"negative_scale", false}});
  return {.values = std::move(values), .scale = l.scale, .window = l.window_left + 1};
}

SettingValues key_rules(const AttentionLayer& l) {
  SettingValues values{{"chunk", l.chunk}, {"chunks_back", l.chunks_back}};
  if (l.bias) values.emplace_back("head_bias", true);
  const bool has_lists = l.indexer && !l.latent;
  values.emplace_back("chosen", l.blocks || has_lists);
  if (l.blocks) append(values, {{"chosen_block", l.blocks->size}, {"chosen_count", l.blocks->count}});
  if (has_lists) append(values, {{"chosen_block", int64_t{1}}, {"chosen_count", l.indexer->listed()}});
  if ((l.blocks || has_lists) && l.kv_heads > 1)
    values.emplace_back("chosen_heads", std::string(has_lists ? "shared" : "each"));
  return values;
}

// Engines also run an MLA layer in this way, on its projected keys, when it has no cached prefix.
Uses attention_pins(const AttentionLayer& l) {
  if (l.entry_ratio) return {};
  SettingValues values{{"kv_heads", l.kv_heads}, {"group", l.heads / l.kv_heads}};
  add_head_dims(l, values);
  append(values, {{"causal", l.causal}, {"custom_scale", l.has_own_scale()}});
  LayerPins text = with_softmax(l, std::move(values));
  if (!l.has_own_scale()) text.scale = 0;
  append(text.values, key_rules(l));
  if (l.chunk > 0) {
    text.window = l.chunk;
    text.is_chunked = true;
  }
  LayerPins image = text;
  image.use = " with an image";
  text.values.emplace_back("spans", false);
  image.values.emplace_back("spans", true);
  return l.spans ? Uses{text, image} : Uses{text};
}

// These operations are always causal, and so have no such setting.
Uses path_pins(const AttentionLayer& l) {
  if (l.latent || !l.causal) return {};
  LayerPins pins = attention_pins(l)[0];
  std::erase_if(pins.values, [](const auto& value) { return value.first == "causal"; });
  return {pins};
}

Uses merge_pins(const AttentionLayer& l) {
  return {{.values = {{"heads", l.heads}, {"head_dim_v", l.head_dim_v}}}};
}

Uses kv_cache_pins(const AttentionLayer& l) {
  if (l.latent) return {};
  LayerPins pins{.values = {{"kv_heads", l.kv_heads}}};
  add_head_dims(l, pins.values);
  return {pins};
}

SettingValues entry_sizes(const AttentionLayer::Latent& latent) {
  return {{"latent_dim", latent.latent_dim}, {"rope_dim", latent.rope_dim}};
}

Uses mla_cache_pins(const AttentionLayer& l) {
  return l.latent ? Uses{{.values = entry_sizes(*l.latent)}} : Uses{};
}

Uses latent_pins(const AttentionLayer& l, const SettingValues& more) {
  if (!l.latent) return {};
  SettingValues values{{"heads", l.heads}};
  append(values, entry_sizes(*l.latent));
  append(values, more);
  return {with_softmax(l, std::move(values))};
}

Uses mla_decode_pins(const AttentionLayer& l) {
  return l.entry_ratio ? Uses{} : latent_pins(l, {{"causal", l.causal}});
}

Uses mla_prefill_pins(const AttentionLayer& l) {
  if (!l.latent || l.entry_ratio) return {};
  return latent_pins(
      l, {{"nope_dim", l.head_dim - l.latent->rope_dim}, {"head_dim_v", l.head_dim_v}, {"causal", l.causal}});
}

Uses sparse_pins(const AttentionLayer& l) {
  if (!l.entry_ratio)
    return l.indexer ? latent_pins(l, {{"topk", l.indexer->listed()}, {"extra_cache", false}}) : Uses{};
  const int64_t window = l.window_left + 1;
  SettingValues lists{{"topk", window}, {"extra_cache", *l.entry_ratio > 0}};
  if (l.indexer && l.indexer->topk != window) lists.emplace_back("extra_topk", l.indexer->topk);
  AttentionLayer listed = l;  // the first list is its window
  listed.window_left = -1;
  return latent_pins(listed, lists);
}

// Those of the indexer's sizes that are named.
Uses index_pins(const AttentionLayer& l, const Names& names) {
  if (!l.indexer) return {};
  SettingValues values{{"heads", l.indexer->heads},
                       {"head_dim", l.indexer->head_dim},
                       {"width", l.indexer->head_dim},
                       {"hidden_dim", l.indexer->hidden_dim},
                       {"latent_dim", l.indexer->latent_dim},
                       {"rope_dim", l.latent ? l.latent->rope_dim : 0},
                       {"k", l.indexer->topk},
                       {"expand", l.indexer->expands ? l.indexer->ratio : 1}};
  std::erase_if(values, [&](const auto& value) { return !contains(names, value.first); });
  return {{.values = values}};
}

Uses fused_pins(const AttentionLayer& l, const Names& names) {
  return l.indexer && l.indexer->is_fused ? index_pins(l, names) : Uses{};
}

// Qwen4's index keys are neither rotated nor quantized.
Uses stored_key_pins(const AttentionLayer& l, const Names& names) {
  return l.latent ? index_pins(l, names) : Uses{};
}

// Only the paged form takes a ratio. In the ragged one, each row's window says which keys it sees.
Uses logits_pins(const AttentionLayer& l) {
  if (!l.indexer) return {};
  LayerPins paged = index_pins(l, {"heads", "head_dim"})[0];
  if (!l.indexer->has_weights) paged.values.emplace_back("weights_dtype", std::string("none"));
  LayerPins ragged = paged;
  paged.values.emplace_back("ratio", l.indexer->ratio);
  if (l.indexer->ratio == 1) return {paged};
  ragged.use = " in the ragged form";
  ragged.values.emplace_back("form", std::string("ragged"));
  return {paged, ragged};
}

Uses topk_pins(const AttentionLayer& l) {
  if (l.blocks) return {{.values = {{"k", l.blocks->count}, {"expand", int64_t{1}}}}};
  return index_pins(l, {"k", "expand"});
}

Uses block_pins(const AttentionLayer& l) {
  if (!l.blocks) return {};
  return {{.values = {{"heads", l.kv_heads},
                      {"head_dim", l.blocks->head_dim},
                      {"block", l.blocks->size},
                      {"first_blocks", l.blocks->first},
                      {"local_blocks", l.blocks->local}}}};
}

Uses compress_pins(const AttentionLayer& l) {
  Uses uses;
  for (const AttentionLayer::Compressor& c : l.compressors) {
    uses.push_back({.values = {{"head_dim", c.head_dim},
                               {"ratio", c.ratio},
                               {"overlap", c.overlap},
                               {"scores", c.has_scores},
                               {"score_bias", c.has_bias},
                               {"norm_weight", c.has_norm},
                               {"rope_dim", c.rope_dim}},
                    .use = l.entry_ratio && uses.empty() ? "" : " in the indexer"});
  }
  return uses;
}

const std::pair<std::string_view, UsesOfLayer> kLayerOperations[] = {
    {"attention", attention_pins},
    {"merge_states", merge_pins},
    {"cascade_attention", path_pins},
    {"dcp_attention", path_pins},
    {"mla_decode", mla_decode_pins},
    {"mla_prefill", mla_prefill_pins},
    {"sparse_mla", sparse_pins},
    {"write_kv_cache", kv_cache_pins},
    {"write_mla_cache", mla_cache_pins},
    {"compress_kv", compress_pins},
    {"hadamard", [](const AttentionLayer& l) { return stored_key_pins(l, {"width"}); }},
    {"index_project",
     [](const AttentionLayer& l) {
       return fused_pins(l, {"heads", "head_dim", "hidden_dim", "latent_dim", "rope_dim"});
     }},
    {"write_index_cache", [](const AttentionLayer& l) { return stored_key_pins(l, {"head_dim"}); }},
    {"index_logits", logits_pins},
    {"block_scores", block_pins},
    {"topk", topk_pins},
    {"indexer", [](const AttentionLayer& l) {
       return fused_pins(l, {"heads", "head_dim", "hidden_dim", "latent_dim", "rope_dim", "k"});
     }}};

const Names kVocabularyOperations{"target_probs", "verify_greedy", "verify_sampling", "verify_chain"};

const Names kBatchOperations{
    "attention",   "cascade_attention", "dcp_attention",    "split_plan",   "mla_decode",
    "mla_prefill", "kv_indices",        "draft_kv_indices", "index_logits", "indexer"};

UsesOfLayer uses_of_layer(std::string_view op) {
  for (const auto& [name, pins] : kLayerOperations) {
    if (name == op) return pins;
  }
  return nullptr;
}

}  // namespace

bool takes_model(std::string_view op) {
  return uses_of_layer(op) != nullptr || contains(kVocabularyOperations, op);
}

bool takes_shapes(std::string_view op) { return contains(kBatchOperations, op); }

std::vector<LayerPins> pins_of(const ServedModel& model, std::string_view op) {
  std::vector<LayerPins> all;
  if (contains(kVocabularyOperations, op) && model.vocab > 0)
    all.push_back({"the output", {{"vocab", model.vocab}}});
  const UsesOfLayer uses_of = uses_of_layer(op);
  if (uses_of == nullptr) return all;
  std::vector<LayerKind> alike;  // for each of `all`
  for (const LayerKind& kind : model.kinds) {
    for (const LayerPins& pins : uses_of(kind.layer)) {
      const size_t place = std::ranges::find(all, pins) - all.begin();
      if (place == all.size()) {
        all.push_back(pins);
        alike.emplace_back();
      }
      std::vector<int64_t>& numbers = alike[place].numbers;
      numbers.insert(numbers.end(), kind.numbers.begin(), kind.numbers.end());
      std::ranges::sort(numbers);
      all[place].layers = alike[place].name() + pins.use;
    }
  }
  return all;
}

}  // namespace attncheck
