// Turns a spec of attention into tensors.
#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/parallel.h"
#include "harness/generate/pages.h"
#include "harness/ops/attention/attention_values.h"
#include "harness/ops/attention/cache_forms.h"
#include "harness/ops/attention/key_rules.h"
#include "harness/ops/attention/unseen_keys.h"

namespace attncheck {
namespace {

class CaseBuilder {
 public:
  CaseBuilder(const AttentionSpec& spec, const Contract& contract)
      : s_(spec), contract_(contract), values_(spec), random_(spec.seed), batch_(std::ssize(spec.requests)) {}

  Case build() {
    add_params();
    add_queries();
    if (s_.form == KeyForm::ragged) {
      add_ragged_keys();
    } else {
      add_pages();
    }
    add_descales();
    add_slopes_and_sinks();
    if (s_.mask != Mask::none) add_mask();
    if (s_.bias != BiasType::none) add_bias();
    if (s_.positions) add_positions();
    if (s_.chosen) add_chosen();
    if (s_.spans) add_spans();
    if (s_.out_scale && is_fp8(s_.out_dtype))
      case_.inputs["out_scale"] = Tensor::full(DType::f32, {1}, values_.out_scale());

    const AttentionArgs args = AttentionArgs::read(case_.inputs, case_.params);
    const std::vector<Request> requests = requests_of(args);
    fill_cache(args.key_cache(), requests, &AttentionValues::key, &AttentionValues::key);
    fill_cache(args.value_cache(), requests, &AttentionValues::value, &AttentionValues::masked_value);
    return case_;
  }

 private:
  using MakeRow = decltype(&AttentionValues::key);

  // A new input, all of it unused so far.
  Tensor add(const std::string& name, DType dtype, const Shape& shape) {
    return case_.inputs[name] = s_.placement.poisoned(name, dtype, shape, contract_);
  }

  // In a mix, the queries' offsets have the spec's type, the keys' lengths the other, and the rest either.
  DType index_type(const std::string& name) const {
    const bool lengths = name == "cu_seqlens_k" || name == "seq_lens" || name == "kv_last_page_len";
    const bool other = s_.mixed_indices && name != "cu_seqlens_q" && (lengths || random_(name).chance(0.5));
    return (s_.index_dtype == DType::i32) != other ? DType::i32 : DType::i64;
  }

  void add_indices(const std::string& name, const std::vector<int64_t>& values) {
    case_.inputs[name] = Tensor::of(index_type(name), values);
  }

  double sign() const { return s_.negative_scale ? -1 : 1; }

  void add_params() {
    case_.params = {{"scale", sign() * s_.scale()},
                    {"layout", kKvLayoutNames[static_cast<size_t>(s_.kv_form().layout)]},
                    {"out_dtype", name_of(s_.out_dtype)}};
    settings_of<AttentionSpec>().add_params(s_, case_.params);
    if (s_.top_left) case_.params["top_left"] = true;
    if (s_.mask_stride > 0 && (s_.mask != Mask::none || s_.bias != BiasType::none))
      case_.params["mask_stride"] = s_.mask_stride;
    if (s_.kv_format != KvFormat::plain)
      case_.params["kv_format"] = kKvFormatNames[static_cast<size_t>(s_.kv_format)];
    if (s_.swizzle_v) case_.params["swizzle_v"] = true;
    if (s_.chosen) case_.params["chosen_block"] = s_.chosen_block;
    if (s_.chunk > 0) case_.params["chunk"] = s_.chunk;
    if (s_.chunk > 0 && s_.chunks_back > 0) case_.params["chunks_back"] = s_.chunks_back;
    if (s_.dense) case_.params["axes"] = "b,h,i";
  }

  void add_queries() {
    first_tokens_ = offsets_of(s_.requests, &RequestSpec::queries);
    add_indices("cu_seqlens_q", first_tokens_);
    const Tensor q = add("q", s_.dtype, {first_tokens_.back() + s_.padding, s_.heads(), s_.head_dim});
    const double descale = sign() * values_.descale(s_.dtype);
    std::vector<double> row(s_.head_dim);
    for (int64_t b = 0; b < batch_; ++b) {
      for (int64_t n = 0; n < s_.requests[b].queries * s_.heads(); ++n) {
        values_.query(s_.requests[b], n / s_.heads(), n % s_.heads(), row);
        for (double& value : row) value /= descale;
        q.write_row(q.at(first_tokens_[b] + n / s_.heads(), n % s_.heads()), row.data());
      }
    }
  }

  void add_ragged_keys() {
    const std::vector<int64_t> first_keys = offsets_of(s_.requests, &RequestSpec::keys);
    add_indices("cu_seqlens_k", first_keys);
    add("k", s_.kv_dtype, {first_keys.back() + s_.spare, s_.kv_heads, s_.head_dim});
    add("v", s_.kv_dtype, {first_keys.back() + s_.spare, s_.kv_heads, s_.head_dim_v});
  }

  void add_pages() {
    PageOptions options{.page_keys = s_.page_keys(), .spare = s_.spare};
    for (const RequestSpec& request : s_.requests)
      options.shared.push_back(request.keys >= s_.shared_keys() ? s_.shared_pages : 0);
    if (s_.shuffled) options.shuffle = random_("pages");
    const PageTable table(s_.requests, options);
    const KvForm form = s_.kv_form();
    for (const KvPart part : {KvPart::keys, KvPart::values}) {
      const std::string letter = part == KvPart::keys ? "k" : "v";
      const Shape sizes{table.pages(), s_.page_keys(), s_.kv_heads,
                        part == KvPart::keys ? s_.head_dim : s_.head_dim_v};
      add(letter + "_cache", s_.kv_dtype, form.cache_shape(part, s_.kv_dtype, sizes));
      if (form.has_scales()) add(letter + "_scale_cache", s_.scale_dtype, form.scale_shape(sizes));
    }
    std::vector<int64_t> lengths = lengths_of(s_.requests, &RequestSpec::keys);
    if (s_.form == KeyForm::block_table) {
      table.write_block_table(add("block_table", index_type("block_table"), table.block_table_shape()));
      add_indices("seq_lens", lengths);
      return;
    }
    table.write_kv_indices(add("kv_indices", index_type("kv_indices"), table.kv_indices_shape()));
    add_indices("kv_indptr", table.kv_indptr());
    for (int64_t& keys : lengths) keys = keys > 0 ? (keys - 1) % s_.page_keys() + 1 : 0;
    add_indices("kv_last_page_len", lengths);
  }

  // One number for the tensor, each head, or each request and head.
  template <class Make>
  void add_scoped(const std::string& name, DType dtype, Scope scope, int64_t heads, Make make) {
    if (scope == Scope::none) return;
    const int64_t rows = scope == Scope::request ? batch_ : 1;
    const int64_t columns = scope == Scope::tensor ? 1 : heads;
    const Tensor tensor = Tensor::zeros(dtype, {rows, columns});
    for (int64_t n = 0; n < rows * columns; ++n) {
      const int64_t id = scope == Scope::request ? s_.requests[n / columns].id : -1;
      tensor.write(tensor.at(n / columns, n % columns), make(random_(name)[id][n % columns], n % columns));
    }
    case_.inputs[name] = scope == Scope::request ? tensor : tensor.reshaped({columns});
  }

  void add_descales() {
    if (s_.descale == Scope::none) return;
    // One descale has the spec's scope, and the others may have a narrower one that the contract allows.
    const int64_t widest = random_("widest").below(2);
    int64_t n = 0;
    for (const auto& [name, of_q] :
         {std::pair{"k_descale", false}, {"v_descale", false}, {"q_descale", true}}) {
      const bool is_alone = of_q && !s_.has_narrow_kv() && !s_.wide_descale;
      const bool narrower = n++ != widest && !is_alone && random_(name).chance(0.3) &&
                            contract_.supports.allows("descale", "tensor");
      const double nominal = of_q ? values_.descale(s_.dtype) : values_.kv_descale();
      const bool is_narrow = of_q ? is_fp8(s_.dtype) : s_.has_narrow_kv();
      add_scoped(name, DType::f32,
                 !is_narrow && !s_.wide_descale ? Scope::none
                 : narrower                     ? std::min(s_.descale, Scope::tensor)
                                                : s_.descale,
                 s_.kv_heads, [nominal](KeyedRandom random, int64_t /*head*/) {
                   return nominal * random.uniform(0.6, 1.4);
                 });
    }
  }

  void add_slopes_and_sinks() {
    add_scoped("alibi_slopes", s_.alibi_dtype, s_.alibi, s_.heads(),
               [](KeyedRandom random, int64_t /*head*/) { return std::exp2(random.uniform(-9, -1)); });
    add_scoped("sinks", s_.sink_dtype, s_.sinks ? Scope::head : Scope::none, s_.heads(),
               [&](KeyedRandom /*random*/, int64_t head) { return values_.sink(head); });
  }

  // `head` is -1 for a row that serves all heads.
  KeyedRandom pattern_random(const char* label, const RequestSpec& request, int64_t head) const {
    const KeyedRandom random = random_(label)[s_.shared_pattern ? 0 : request.id];
    return head < 0 ? random : random("head")[head];
  }

  void fill_mask_row(Mask mask, KeyedRandom of_request, const RequestSpec& request, int64_t i,
                     std::byte* row) const {
    const KeyedRandom random = of_request[request.queries - i];
    const KeyedRandom columns = pattern_random("column", request, -1);
    const int64_t prefix = request.keys - request.queries;
    const auto on = static_cast<std::byte>(
        s_.mask_dtype == DType::boolean || random("code").chance(0.9) ? 1 : 1 + random("value").below(255));
    const int64_t block = int64_t{16} << random_("block").below(3);
    const bool is_padded = mask == Mask::padded || mask == Mask::padded_causal;
    const bool blank = mask != Mask::tree && !is_padded && random("blank").chance(0.05);
    const auto padding =
        static_cast<int64_t>(of_request("padding").uniform(0, 0.8) * static_cast<double>(request.keys));
    const int64_t first = of_request("left").chance(0.5) ? padding : 0;
    for (int64_t j = 0; j < request.keys; ++j) {
      bool visible = j < prefix;
      if (mask == Mask::random) visible = random[j].chance(0.6) && !columns[j].chance(0.1);
      if (mask == Mask::blocks) visible = random[j / block].chance(0.5);
      if (is_padded)
        visible =
            j >= first && j < first + request.keys - padding && (mask == Mask::padded || j <= prefix + i);
      row[j] = visible && !blank ? on : std::byte{0};
    }
    for (int64_t node = i; mask == Mask::tree && node >= 0 && prefix + node >= 0;
         node = values_.parent(request, node)) {
      row[prefix + node] = on;
    }
    if (s_.keep_own_key && prefix + i >= 0) row[prefix + i] = on;
  }

  int64_t mask_stride(const RequestSpec& request) const { return std::max(s_.mask_stride, request.keys); }

  int64_t pairs() const {
    int64_t count = 0;
    for (const RequestSpec& request : s_.requests) count += request.queries * mask_stride(request);
    return count;
  }

  // Calls visit(request, head, i, first) for each query's entries in each row of a mask or a bias.
  template <class Visit>
  void for_queries(const Tensor& rows, bool by_head, Visit visit) const {
    for (int64_t row = 0; row < rows.shape[0]; ++row) {
      int64_t pair = 0;
      for (const RequestSpec& request : s_.requests) {
        for (int64_t i = 0; i < request.queries; ++i, pair += mask_stride(request))
          visit(request, by_head ? row : -1, i, rows.at(row, pair));
      }
    }
  }

  void add_mask() {
    // Between the rows, a mask's poison is an entry that shows a key which is not there.
    const bool is_poisoned = s_.placement.poison_for("custom_mask", contract_) != Poison::stale;
    const Tensor mask =
        Tensor::full(s_.mask_dtype, {s_.head_mask ? s_.heads() : 1, pairs()}, is_poisoned ? 1 : 0);
    for_queries(mask, s_.head_mask,
                [&](const RequestSpec& request, int64_t head, int64_t i, std::byte* first) {
                  fill_mask_row(s_.mask, pattern_random("mask", request, head), request, i, first);
                });
    case_.inputs["custom_mask"] = s_.head_mask ? mask : mask.reshaped({pairs()});
  }

  void add_bias() {
    const DType dtype = dtype_named(kBiasTypeNames[static_cast<size_t>(s_.bias)]);
    const double hiding =
        std::isinf(s_.hiding_bias) ? s_.hiding_bias : std::max(s_.hiding_bias, -largest(format_of(dtype)));
    const Tensor bias = add("bias", dtype, {s_.head_bias ? s_.heads() : 1, pairs()});
    std::vector<std::byte> kept;
    for_queries(
        bias, s_.head_bias, [&](const RequestSpec& request, int64_t head, int64_t i, std::byte* first) {
          kept.assign(request.keys, std::byte{1});
          if (s_.bias_mask != Mask::none)
            fill_mask_row(s_.bias_mask, pattern_random("hidden", request, head), request, i, kept.data());
          const KeyedRandom random = pattern_random("bias", request, head)[request.queries - i];
          for (int64_t j = 0; j < request.keys; ++j) {
            const double weighing = s_.bias_spread > 0 ? s_.bias_spread * random[j].normal() : 0;
            bias.write(first + j * size_of(dtype), kept[j] == std::byte{0} ? hiding : weighing);
          }
        });
  }

  // A node's position is the length of the prefix plus its depth in the tree.
  void add_positions() {
    const Tensor positions = add("positions", index_type("positions"), {first_tokens_.back() + s_.padding});
    for (int64_t b = 0; b < batch_; ++b) {
      const RequestSpec& request = s_.requests[b];
      for (int64_t i = 0; i < request.queries; ++i) {
        const int64_t parent = values_.parent(request, i);
        const int64_t position =
            parent < 0 ? request.keys - request.queries : positions.integer(first_tokens_[b] + parent) + 1;
        positions.write(positions.at(first_tokens_[b] + i), static_cast<double>(position));
      }
    }
  }

  void add_chosen() {
    const int64_t lists = s_.chosen_heads == ChosenHeads::shared ? 1 : s_.kv_heads;
    const Tensor chosen =
        add("chosen", index_type("chosen"), {first_tokens_.back() + s_.padding, lists, s_.chosen_count});
    for (int64_t b = 0; b < batch_; ++b) {
      for (int64_t n = 0; n < s_.requests[b].queries * lists; ++n) {
        const std::vector<int64_t> entries = chosen_list(s_, s_.requests[b], n / lists, n % lists);
        chosen.select(0, first_tokens_[b] + n / lists)
            .select(0, n % lists)
            .copy_from(Tensor::of(chosen.dtype, entries));
      }
    }
  }

  void add_spans() {
    std::vector<int64_t> ends;
    for (const RequestSpec& request : s_.requests) {
      for (const auto [first, last] : spans_of(s_, request)) ends.insert(ends.end(), {first, last});
    }
    case_.inputs["spans"] = Tensor::of(index_type("spans"), ends).reshaped({batch_, span_count(s_), 2});
  }

  // Seen keys come last, since one request may see a key in a shared page that another does not.
  void fill_cache(const KvCache& cache, const std::vector<Request>& requests, MakeRow seen,
                  MakeRow masked) const {
    const auto is_poisoned = [&](const KvTensor& part) {
      return s_.placement.poison_for(part.given.name, contract_) != Poison::stale;
    };
    const bool takes_poison = is_poisoned(cache.codes) && (!cache.scales || is_poisoned(*cache.scales));
    const int64_t page_keys = s_.form == KeyForm::ragged ? 0 : s_.page_keys();
    for (const Request& request : requests) {
      const int64_t first = takes_poison ? poisonable_keys(request, page_keys, contract_) : 0;
      fill_keys(cache, request, first, /*seen=*/false, s_.placement.poison == Poison::stale ? seen : masked);
    }
    for (const Request& request : requests) fill_keys(cache, request, 0, /*seen=*/true, seen);
  }

  // Those from `first` on that some query sees, or else those that none does.
  void fill_keys(const KvCache& cache, const Request& request, int64_t first, bool seen, MakeRow make) const {
    constexpr int64_t kKeysPerTask = 1024;
    const double descale = values_.kv_descale();
    const KeyedRandom scales = random_(cache.codes.given.name);
    parallel_for(ceil_div(request.keys - first, kKeysPerTask), [&](int64_t task) {
      std::vector<double> row(cache.width());
      const int64_t begin = first + task * kKeysPerTask;
      for (int64_t j = begin; j < std::min(request.keys, begin + kKeysPerTask); ++j) {
        const bool alike = request.args->heads_see_alike();
        if (alike && request.is_seen(j) != seen) continue;
        const Slot slot = request.args->paging.locate(request.index, j);
        for (int64_t head = 0; head < s_.kv_heads; ++head) {
          if (!alike && request.is_seen(j, head) != seen) continue;
          (values_.*make)(s_.requests[request.index], j, head, row);
          for (double& value : row) value /= descale;
          if (cache.scales) {
            store_with_scales(s_, cache, slot, head, row, scales[j][head]);
          } else {
            cache.codes.write(slot, head, row.data());
          }
        }
      }
    });
  }

  const AttentionSpec& s_;
  const Contract& contract_;
  AttentionValues values_;
  KeyedRandom random_;
  int64_t batch_;
  std::vector<int64_t> first_tokens_;
  Case case_;
};

}  // namespace

Case AttentionSpec::build(const Contract& contract) const { return CaseBuilder(*this, contract).build(); }

}  // namespace attncheck
