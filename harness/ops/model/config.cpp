#include "harness/ops/model/config.h"

#include <utility>

#include "core/error.h"

namespace attncheck {
namespace {

const Names kLanguageParts{"text_config", "llm_config", "language_config", "thinker_config", "decoder"};

bool is_other_tower(const std::string& name) {
  for (const char* word :
       {"vision", "visual", "audio", "speech", "image", "talker", "token2wav", "code2wav"}) {
    if (name.find(word) != std::string::npos) return true;
  }
  return name == "encoder" || name == "text_encoder";
}

}  // namespace

ModelConfig::ModelConfig(const Json& file) {
  const Json* language = &file;
  for (const Json* inner = language; inner != nullptr;) {
    language = std::exchange(inner, nullptr);
    for (const auto& item : language->items()) {
      if (item.key() == "model_type" && item.value().is_string() && !item.value().get<std::string>().empty())
        type_ = item.value();
      if (!item.value().is_object() || item.value().empty()) continue;
      if (contains(kLanguageParts, item.key())) inner = &item.value();
      if (is_other_tower(item.key())) other_parts_.push_back(item.key().substr(0, 60));
    }
    if (language == &file) outer_type_ = type_;
  }
  is_nested_ = language != &file;
  type_ = type_.substr(0, 60);
  if (is_nested_ && !is(ModelTrait::known) && has_trait(type_ + "_text", ModelTrait::known)) type_ += "_text";
  fields_ = default_fields(type_);
  fields_.update(*language);
  if (const Json* attention = find({"attn_config"}); attention != nullptr && attention->is_object())
    fields_.update(Json(*attention));
}

const char* ModelConfig::spelling(Spellings names) const {
  for (const char* name : names) {
    if (find({name}) != nullptr) return name;
  }
  return nullptr;
}

const Json* ModelConfig::find(Spellings names) const {
  for (const char* name : names) {
    const ModelConfig* holder = general_ == nullptr || fields_.contains(name) ? this : general_;
    const auto found = holder->fields_.find(name);
    if (found != holder->fields_.end() && !found->is_null()) return &*found;
  }
  return nullptr;
}

bool ModelConfig::flag(Spellings names, bool otherwise) const {
  const char* name = spelling(names);
  return name == nullptr ? otherwise : json_flag(*find({name}), name);
}

std::string ModelConfig::text(Spellings names) const {
  const Json* value = find(names);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

std::optional<int64_t> ModelConfig::integer(Spellings names, int64_t least, int64_t most) const {
  const char* name = spelling(names);
  return name == nullptr ? std::nullopt : std::optional(json_integer(*find({name}), name, least, most));
}

std::optional<double> ModelConfig::real(Spellings names, double least, double most) const {
  const char* name = spelling(names);
  return name == nullptr ? std::nullopt : std::optional(json_real(*find({name}), name, least, most));
}

int64_t ModelConfig::required(Spellings names, int64_t least, int64_t most) const {
  if (const auto value = integer(names, least, most)) return *value;
  reject_missing(*names.begin());
}

void ModelConfig::reject_missing(const char* name) const {
  if (type_.empty()) reject("lacks 'model_type' and '{}'; expected a Hugging Face model's config.json", name);
  reject(
      "lacks '{}'. If its class has a default, load it with Transformers and write it with save_pretrained",
      name);
}

ModelConfig ModelConfig::part(Spellings names) const {
  ModelConfig inner;
  if (const char* name = spelling(names)) {
    expect_object(*find({name}), name);
    inner.fields_ = *find({name});
  }
  return inner;
}

ModelConfig ModelConfig::attention_block(int64_t number) const {
  ModelConfig block;
  const Json* blocks = find({"block_configs"});
  if (blocks != nullptr && blocks->is_array() && number < std::ssize(*blocks) &&
      (*blocks)[number].is_object())
    block.fields_ = (*blocks)[number];
  return block.part({"attention"});
}

ModelConfig ModelConfig::for_layer(int64_t number, bool has_window) const {
  ModelConfig layer;
  layer.general_ = this;
  layer.type_ = type_;
  const auto take = [&](const char* name, const Json* value) {
    if (value != nullptr) layer.fields_[name] = *value;
  };
  if (has_window) {
    if (const ModelConfig other = part({"attention_other_setting"});
        other.text({"attention_type"}) == "sliding_attention")
      take("num_attention_heads", other.find({"num_attention_heads"}));
    take("num_attention_heads", find({"swa_num_attention_heads", "num_sliding_attention_heads"}));
    take("num_key_value_heads", find({"swa_num_key_value_heads"}));
    take("head_dim", find({"swa_head_dim"}));
    take("v_head_dim", find({"swa_v_head_dim"}));
  } else {
    take("head_dim", find({"global_head_dim"}));
    if (flag({"attention_k_eq_v"}, true)) take("num_key_value_heads", find({"num_global_key_value_heads"}));
  }
  const auto take_entry = [&](const char* name, const Json* list) {
    if (list != nullptr && list->is_array() && !list->empty()) take(name, &(*list)[number % list->size()]);
  };
  take_entry("num_attention_heads", find({"num_attention_heads_per_layer", "num_attention_heads"}));
  take_entry("num_key_value_heads", find({"num_key_value_heads_per_layer", "num_key_value_heads"}));
  take("sliding_window", find({"interleaved_sliding_window"}));
  take_entry("sliding_window", find({"interleaved_sliding_window", "sliding_window"}));
  const ModelConfig block = attention_block(number);
  take("n_heads_in_group", block.find({"n_heads_in_group"}));
  take("sliding_window", block.find({"window_length"}));
  if (const Json* by_number = find({"per_layer_config"})) {
    expect_object(*by_number, "per_layer_config");
    for (int digits = 1; digits <= 4; ++digits) {
      const auto own = by_number->find(fmt::format("{:0{}}", number, digits));
      if (own == by_number->end()) continue;
      expect_object(*own, "an entry of per_layer_config");
      layer.fields_.update(*own);
    }
  }
  return layer;
}

int64_t hidden_size_of(const ModelConfig& config) {
  return config.required({"hidden_size", "n_embd", "d_model", "n_embed", "dim"}, 1, kWidestHidden);
}

}  // namespace attncheck
