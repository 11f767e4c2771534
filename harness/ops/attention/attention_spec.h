// A case of attention before it has tensors. docs/guide/generated-cases.md describes the distribution.
#pragma once

#include <vector>

#include "core/attention/attention.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/requests.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

// A context past this counts as long, and past three tiles of keys as many tiles.
inline constexpr int64_t kLongContext = 4096;
inline constexpr int64_t kManyTiles = 192;

enum class Family : uint8_t { normal, needle, comb, sharp, shifted, offset };
inline const Names kFamilyNames{"normal", "needle", "comb", "sharp", "shifted", "offset"};

// What a descale or a slope varies over.
enum class Scope : uint8_t { none, tensor, head, request };
inline const Names kScopeNames{"none", "tensor", "head", "request"};

// The last two are those of a padded batch: keys at one end are hidden, and then also each query's later
// keys.
enum class Mask : uint8_t { none, random, tree, blocks, padded, padded_causal };

enum class BiasType : uint8_t { none, f32, f16, bf16 };
inline const Names kBiasTypeNames{"none", "f32", "f16", "bf16"};

enum class ChosenHeads : uint8_t { each, shared };
enum class ChosenPadding : uint8_t { last, anywhere };
enum class Stripes : uint8_t { none, striped, shuffled };
inline const Names kStripesNames{"none", "striped", "shuffled"};

// The operation that the case is for. Each but the first equals causal attention over a block table.
enum class Path : uint8_t { plain, cascade, dcp };

struct AttentionSpec : LogitParams {
  uint64_t seed = 0;
  Path path = Path::plain;
  std::vector<RequestSpec> requests;
  int64_t kv_heads = 1;
  int64_t group = 1;
  int64_t head_dim = 8;
  int64_t head_dim_v = 8;
  DType dtype = DType::bf16;
  DType kv_dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  DType index_dtype = DType::i32;
  DType mask_dtype = DType::u8;
  DType sink_dtype = DType::f32;
  DType alibi_dtype = DType::f32;
  bool mixed_indices = false;

  KeyForm form = KeyForm::ragged;
  bool heads_first = false;
  int64_t page_size = 1;
  int64_t shared_pages = 0;  // requests that have this many whole pages share them; a cascade's prefix
  int64_t spare = 0;         // unused pages or rows, and table entries
  int64_t padding = 0;       // query rows past the last request
  bool shuffled = false;
  int64_t ranks = 1;  // each holds one page for every entry of the table
  int64_t interleave = 1;

  bool causal = false;
  int64_t window_left = -1;
  int64_t window_right = -1;
  double scale_factor = 1;      // times the default scale
  bool negative_scale = false;  // and q is negated too, so the logits stay
  int64_t num_splits = 0;
  Scope alibi = Scope::none;
  Scope descale = Scope::none;
  bool wide_descale = false;  // q, K and V all have one, whatever their types
  bool sinks = false;
  bool infinite_sinks = false;
  Mask mask = Mask::none;
  bool positions = false;
  bool keep_own_key = false;  // whatever the mask, so that no row is empty

  // dense_draw.cpp draws these.
  bool dense = false;  // the requests have equal lengths
  bool top_left = false;
  bool head_mask = false;
  bool head_bias = false;
  int64_t mask_stride = 0;      // counts only if there is a mask or a bias
  bool shared_pattern = false;  // the mask and the bias are the same in every request of the same lengths
  BiasType bias = BiasType::none;
  double bias_spread = 0;           // the standard deviation of the bias of a key that it does not hide
  Mask bias_mask = Mask::none;      // which keys it hides
  double hiding_bias = -kInfinity;  // and with what, or with the lowest number of its type

  // cache_forms.cpp draws these. With scales, `kv_dtype` is the type of the codes.
  KvFormat kv_format = KvFormat::plain;
  DType scale_dtype = DType::f32;
  bool swizzle_v = false;
  Stripes stripes = Stripes::none;
  bool out_scale = false;  // counts only if the output is FP8

  // key_rules.cpp draws these.
  bool chosen = false;
  int64_t chosen_block = 1;
  int64_t chosen_count = 1;  // the length of a list
  ChosenHeads chosen_heads = ChosenHeads::each;
  ChosenPadding chosen_padding = ChosenPadding::last;
  int64_t chunk = 0;
  int64_t chunks_back = 0;
  bool spans = false;

  Family family = Family::normal;
  double shift = 0;              // of all logits, in the shifted family
  bool values_are_keys = false;  // as in latent attention
  PlacementSpec placement;

  bool operator==(const AttentionSpec&) const = default;

  static SettingRows<AttentionSpec, AttentionArgs> settings();
  static AttentionSpec draw(Draw& draw, const DrawContext& context, Path path = Path::plain);
  std::vector<AttentionSpec> shrinks() const;
  Case build(const Contract& contract) const;

  int64_t heads() const { return kv_heads * group; }
  int64_t page_keys() const { return ranks * page_size; }  // under one entry of the table
  int64_t shared_keys() const { return shared_pages * page_keys(); }
  bool fits_path() const;
  KvForm kv_form() const;
  bool fits_kv_form() const;  // the sizes are whole blocks or stripes

  // Whether K and V have descales in real use. Others need `wide_descale`.
  bool has_narrow_kv() const {
    return kv_format == KvFormat::plain ? is_fp8(kv_dtype) : kv_format == KvFormat::nvfp4;
  }
  double scale() const;  // its magnitude
};

}  // namespace attncheck
