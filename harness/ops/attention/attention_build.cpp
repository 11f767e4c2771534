// Turns a spec of attention into tensors.
#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/parallel.h"
#include "harness/generate/pages.h"
#include "harness/ops/attention/attention_values.h"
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
    if (s_.positions) add_positions();

    const AttentionArgs args = AttentionArgs::read(case_.inputs, case_.params);
    const std::vector<Request> requests = requests_of(args);
    fill_cache(args.k, requests, &AttentionValues::key, &AttentionValues::key);
    fill_cache(args.v, requests, &AttentionValues::value, &AttentionValues::masked_value);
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
                    {"layout", s_.heads_first ? "HND" : "NHD"},
                    {"out_dtype", name_of(s_.out_dtype)}};
    settings_of<AttentionSpec>().add_params(s_, case_.params);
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
    const int64_t pages = table.pages();
    for (const auto& [name, width] : {std::pair{"k_cache", s_.head_dim}, {"v_cache", s_.head_dim_v}}) {
      add(name, s_.kv_dtype,
          s_.heads_first ? Shape{pages, s_.kv_heads, s_.page_keys(), width}
                         : Shape{pages, s_.page_keys(), s_.kv_heads, width});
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
    for (const auto& [name, dtype] :
         {std::pair{"k_descale", s_.kv_dtype}, {"v_descale", s_.kv_dtype}, {"q_descale", s_.dtype}}) {
      const bool narrower =
          n++ != widest && random_(name).chance(0.3) && contract_.supports.allows("descale", "tensor");
      const double nominal = values_.descale(dtype);
      add_scoped(name, DType::f32,
                 !is_fp8(dtype) && !s_.wide_descale ? Scope::none
                 : narrower                         ? std::min(s_.descale, Scope::tensor)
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

  void fill_mask_row(const RequestSpec& request, int64_t i, std::byte* row) const {
    const KeyedRandom random = random_("mask")[request.id][request.queries - i];
    const int64_t prefix = request.keys - request.queries;
    const auto on = static_cast<std::byte>(
        s_.mask_dtype == DType::boolean || random("code").chance(0.9) ? 1 : 1 + random("value").below(255));
    const int64_t block = int64_t{16} << random_("block").below(3);
    const bool blank = s_.mask != Mask::tree && random("blank").chance(0.05);
    for (int64_t j = 0; j < request.keys; ++j) {
      bool visible = j < prefix;
      if (s_.mask == Mask::random)
        visible = random[j].chance(0.6) && !random_("column")[request.id][j].chance(0.1);
      if (s_.mask == Mask::blocks) visible = random[j / block].chance(0.5);
      row[j] = visible && !blank ? on : std::byte{0};
    }
    for (int64_t node = i; s_.mask == Mask::tree && node >= 0 && prefix + node >= 0;
         node = values_.parent(request, node)) {
      row[prefix + node] = on;
    }
    if (s_.keep_own_key && prefix + i >= 0) row[prefix + i] = on;
  }

  void add_mask() {
    std::vector<int64_t> starts{0};
    for (const RequestSpec& request : s_.requests)
      starts.push_back(starts.back() + request.queries * request.keys);
    const Tensor mask = case_.inputs["custom_mask"] = Tensor::zeros(s_.mask_dtype, {starts.back()});
    for (int64_t b = 0; b < batch_; ++b) {
      for (int64_t i = 0; i < s_.requests[b].queries; ++i)
        fill_mask_row(s_.requests[b], i, mask.at(starts[b] + i * s_.requests[b].keys));
    }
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

  // Seen keys come last, since one request may see a key in a shared page that another does not.
  void fill_cache(const Tensor& cache, const std::vector<Request>& requests, MakeRow seen,
                  MakeRow masked) const {
    const bool takes_poison = s_.placement.poison_for(cache.name, contract_) != Poison::stale;
    const int64_t page_keys = s_.form == KeyForm::ragged ? 0 : s_.page_keys();
    for (const Request& request : requests) {
      const int64_t first = takes_poison ? poisonable_keys(request, page_keys, contract_) : 0;
      fill_keys(cache, request, first, /*seen=*/false, s_.placement.poison == Poison::stale ? seen : masked);
    }
    for (const Request& request : requests) fill_keys(cache, request, 0, /*seen=*/true, seen);
  }

  // Those from `first` on that some query sees, or else those that none does.
  void fill_keys(const Tensor& cache, const Request& request, int64_t first, bool seen, MakeRow make) const {
    constexpr int64_t kKeysPerTask = 1024;
    const double descale = values_.descale(s_.kv_dtype);
    parallel_for(ceil_div(request.keys - first, kKeysPerTask), [&](int64_t task) {
      std::vector<double> row(cache.shape.back());
      const int64_t begin = first + task * kKeysPerTask;
      for (int64_t j = begin; j < std::min(request.keys, begin + kKeysPerTask); ++j) {
        if (request.is_seen(j) != seen) continue;
        const Slot slot = request.args->paging.locate(request.index, j);
        for (int64_t head = 0; head < s_.kv_heads; ++head) {
          (values_.*make)(s_.requests[request.index], j, head, row);
          for (double& value : row) value /= descale;
          cache.write_row(cache.at(slot.page, slot.offset, head), row.data());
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
