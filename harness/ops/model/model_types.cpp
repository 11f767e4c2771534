#include "harness/ops/model/model_types.h"

#include <utility>

#include "core/json.h"

namespace attncheck {
namespace {

// Each list has model types, with spaces between them.
constexpr const char* kKnownTypes =
    "afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 baichuan bailing_hybrid bamba bart beam bert "
    "bert-generation biogpt bitnet blenderbot blenderbot-small bloom camembert codegen cohere cohere2 "
    "cohere2_moe ctrl cwm data2vec-text dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 "
    "deepseek_v41 deepseek_v41_text diffllama "
    "doge dory dots1 dots3_note_text electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone "
    "exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3_text "
    "gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text "
    "glm5_next_text "
    "glm4v_text glm_moe_dsa gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj "
    "granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text "
    "hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax internlm3 iquestcoder jais2 jamba jetmoe "
    "kimi_k2 kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text "
    "longcat_flash mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe "
    "minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama_text_model "
    "modernbert modernbert-decoder moshi mpt mt5 mvp nanochat nemotron nemotron_h olmo olmo2 olmo3 "
    "olmo_hybrid olmoe openai-gpt opt param2moe pegasus persimmon phi phi3 phi4_multimodal phimoe "
    "plbart qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5_moe_text "
    "qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text qwen4_moe_text "
    "qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roc_bert roformer rwkv sarvam_mla "
    "sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 t5 trocr vaultgemma whisper xglm "
    "xlm-roberta xlm-roberta-xl xlstm xmod youtu zamba zamba2 zaya";

constexpr std::pair<ModelTrait, const char*> kTraits[] = {
    {ModelTrait::known, kKnownTypes},
    {ModelTrait::no_attention, "falcon_mamba mamba mamba2 rwkv xlstm"},
    {ModelTrait::sinks,
     "deepseek_v4 deepseek_v41 deepseek_v41_text flint gpt_oss granite_swa granitemoe_swa hy_v4"},
    {ModelTrait::wide_local_layers, "mimo_v2_flash"},
    {ModelTrait::unit_scale, "gemma3n_text gemma4_text gemma4_unified_text gpt_neo mt5 t5"},
    {ModelTrait::half_head_scale, "zamba zamba2"},
    {ModelTrait::head_scale, "inkling_text"},
    {ModelTrait::alibi, "bloom"},
    {ModelTrait::encoder,
     "bert bert-generation big_bird camembert data2vec-text deberta deberta-v2 distilbert electra ernie "
     "megatron-bert modernbert mpnet nomic_bert rembert roberta roberta-prelayernorm roc_bert roformer "
     "xlm-roberta xlm-roberta-xl xmod"},
    {ModelTrait::global_first, "cwm modernbert modernbert-decoder"},
    {ModelTrait::window_below_max, "qwen2_moe"},
    {ModelTrait::window_from_max, "dots1 qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3"},
    {ModelTrait::compressed_keys, "deepseek_v4 deepseek_v41 deepseek_v41_text"},
    {ModelTrait::plain_pooling, "deepseek_v41 deepseek_v41_text"},
    {ModelTrait::full_is_indexed, "dots3_note_text glm5_next_text qwen4_exp_text qwen4_moe_text qwen4_text"},
    {ModelTrait::chosen_blocks, "minimax_m3_vl_text"},
    {ModelTrait::relative_bias,
     "cpmant deberta deberta-v2 inkling2_loop_text inkling2_text inkling_text mpnet mt5 prophetnet t5 xlnet"},
    {ModelTrait::image_spans, "bagel gemma3 molmo2 moondream3 paligemma"},
    {ModelTrait::lists_layers,
     "beam dory dots3_note_text flint glm5_next_text granite_swa granitemoe_swa granitemoehybrid kimi_linear "
     "kolibri1 kolibri1_1 laguna lara_mini lfm3 mellum mimo_v2_flash minimax olmo_hybrid qwen4_exp_text "
     "qwen4_moe_text "
     "qwen4_text"}};

constexpr std::pair<const char*, const char*> kDefaults[] = {
    {"gpt_oss param2moe sarvam_moe", R"({"head_dim": 64})"},
    {"afmoe beam cohere2_moe cwm ernie4_5 flint glm glm4 helium hrm_text hy_v3 internlm3 iquestcoder "
     "kolibri1 kolibri1_1 laguna lara_mini lfm3 llama4_text mellum minicpm5_moe minimax_m2 "
     "minimax_m3_vl_text ministral3 nemotron_h qwen3 qwen3_vl_text seed_oss solar_open zaya",
     R"({"head_dim": 128})"},
    {"dory gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text qwen3_5_moe_text "
     "qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text vaultgemma",
     R"({"head_dim": 256})"},
    {"llama mistral", R"({"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32})"},
    {"mistral", R"({"num_key_value_heads": 8, "sliding_window": 4096})"},
    {"gemma2 gemma3_text vaultgemma",
     R"({"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
         "sliding_window": 4096})"},
    {"gemma2 vaultgemma", R"({"attn_logit_softcapping": 50})"},
    {"gemma2 gpt_oss vaultgemma", R"({"sliding_window_pattern": 2})"},
    {"cohere2 cwm exaone4 olmo3", R"({"sliding_window_pattern": 4})"},
    {"gemma3n_text", R"({"sliding_window_pattern": 5})"},
    {"modernbert modernbert-decoder", R"({"global_attn_every_n_layers": 3})"},
    {"gemma3_text gemma4_text gemma4_unified_text", R"({"sliding_window_pattern": 6})"},
    {"qwen2 qwen2_moe qwen3 qwen3_moe smollm3", R"({"use_sliding_window": false})"},
    {"qwen3_5_moe_text qwen3_5_text qwen3_next", R"({"full_attention_interval": 4})"},
    {"llama4_text", R"({"attention_chunk_size": 8192})"},
    {"falcon gpt_bigcode", R"({"multi_query": true})"},
    {"deepseek_v2 deepseek_v3 kimi_k2",
     R"({"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128})"},
    {"deepseek_v4",
     R"({"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}})"},
    {"bamba", R"({"attn_layer_indices": null})"},
    {"mpt", R"({"alibi": true})"}};

constexpr std::pair<const char*, const char*> kUnexpressed[] = {
    {"deepseek_v4", "the indexer's projection of queries"},
    {"deepseek_v41 deepseek_v41_text", "the indexer's projections, and its choice of candidate blocks"},
    {"glm5_next_text", "the indexer's projections"},
    {"qwen4_exp_text qwen4_moe_text qwen4_text",
     "the indexer's projections, and the norm and rotation of its keys"},
    {"step5", "its sparse attention over regions; its layers are checked as dense ones"},
    {"big_bird bigbird_pegasus", "block-sparse attention; its layers are checked as dense ones"},
    {"doge", "the mask and bias that it computes from the values; its layers are checked without them"},
    {"falcon_h1", "the Mamba mixer beside the attention of each layer"}};

bool lists_type(const char* types, const std::string& type) {
  return type.find(' ') == std::string::npos &&
         (' ' + std::string(types) + ' ').find(' ' + type + ' ') != std::string::npos;
}

}  // namespace

bool has_trait(const std::string& model_type, ModelTrait trait) {
  for (const auto& [each, types] : kTraits) {
    if (each == trait) return lists_type(types, model_type);
  }
  return false;
}

Json default_fields(const std::string& model_type) {
  Json all = Json::object();
  for (const auto& [types, fields] : kDefaults) {
    if (lists_type(types, model_type)) all.update(Json::parse(fields));
  }
  return all;
}

std::string unexpressed_in_type(const std::string& model_type) {
  for (const auto& [types, what] : kUnexpressed) {
    if (lists_type(types, model_type)) return what;
  }
  return "";
}

}  // namespace attncheck
