#include "harness/ops/model/model_pins.h"

#include <algorithm>

namespace attncheck {
namespace {

// Each gives no values for a layer that its operations do not serve.
using PinsOfLayer = LayerPins (*)(const AttentionLayer& l);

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

// Engines also run an MLA layer in this way, on its projected keys, when it has no cached prefix.
LayerPins attention_pins(const AttentionLayer& l) {
  SettingValues values{{"kv_heads", l.kv_heads}, {"group", l.heads / l.kv_heads}};
  add_head_dims(l, values);
  values.insert(values.end(), {{"causal", l.causal}, {"custom_scale", l.has_own_scale()}});
  LayerPins pins = with_softmax(l, std::move(values));
  if (!l.has_own_scale()) pins.scale = 0;
  return pins;
}

// These operations are always causal, and so have no such setting.
LayerPins path_pins(const AttentionLayer& l) {
  if (l.latent || !l.causal) return {};
  LayerPins pins = attention_pins(l);
  std::erase_if(pins.values, [](const auto& value) { return value.first == "causal"; });
  return pins;
}

LayerPins merge_pins(const AttentionLayer& l) {
  return {.values = {{"heads", l.heads}, {"head_dim_v", l.head_dim_v}}};
}

LayerPins kv_cache_pins(const AttentionLayer& l) {
  if (l.latent) return {};
  LayerPins pins{.values = {{"kv_heads", l.kv_heads}}};
  add_head_dims(l, pins.values);
  return pins;
}

LayerPins mla_cache_pins(const AttentionLayer& l) {
  if (!l.latent) return {};
  return {.values = {{"latent_dim", l.latent->latent_dim}, {"rope_dim", l.latent->rope_dim}}};
}

LayerPins latent_pins(const AttentionLayer& l, const SettingValues& more) {
  if (!l.latent) return {};
  SettingValues values = mla_cache_pins(l).values;
  values.emplace(values.begin(), "heads", l.heads);
  values.insert(values.end(), more.begin(), more.end());
  return with_softmax(l, std::move(values));
}

LayerPins mla_decode_pins(const AttentionLayer& l) { return latent_pins(l, {{"causal", l.causal}}); }

LayerPins mla_prefill_pins(const AttentionLayer& l) {
  if (!l.latent) return {};
  return latent_pins(
      l, {{"nope_dim", l.head_dim - l.latent->rope_dim}, {"head_dim_v", l.head_dim_v}, {"causal", l.causal}});
}

LayerPins sparse_pins(const AttentionLayer& l) {
  return l.indexer ? latent_pins(l, {{"topk", l.indexer->topk}}) : LayerPins{};
}

// Those of the indexer's sizes that are named.
LayerPins index_pins(const AttentionLayer& l, const Names& names) {
  if (!l.indexer) return {};
  SettingValues values{{"heads", l.indexer->heads},
                       {"head_dim", l.indexer->head_dim},
                       {"width", l.indexer->head_dim},
                       {"hidden_dim", l.indexer->hidden_dim},
                       {"latent_dim", l.indexer->latent_dim},
                       {"rope_dim", l.latent->rope_dim},
                       {"k", l.indexer->topk}};
  std::erase_if(values, [&](const auto& value) { return !contains(names, value.first); });
  return {.values = values};
}

const std::pair<std::string_view, PinsOfLayer> kLayerOperations[] = {
    {"attention", attention_pins},
    {"merge_states", merge_pins},
    {"cascade_attention", path_pins},
    {"dcp_attention", path_pins},
    {"mla_decode", mla_decode_pins},
    {"mla_prefill", mla_prefill_pins},
    {"sparse_mla", sparse_pins},
    {"write_kv_cache", kv_cache_pins},
    {"write_mla_cache", mla_cache_pins},
    {"hadamard", [](const AttentionLayer& l) { return index_pins(l, {"width"}); }},
    {"index_project",
     [](const AttentionLayer& l) {
       return index_pins(l, {"heads", "head_dim", "hidden_dim", "latent_dim", "rope_dim"});
     }},
    {"write_index_cache", [](const AttentionLayer& l) { return index_pins(l, {"head_dim"}); }},
    {"index_logits", [](const AttentionLayer& l) { return index_pins(l, {"heads", "head_dim"}); }},
    {"topk", [](const AttentionLayer& l) { return index_pins(l, {"k"}); }},
    {"indexer", [](const AttentionLayer& l) {
       return index_pins(l, {"heads", "head_dim", "hidden_dim", "latent_dim", "rope_dim", "k"});
     }}};

const Names kVocabularyOperations{"target_probs", "verify_greedy", "verify_sampling", "verify_chain"};

const Names kBatchOperations{
    "attention",   "cascade_attention", "dcp_attention",    "split_plan",   "mla_decode",
    "mla_prefill", "kv_indices",        "draft_kv_indices", "index_logits", "indexer"};

PinsOfLayer pins_of_layer(std::string_view op) {
  for (const auto& [name, pins] : kLayerOperations) {
    if (name == op) return pins;
  }
  return nullptr;
}

}  // namespace

bool takes_model(std::string_view op) {
  return pins_of_layer(op) != nullptr || contains(kVocabularyOperations, op);
}

bool takes_shapes(std::string_view op) { return contains(kBatchOperations, op); }

std::vector<LayerPins> pins_of(const ServedModel& model, std::string_view op) {
  std::vector<LayerPins> all;
  if (contains(kVocabularyOperations, op) && model.vocab > 0)
    all.push_back({"the output", {{"vocab", model.vocab}}});
  const PinsOfLayer pins_for = pins_of_layer(op);
  if (pins_for == nullptr) return all;
  std::vector<LayerKind> alike;  // for each of `all`
  for (const LayerKind& kind : model.kinds) {
    const LayerPins pins = pins_for(kind.layer);
    if (pins.values.empty()) continue;
    const size_t place = std::ranges::find(all, pins) - all.begin();
    if (place == all.size()) {
      all.push_back(pins);
      alike.emplace_back();
    }
    std::vector<int64_t>& numbers = alike[place].numbers;
    numbers.insert(numbers.end(), kind.numbers.begin(), kind.numbers.end());
    std::ranges::sort(numbers);
    all[place].layers = alike[place].name();
  }
  return all;
}

}  // namespace attncheck
