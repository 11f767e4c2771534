#include "core/spellings.h"

#include <cctype>

#include "core/error.h"

namespace attncheck {
namespace {

// `theirs` is a list of folded spellings, with spaces between them.
struct Spellings {
  std::string_view ours;
  std::string_view theirs;
  std::string_view difference;
};

// As PyTorch, NumPy, Triton, CUDA and the engines write them. A spelling in several rows is ambiguous.
constexpr Spellings kTypeSpellings[] = {
    {"f64", "fp64 float64 double"},
    {"f32", "fp32 float32 float single"},
    {"tf32", "tfloat32 tensorfloat32"},
    {"f16", "fp16 float16 half"},
    {"bf16", "bfloat16"},
    {"e4m3fn",
     "float8e4m3fn fp8e4m3fn f8e4m3fn float8e4nv fp8e4nv e4m3 fp8e4m3 f8e4m3 float8e4m3 fp8 f8 float8"},
    {"e4m3fnuz",
     "float8e4m3fnuz fp8e4m3fnuz f8e4m3fnuz float8e4b8 fp8e4b8 e4m3 fp8e4m3 f8e4m3 float8e4m3 fp8 f8 float8"},
    {"e5m2", "float8e5m2 fp8e5m2 f8e5m2 float8e5 fp8e5 fp8 f8 float8"},
    {"fp8", "f8 float8"},
    {"i32", "int32 int32t"},
    {"i64", "int64 int64t long"},
    {"u8", "uint8 uint8t"},
    {"i8", "int8 int8t"},
    {"bool", "boolean"},
};

constexpr std::string_view kQueryHeads =
    "heads numheads nheads nhead qheads numqheads numqoheads numqueryheads numattentionheads";
constexpr std::string_view kScale = "scale smscale softmaxscale scaling";

// The first row whose name is among the known ones wins.
constexpr Spellings kSynonyms[] = {
    {"group", kQueryHeads, "The number of query heads is kv_heads times group"},
    {"heads", kQueryHeads},
    {"group", "gqa gqaratio groupsize numqueriesperkv kvgroupnum numkeyvaluegroups"},
    {"kv_heads", "numkvheads nkvheads nheadsk nheadskv numheadsk numheadskv numkeyvalueheads"},
    {"head_dim", "d dim hdim dhead headsize headdimqk qkheaddim"},
    {"head_dim_v", "dv vheaddim headdimvo headsizev"},
    {"latent_dim", "kvlorarank headdimckv"},
    {"rope_dim", "qkropeheaddim headdimkpe rotarydim"},
    {"nope_dim", "qknopeheaddim"},
    {"page_size", "blocksize pageblocksize kvblocksize tokensperblock"},
    {"batch", "b bs bsz batchsize numseqs numrequests"},
    {"lq", "qlen qolen querylen seqlenq maxseqlenq maxquerylen"},
    {"lk", "kvlen seqlen seqlenk seqlenkv maxseqlenk maxseqlen contextlen contextlength"},
    {"window_left", "window windowsize slidingwindow slidingwindowsize localwindow",
     "A window of W keys is a window_left of W - 1"},
    {"softcap", "logitcap logitsoftcap logitssoftcap attnlogitsoftcapping"},
    {"scale", kScale},
    {"custom_scale", kScale, "It is true for a case whose scale is not the default"},
    {"causal", "iscausal"},
    {"custom_mask", "mask attnmask attentionmask"},
    {"alibi", "alibislopes usealibi"},
    {"sinks", "saux attnsink attentionsinks"},
    {"num_splits", "splits splitk numkvsplits"},
    {"dtype", "type qdtype datatype qdatatype torchdtype"},
    {"kv_dtype", "cachedtype kvcachedtype kvdatatype"},
    {"out_dtype", "odtype odatatype outputdtype"},
    {"layout", "kvlayout"},
    {"vocab", "vocabsize"},
    {"strided", "contiguous", "It is false for contiguous tensors"},
    {"repeatable", "deterministic"},
    {"q", "query"},
    {"k", "key"},
    {"v", "value"},
    {"cu_seqlens_q", "qoindptr querystartloc"},
    {"seq_lens", "cacheseqlens sequsedk contextlens"},
    {"block_table", "paged pagetable"},
    {"ragged", "varlen"},
    {"attention", "attn sdpa mha gqa decode prefill extend flashattn flashattention pagedattention"},
    {"merge_states", "merge mergeattnstates"},
    {"mla_decode", "mla flashmla"},
    {"write_kv_cache", "reshapeandcache reshapeandcacheflash appendpagedkvcache"},
    {"flash-attn-2", "fa2 flashattention2"},
    {"flash-attn-3", "fa3 flashattention3"},
    {"cuda", "gpu nvidia"},
    {"hip", "amd rocm"},
    {"emu-cuda", "cpu emu emulator"},
    {"--backend", "kernel"},
    {"--cases", "n numcases iters iterations"},
};

// In lower case, and without the marks that only separate words. The sign of "-inf" is kept.
std::string folded(std::string_view text) {
  std::string letters;
  text = trimmed(text);
  if (text.starts_with("--")) text.remove_prefix(2);
  for (const char letter : text) {
    if (letter != '_' && letter != ' ' && (letter != '-' || letters.empty()))
      letters += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return letters;
}

bool has_spelling(const Spellings& row, const std::string& word) {
  return fmt::format(" {} ", row.theirs).find(fmt::format(" {} ", word)) != std::string::npos;
}

std::string without_library(std::string type) {
  for (const std::string_view prefix :
       {"torch.", "numpy.", "np.", "jax.numpy.", "jnp.", "mldtypes.", "triton.language.", "tl.", "nv"}) {
    if (type.starts_with(prefix)) return type.substr(prefix.size());
  }
  return type;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

std::optional<bool> spelled_flag(std::string_view typed) {
  const std::string word = folded(typed);
  if (contains({"true", "1", "on", "yes"}, word)) return true;
  if (contains({"false", "0", "off", "no"}, word)) return false;
  return std::nullopt;
}

std::string our_spelling(std::string_view what, std::string_view typed, const Names& known) {
  if (contains(known, typed)) return std::string(typed);
  const std::string word = folded(typed);
  const std::string type = without_library(word);
  for (const std::string& name : known) {
    if (folded(name) == word || name == type) return name;
  }
  Names meant;
  for (const Spellings& row : kTypeSpellings) {
    if (contains(known, row.ours) && has_spelling(row, type)) meant.emplace_back(row.ours);
  }
  if (contains(meant, "fp8")) return "fp8";  // where one name stands for all three
  if (meant.size() > 1)
    reject("{} '{}' could mean {}; name the one that you mean", what, typed.substr(0, 80),
           join(meant, " or "));
  return meant.empty() ? std::string(typed) : meant.front();
}

std::string known_spelling(std::string_view what, std::string_view typed, const Names& known) {
  std::string name = our_spelling(what, typed, known);
  if (contains(known, name)) return name;
  // The nearest name to a type that is spelt right, but is not taken here, would be another type.
  for (const Spellings& row : kTypeSpellings) {
    const std::string type = without_library(folded(typed));
    if (type == row.ours || has_spelling(row, type))
      reject("{} is '{}', but must be one of {}", what, typed.substr(0, 80), join(known));
  }
  expect_known(what, name, known);
  return name;
}

std::optional<Synonym> synonym_among(std::string_view typed, const Names& known) {
  const std::string word = folded(typed);
  for (const std::string& name : known) {
    if (folded(name) == word) return Synonym{name, ""};
  }
  for (const Spellings& row : kSynonyms) {
    if (contains(known, row.ours) && has_spelling(row, word))
      return Synonym{std::string(row.ours), std::string(row.difference)};
  }
  return std::nullopt;
}

}  // namespace attncheck
