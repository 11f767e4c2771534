// Draws specs of attention.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/arguments.h"
#include "harness/generate/draw.h"
#include "harness/generate/schedule.h"
#include "harness/ops/attention/attention_spec.h"
#include "harness/ops/attention/cache_forms.h"
#include "harness/ops/attention/key_rules.h"

namespace attncheck {
namespace {

// Caps on one case, by Size: multiply-adds on whole tiles of 16 rows, and numbers in its tensors.
constexpr double kMostWork[] = {1.5e8, 2e10};
constexpr double kMostNumbers[] = {4e6, 3e8};

// A path runs several passes, and a long prefix makes every request long. Its quick cases get this share.
constexpr double kPathShare = 1.0 / 3;

// Long contexts and every third quick case may take all the work, and the others this share. A run combines
// features with large sizes far more often than chance would, and would otherwise take half as long again.
constexpr double kUsualShare = 1.0 / 3;

// Kernels have a path of their own for attention with no mask, as in an encoder. It needs several features
// off and many queries, which the plan brings together about once a run. So from this case on, every 14th is
// of that kind. The planner leaves those indices as they were drawn, and a short run keeps its small cases.
constexpr int64_t kFirstEncoderCase = 63;

// Pins can take a case past those caps, but not past this: 8 GB in 16 bits, in each of several copies.
constexpr double kMostPinnedNumbers = 4e9;

// A weight that wins a draw, unless the contract rules its option out.
constexpr double kSurely = 1e9;

enum class Length : uint8_t { brief, many_tiles, long_context };

class SpecDrawer {
 public:
  SpecDrawer(Draw& draw, const DrawContext& context, Path path)
      : d_(draw), context_(context), full_(context.size == Size::full), plain_(path == Path::plain) {
    s_.path = path;
  }

  AttentionSpec draw() {
    s_.seed = d_.bits();
    draw_types();
    draw_heads();
    draw_memory();
    if (plain_) draw_cache_forms(s_, d_, context_);
    draw_features();
    draw_descales();
    draw_side_inputs();
    if (d_.given().batch == nullptr) {
      draw_batch();
      draw_windows();
      fit_budget();
    } else {
      take_given_batch();
    }
    if (plain_) draw_key_rules(s_, d_, context_, /*hides_none=*/is_encoder_ || is_long_sum());
    draw_sharing();
    draw_values();
    require_consequences();
    s_.placement = PlacementSpec::draw(d_, context_);
    if (context_.contract.batch_invariant && length_class_ == Length::long_context) isolate_longest();
    if (is_cut_) d_.require("calls", name_of(s_.placement.calls = Calls::chunked));
    return s_;
  }

 private:
  // A path lacks the settings of features that it never has, and limits none of them.
  bool has(const char* name) const {
    static const AllowedSettings attention(settings_of<AttentionSpec>().settings());
    attention.expect_setting(name);
    return d_.allowed().has(name);
  }
  bool allows(const char* name, const Value& value) const {
    return !has(name) || d_.allowed().allows(name, value);
  }
  void require(const char* name, const Value& value) {
    if (has(name)) d_.require(name, value);
  }
  bool flag(const char* name, double probability) { return has(name) && d_.flag(name, probability); }
  int64_t optional(const char* name, int64_t off, double probability, const std::function<Value()>& propose) {
    return has(name) ? std::get<int64_t>(d_.optional(name, probability, propose)) : off;
  }

  // Errors of accumulation grow only in a long sum of like terms, so every fourth long context is one: values
  // of one sign, and nothing that favours the last keys.
  bool is_long_sum() const { return full_ ? is_due(context_, 16, 7) : is_due(context_, 100, 28); }

  void draw_types() {
    s_.dtype = dtype_named(d_.choice(
        "dtype", {{"bf16", 42}, {"f16", 40}, {"f32", 20}, {"e4m3fn", 6}, {"e4m3fnuz", 6}, {"e5m2", 6}}));
    Draw::Weighted kv_types{{name_of(s_.dtype), 12}};
    if (!is_fp8(s_.dtype) && allows("other_kv_dtype", true))
      kv_types.insert(kv_types.end(), {{"e4m3fn", 1}, {"e4m3fnuz", 1}, {"e5m2", 1}});
    s_.kv_dtype = dtype_named(d_.choice("kv_dtype", kv_types));
    require("other_kv_dtype", s_.kv_dtype != s_.dtype);
    const DType usual = default_out_dtype(s_.dtype);
    const bool other = d_.flag("other_out_dtype", 0.2);
    Draw::Weighted out_types;
    for (const DType type : kOutputTypes) {
      if ((type != usual) == other) out_types.emplace_back(name_of(type), type == DType::f32 ? 2 : 1);
    }
    s_.out_dtype = dtype_named(d_.choice("out_dtype", out_types));
    s_.index_dtype = dtype_named(d_.choice("index_dtype", {{"i32", 85}, {"i64", 15}}));
    s_.mixed_indices = d_.flag("mixed_indices", 0.1);
    if (s_.mixed_indices) d_.require_each("index_dtype", {"i32", "i64"});
  }

  void draw_heads() {
    const bool real_model = full_ && d_.chance(0.7);
    s_.kv_heads = d_.integer("kv_heads", [&] {
      return real_model ? d_.one_of({1, 2, 4, 8, 8, 8, 32}) : d_.one_of({1, 1, 2, 2, 2, 3, 4});
    });
    s_.group = d_.integer("group", [&] {
      if (real_model) return s_.kv_heads == 32 ? 1 : d_.one_of({4, 4, 5, 7, 8, 16});
      return d_.one_of({1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 16, 17, 33});
    });
    const auto any_width = [&] {
      if (real_model) return d_.one_of({64, 128, 128, 128, 256});
      if (d_.chance(0.1)) return d_.between(1, 256);
      return d_.chance(0.3) ? 8 * d_.between(1, 32)
                            : d_.one_of({8, 16, 32, 64, 64, 64, 80, 96, 128, 128, 128, 256});
    };
    const bool unequal = d_.flag("unequal_head_dims", 0.15);
    const bool latent = unequal && d_.chance(0.4);
    s_.head_dim = d_.integer("head_dim", [&] { return latent ? 192 : any_width(); });
    s_.head_dim_v =
        unequal ? d_.integer("head_dim_v", [&] { return latent ? 128 : any_width(); }) : s_.head_dim;
    d_.require("head_dim_v", s_.head_dim_v);
    d_.require("unequal_head_dims", s_.head_dim != s_.head_dim_v);
  }

  void draw_memory() {
    const Draw::Weighted forms{{"ragged", 3}, {"block_table", 4}, {"csr", 3}};
    s_.form =
        plain_ ? enum_named<KeyForm>("form", d_.choice("form", forms), kKeyFormNames) : KeyForm::block_table;
    s_.spare = d_.between(0, 3);
    s_.padding = d_.flag("padding", 0.15) ? d_.between(1, 9) : 0;
    if (s_.form == KeyForm::ragged) {
      d_.leave_out("layout");
      d_.leave_out("page_size");
      return;
    }
    s_.heads_first = has("layout") && d_.choice("layout", {{"NHD", 3}, {"HND", 2}}) == "HND";
    s_.shuffled = true;
    if (s_.path == Path::dcp) {
      draw_shards();
      return;
    }
    s_.page_size = d_.integer("page_size", [&] {
      return d_.chance(0.25) ? d_.log_between(1, 300) : d_.one_of({1, 1, 4, 8, 16, 16, 16, 32, 64, 128, 256});
    });
  }

  // Runs are of one token, of a whole page, or of a part of one.
  void draw_shards() {
    s_.ranks = d_.integer("ranks", [&] { return d_.one_of({1, 2, 2, 2, 3, 3, 4, 4, 5, 8, full_ ? 16 : 2}); });
    const auto page = [&] {
      return d_.chance(0.25) ? d_.log_between(1, 100)
                             : d_.one_of({1, 4, 8, 16, 16, 16, 32, 64, full_ ? 256 : 4});
    };
    const int64_t wanted = d_.integer("page_size", page);
    s_.interleave = d_.integer("interleave", [&] {
      return d_.chance(0.3) ? wanted : d_.chance(0.3) ? 1 : std::gcd(wanted, d_.one_of({2, 4, 6, 8, 15, 16}));
    });
    s_.page_size = round_up(wanted, s_.interleave);
    d_.require("page_size", s_.page_size);
  }

  void draw_features() {
    is_encoder_ = plain_ && context_.index >= kFirstEncoderCase && is_due(context_, 14, 7) &&
                  d_.given().batch == nullptr && allows("causal", false);
    s_.causal = !plain_ || d_.flag("causal", is_encoder_ ? 0 : 0.6);
    settings_of<AttentionSpec>().draw(s_, d_, context_);
    // With no mask to hide a tile's padding, a softcap can bring it back. A low one shows that.
    if (is_encoder_ && s_.softcap == 0 && allows("softcap", 1.5) && d_.chance(0.5))
      require("softcap", s_.softcap = 1.5);
    if (d_.given().scale > 0) {
      s_.scale_factor = d_.given().scale * std::sqrt(static_cast<double>(s_.head_dim));
    } else if (d_.flag("custom_scale", 0.3)) {
      s_.scale_factor = d_.chance(0.5) ? d_.real(0.3, 0.9) : d_.real(1.1, 4);
    }
    s_.negative_scale = d_.flag("negative_scale", 0.06);
    if (s_.negative_scale) d_.require("custom_scale", true);
    // Sinks and positions are where the paths go wrong, so they have more of both.
    const Draw::Weighted slopes{{"none", is_long_sum() || is_encoder_ ? kSurely
                                         : plain_                     ? 86
                                                                      : 36},
                                {"head", 7},
                                {"request", 7}};
    if (has("alibi")) s_.alibi = enum_named<Scope>("alibi", d_.choice("alibi", slopes), kScopeNames);
    s_.sinks = d_.flag("sinks", plain_ ? 0.16 : 0.35);
    if (flag("custom_mask", is_encoder_ ? 0 : 0.16)) s_.mask = static_cast<Mask>(d_.between(1, 3));
    s_.positions = flag("positions", s_.mask == Mask::tree ? 0.8 : 0.04);
    s_.keep_own_key = !allows("empty_rows", true);
  }

  void draw_descales() {
    if (!has("descale")) return;
    s_.wide_descale = d_.flag("wide_descale", 0.08);
    if (s_.wide_descale && is_fp8(s_.dtype) && s_.has_narrow_kv()) d_.rule_out("wide_descale");
    Draw::Weighted scopes;
    if (!s_.wide_descale) scopes = {{"none", 1}};
    if (s_.wide_descale || s_.has_narrow_kv() || is_fp8(s_.dtype))
      scopes.insert(scopes.end(), {{"tensor", 3}, {"head", 3}, {"request", 3}});
    if (!plain_) std::erase(scopes, Draw::Weighted::value_type{"request", 3});
    s_.descale = enum_named<Scope>("descale", d_.choice("descale", scopes), kScopeNames);
  }

  void draw_side_inputs() {
    const auto type_of = [&](const char* name, bool present, const DTypes& types) {
      Draw::Weighted options;
      for (const DType type : types) options.emplace_back(name_of(type), 1);
      if (!present && has(name)) d_.leave_out(name);
      return present ? dtype_named(d_.choice(name, options)) : types[0];
    };
    s_.mask_dtype = type_of("mask_dtype", s_.mask != Mask::none, kMaskTypes);
    s_.sink_dtype = type_of("sink_dtype", s_.sinks, kOutputTypes);
    s_.alibi_dtype = type_of("alibi_dtype", s_.alibi != Scope::none, kOutputTypes);
    s_.infinite_sinks = d_.flag_if(s_.sinks, "infinite_sinks", 0.35);
  }

  int64_t length(int64_t least, int64_t most) {
    return near_edge(d_, least, most, {s_.page_size, s_.page_size, 16, 32, 64, 64, 128, 256});
  }

  static Length class_of(int64_t keys) {
    return keys > kLongContext ? Length::long_context
           : keys > kManyTiles ? Length::many_tiles
                               : Length::brief;
  }

  // A model's window hides nothing in a shorter request, so a third of its cases reach its edge or go past
  // it.
  void reach_given_window() {
    const int64_t window = d_.given().window;
    if (window == 0 || is_long_sum() || !d_.chance(1.0 / 3)) return;
    const int64_t keys = window + (d_.chance(0.3) ? d_.between(0, 2) : length(3, 600));
    if (class_of(keys) < length_class_) return;
    length_class_ = class_of(keys);
    keys_past_window_ = keys;
  }

  int64_t draw_keys(Length length_class) {
    if (keys_past_window_ > 0 && length_class == length_class_) return std::exchange(keys_past_window_, 0);
    if (length_class == Length::long_context) {
      if (full_) return d_.chance(0.3) ? 131072 + d_.between(-1, 1) : length(kLongContext + 1, 131072);
      return length(kLongContext + 1, 9000);
    }
    if (length_class == Length::many_tiles) return length(kManyTiles + 1, full_ ? kLongContext : 1100);
    return d_.chance(0.12) ? d_.between(0, 2) : length(3, kManyTiles);
  }

  int64_t draw_queries(int64_t keys, double decode_share) {
    if (d_.chance(decode_share)) return d_.chance(0.7) ? 1 : d_.between(2, 8);
    const double kind = d_.real(0, 1);
    if (kind < 0.06) return 0;
    if (kind < 0.14) return keys + length(1, 150);
    if (kind < 0.28) return d_.between(5, 8);
    if (kind < 0.55 && keys <= kLongContext) return keys;
    if (kind < 0.7 && keys >= 64)
      return std::min(keys, length(63, full_ ? 2048 : 300));  // whole tiles of queries
    return std::min(keys, length(2, full_ ? 2048 : 200));
  }

  void draw_batch() {
    const int64_t period = full_ ? 4 : context_.contract.batch_invariant ? 13 : 25;
    const bool due = is_due(context_, period, 3) && d_.allowed().allows("many_tiles", true);
    const bool is_long = d_.flag("long_context", due ? 1 : 0);
    const bool is_tiled =
        is_long || d_.flag("many_tiles", is_due(context_, 6, 1) || (full_ && is_due(context_, 2, 0)) ? 1 : 0);
    length_class_ = is_long ? Length::long_context : is_tiled ? Length::many_tiles : Length::brief;
    reach_given_window();
    // A promise of chunk invariance is likeliest to break where a request has masked and unmasked tiles.
    is_cut_ = is_tiled && context_.contract.chunk_invariant &&
              d_.allowed().allows("calls", name_of(Calls::chunked)) && d_.chance(0.6);
    const int64_t batch = d_.integer("batch", [&] {
      if (!is_tiled && has_no_requests(context_)) return int64_t{0};
      return d_.chance(full_ ? 0.3 : 0.06) ? d_.log_between(8, full_ ? 256 : 70)
                                           : d_.one_of({1, 1, 2, 2, 3, 3, 4, 5, 6});
    });
    const double decode_share = static_cast<double>(d_.one_of({0, 1, 1, 2})) / 2;
    if (!plain_) {
      draw_path_requests(batch, decode_share);
      return;
    }
    const bool top_left = context_.contract.conventions.causal == CausalCorner::top_left;
    const auto keys_of = [&](int64_t id) {
      if (is_encoder_ && id == 0 && length_class_ == Length::brief) return length(65, kManyTiles);
      return draw_keys(id == 0 || d_.chance(0.3) ? length_class_ : Length::brief);
    };
    s_.requests = draw_requests(d_, batch, keys_of, [&](int64_t id, int64_t keys) {
      int64_t drawn = std::max<int64_t>(draw_queries(keys, decode_share),
                                        id == 0 && (is_tiled || !has_no_queries(context_)) ? 1 : 0);
      if (is_encoder_ && id == 0) drawn = std::min(keys, full_ ? 2048 : length(65, 200));
      if (is_cut_ && id == 0) drawn = std::max(drawn, std::min(keys, length(2, 300)));
      if (s_.positions || (s_.keep_own_key && may_hide_keys()) || !d_.allowed().allows("lq_above_lk", true))
        drawn = std::min(drawn, keys);
      if (alibi_looks_ahead()) drawn = std::min<int64_t>(drawn, 1);
      return top_left && may_depend_on_position() ? keys : drawn;
    });
    if (s_.padding > 0 && batch > 1 && d_.allowed().allows("lk", int64_t{1}) &&
        d_.allowed().allows("lq", int64_t{1})) {
      s_.requests.back() = {batch - 1, 1,
                            s_.keep_own_key || top_left ? 1 : d_.between(0, 1)};  // as a graph pads its batch
    }
  }

  // Every query has a key of its own, after the prefix if there is one. Either of those may be the long part.
  void draw_path_requests(int64_t batch, double decode_share) {
    const bool cascade = s_.path == Path::cascade;
    const bool long_prefix = cascade && d_.chance(0.65);
    int64_t prefix = !cascade ? 0 : d_.integer("common_prefix_len", [&] {
      return round_up(std::max<int64_t>(1, draw_keys(long_prefix ? length_class_ : Length::brief)),
                      s_.page_size);
    });
    for (int64_t id = 0; id < batch; ++id) {
      const Length length_class = !long_prefix && (id == 0 || d_.chance(0.3)) ? length_class_ : Length::brief;
      int64_t keys = d_.integer("lk", [&] { return prefix + draw_keys(length_class); });
      const int64_t own = std::max<int64_t>(keys - prefix, 0);
      const int64_t most = d_.chance(0.25) ? own : (own + 1) / 2;
      const int64_t queries = d_.integer("lq", [&] {
        return std::max<int64_t>(std::min(most, draw_queries(most, decode_share)), id == 0 ? 1 : 0);
      });
      if (keys < prefix + queries && d_.allowed().allows("lk", prefix + queries)) keys = prefix + queries;
      prefix = std::clamp<int64_t>((keys - queries) / s_.page_size * s_.page_size, 0, prefix);
      s_.requests.push_back({id, queries, keys});
    }
    if (cascade) {
      s_.shared_pages = prefix / s_.page_size;
      d_.require("common_prefix_len", s_.shared_keys());
    } else if (const int64_t tokens = d_.between(0, 1); s_.padding > 0 && batch > 1 &&
                                                        d_.allowed().allows("lk", tokens) &&
                                                        d_.allowed().allows("lq", tokens)) {
      s_.requests.back() = {batch - 1, tokens, tokens};  // as a graph pads its batch
    }
    if (!s_.fits_path()) d_.rule_out(cascade ? "common_prefix_len" : "lq");
  }

  // The lengths stay as they are. To save time only the heads give way, and not so far that GQA goes
  // untested.
  void take_given_batch() {
    s_.requests = given_requests(d_);
    int64_t least_cached = INT64_MAX;
    bool square = true;
    for (const RequestSpec& request : s_.requests) {
      if (request.queries > 0) length_class_ = std::max(length_class_, class_of(request.keys));
      least_cached = std::min(least_cached, request.cached());
      square = square && request.queries == request.keys;
    }
    if (s_.path == Path::cascade) {
      const auto prefix = [&] { return s_.page_size * d_.between(1, least_cached / s_.page_size); };
      s_.shared_pages = d_.integer("common_prefix_len", prefix) / s_.page_size;
      d_.require("common_prefix_len", s_.shared_keys());
    }
    if (!s_.fits_path()) d_.rule_out(s_.path == Path::cascade ? "common_prefix_len" : "lq_above_lk");
    draw_windows();
    if (plain_ && !square && context_.contract.conventions.causal == CausalCorner::top_left &&
        (may_depend_on_position() || s_.window_left >= 0 || s_.window_right >= 0))
      d_.rule_out("causal");
    const auto size = static_cast<size_t>(context_.size);
    const auto thin_out = [&](const char* name, int64_t& heads, int64_t few) {
      while (heads > few && d_.allowed().allows(name, (heads + 1) / 2) &&
             exceeds(kMostWork[size], kMostNumbers[size]))
        heads = (heads + 1) / 2;
    };
    thin_out("kv_heads", s_.kv_heads, 2);
    thin_out("group", s_.group, 5);
    if (exceeds(kInfinity, kMostPinnedNumbers)) d_.rule_out("at most 4e9 numbers in a case");
  }

  bool may_hide_keys() const {
    return s_.causal || s_.window_right >= 0 || s_.mask != Mask::none || s_.chosen || s_.chunk > 0;
  }

  // That form of ALiBi is right only for keys at or before the query. A lone query has no others.
  bool alibi_looks_ahead() const {
    return context_.contract.conventions.alibi_lse == AlibiLse::index_difference && s_.alibi != Scope::none &&
           (!s_.causal || s_.mask != Mask::none || s_.positions || s_.spans);
  }

  bool may_depend_on_position() const {
    return (s_.causal && s_.mask == Mask::none) || s_.alibi != Scope::none;
  }

  void draw_windows() {
    int64_t longest = 1;
    bool square = true;
    for (const RequestSpec& request : s_.requests) {
      longest = std::max(longest, request.keys);
      square = square && request.queries == request.keys;
    }
    const bool is_aligned = square || context_.contract.conventions.causal != CausalCorner::top_left;
    const double weight = is_aligned && !is_encoder_ ? 1 : 0;
    const auto window = [&] { return d_.chance(0.2) ? d_.between(0, 2) : length(1, longest + 2); };
    s_.window_left = optional("window_left", -1, is_long_sum() ? 0 : 0.25 * weight, window);
    s_.window_right = optional("window_right", -1, (s_.causal ? 0.04 : 0.3) * weight, window);
  }

  bool exceeds(double most_work, double most_numbers) const {
    double work = 0;
    auto numbers = static_cast<double>(std::max<int64_t>(s_.spare, 1) * s_.page_keys());
    for (const RequestSpec& request : s_.requests) {
      work += static_cast<double>(round_up(request.queries * s_.group, 16)) *
              static_cast<double>(round_up(request.keys, 64));
      numbers += static_cast<double>(round_up(request.keys, s_.page_keys()) + request.queries * s_.group);
    }
    // Masking and softmax cost as much as 64 more channels would.
    const auto width = static_cast<double>(s_.kv_heads * (s_.head_dim + s_.head_dim_v + 64));
    return work * width > most_work || numbers * width > most_numbers;
  }

  // A long request keeps a few short neighbours, which cost little: an uneven batch is where schedules fail.
  bool may_lose_requests() const {
    int64_t other_keys = 0;
    for (size_t b = 1; b < s_.requests.size(); ++b) other_keys += s_.requests[b].keys;
    const bool is_uneven = length_class_ == Length::long_context && 8 * other_keys < s_.requests[0].keys;
    return s_.requests.size() > (is_uneven ? 4 : 1);
  }

  // Halves something at random until the case is affordable. The first request keeps its keys, and pins hold.
  void fit_budget() {
    const AllowedSettings& allowed = d_.allowed();
    const bool keep_square = context_.contract.conventions.causal == CausalCorner::top_left;
    const auto size = static_cast<size_t>(context_.size);
    const bool is_large = length_class_ == Length::long_context || is_due(context_, 3, 1) || is_encoder_;
    const double share = !plain_ ? kPathShare : is_large ? 1 : kUsualShare;
    const double most_work = kMostWork[size] * (full_ ? 1 : share);
    for (int attempt = 0; attempt < 400 && !s_.requests.empty() && exceeds(most_work, kMostNumbers[size]);
         ++attempt) {
      const int64_t batch = std::ssize(s_.requests);
      RequestSpec& request = s_.requests[d_.between(0, batch - 1)];
      const auto halve = [&](const char* name, int64_t& value) {
        if (allowed.allows(name, (value + 1) / 2)) value = (value + 1) / 2;
      };
      const int64_t what = d_.between(0, 9);
      const bool is_cheap =
          length_class_ == Length::long_context && request.keys <= kManyTiles && request.queries <= 8;
      if (what < 5 && is_cheap) continue;  // next to the long request, it costs nothing
      if (what < 5 && keep_square && request.queries == request.keys) {
        halve("lk", request.keys);
        request.queries = request.keys;
      } else if (what < 5) {
        halve("lq", request.queries);
      } else if (what < 7 && may_lose_requests() && allowed.allows("batch", batch - 1 - batch / 8)) {
        s_.requests.resize(batch - 1 - batch / 8);
      } else if (what == 7 && (!full_ || attempt > 40)) {
        halve("kv_heads", s_.kv_heads);
      } else if (what == 8 && attempt > 40) {
        halve("group", s_.group);
      }
    }
    if (exceeds(kInfinity, kMostPinnedNumbers)) d_.rule_out("at most 4e9 numbers in a case");
    if (!s_.requests.empty())
      std::swap(s_.requests[0], s_.requests[d_.between(0, std::ssize(s_.requests) - 1)]);
  }

  void draw_sharing() {
    if (s_.path == Path::cascade) return;
    std::vector<int64_t> whole_pages;
    for (const RequestSpec& request : s_.requests) whole_pages.push_back(request.keys / s_.page_keys());
    std::sort(whole_pages.rbegin(), whole_pages.rend());
    const bool possible = s_.form != KeyForm::ragged && whole_pages.size() > 1 && whole_pages[1] > 0;
    if (possible && d_.flag("shared_pages", 0.35)) s_.shared_pages = d_.between(1, whole_pages[1]);
    d_.require("shared_pages", s_.shared_pages > 0);
  }

  void draw_values() {
    const double plain = length_class_ == Length::brief ? 2 : 1;  // at length, ordinary values show little
    s_.family = enum_named<Family>("family",
                                   d_.choice("family", {{"normal", plain},
                                                        {"needle", 4},
                                                        {"comb", 2.5},
                                                        {"sharp", 1.5},
                                                        {"shifted", s_.softcap > 0 ? 3 : 1.5},  // at the cap
                                                        {"offset", is_long_sum() ? kSurely : 1.2}}),
                                   kFamilyNames);
    if (s_.family == Family::shifted)
      s_.shift = static_cast<double>(d_.one_of({-20, -20, -60000, -60000, 100}));
    if (s_.family == Family::shifted && s_.softcap > 0 && d_.chance(0.7))
      s_.shift = s_.softcap * static_cast<double>(d_.one_of({-100, 100}));
  }

  // A promise of batch invariance is likeliest to break in a request that is long enough to be split.
  void isolate_longest() {
    std::vector<int64_t> keys;
    for (const RequestSpec& request : s_.requests) {
      if (request.queries > 0) keys.push_back(request.keys);
    }
    if (keys.empty() || !d_.allowed().allows("calls", name_of(Calls::alone))) return;
    s_.placement.calls = Calls::alone;
    d_.require("calls", name_of(Calls::alone));
    s_.placement.seed +=
        (std::ranges::max_element(keys) - keys.begin()) - s_.placement.seed % std::ssize(keys);
  }

  void require_consequences() {
    const auto any = [&](auto test) { return std::any_of(s_.requests.begin(), s_.requests.end(), test); };
    const bool above = any([](const RequestSpec& r) { return r.queries > r.keys; });
    require("lq_above_lk", above);
    if (alibi_looks_ahead() && any([](const RequestSpec& r) { return r.queries > 1; })) d_.rule_out("alibi");
    if (above && s_.positions) d_.rule_out("positions");
    const bool masks_ahead = s_.causal || s_.window_right >= 0;
    const bool empty = any([&](const RequestSpec& r) {
      return r.queries > r.keys && (r.keys == 0 || (masks_ahead && s_.mask == Mask::none));
    });
    if (s_.keep_own_key ? empty || (above && may_hide_keys()) : !empty && !allows("empty_rows", false))
      d_.rule_out("empty_rows");
    if (empty) require("empty_rows", true);
    d_.require("many_tiles", any([](const RequestSpec& r) { return r.queries > 0 && r.keys > kManyTiles; }));
    d_.require("long_context",
               any([](const RequestSpec& r) { return r.queries > 0 && r.keys > kLongContext; }));
    require_requests(d_, s_.requests);
    d_.require("kv_heads", s_.kv_heads);
    d_.require("group", s_.group);
  }

  Draw& d_;
  const DrawContext& context_;
  bool full_;
  bool plain_;
  bool is_encoder_ = false;  // many queries that see every key
  bool is_cut_ = false;      // into chunks
  Length length_class_ = Length::brief;
  int64_t keys_past_window_ = 0;  // for the first request of that class to take
  AttentionSpec s_;
};

}  // namespace

AttentionSpec AttentionSpec::draw(Draw& draw, const DrawContext& context, Path path) {
  return SpecDrawer(draw, context, path).draw();
}

bool AttentionSpec::fits_path() const {
  if (path == Path::plain) return true;
  const int64_t prefix = path == Path::cascade ? shared_keys() : 0;
  return causal && form == KeyForm::block_table && page_size % interleave == 0 &&
         (path == Path::dcp || prefix > 0) &&
         std::ranges::all_of(requests, [&](const RequestSpec& r) { return r.keys - r.queries >= prefix; });
}

double AttentionSpec::scale() const { return scale_factor / std::sqrt(static_cast<double>(head_dim)); }

}  // namespace attncheck
