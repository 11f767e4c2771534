// The tensors of a generated case of `compress_kv`.
#include <numbers>

#include "harness/generate/shuffle.h"
#include "harness/ops/cache/compress_spec.h"
#include "harness/ops/cache/slot_spec.h"

namespace attncheck {
namespace {

class CompressCaseBuilder {
  using Family = CompressKvSpec::Family;
  static constexpr int64_t kMostRejected = 4;  // drafts past a request's last token
  static constexpr int64_t kSizedChannels = 16;

 public:
  CompressCaseBuilder(const CompressKvSpec& spec, const Contract& contract)
      : s_(spec),
        contract_(contract),
        random_(spec.seed),
        offsets_(offsets_of(spec.requests, &RequestSpec::queries)),
        tokens_(offsets_.back() + (spec.padding ? 1 + random_("padding").below(3) : 0)),
        row_(Tensor::zeros(spec.dtype, {2 * spec.width()})) {}

  Case build() {
    c_.params["ratio"] = s_.ratio;
    settings_of<CompressKvSpec>().add_params(s_, c_.params);
    c_.inputs["cu_seqlens_q"] = Tensor::of(s_.index_dtype, offsets_);
    c_.inputs["seq_lens"] = Tensor::of(s_.index_dtype, lengths_of(s_.requests, &RequestSpec::keys));
    if (s_.score_bias) add_bias();
    if (s_.norm_weight) add_norm_weight();
    if (s_.rope_dim > 0) add_cos_sin();
    add_pages();
    add_unused("x", s_.dtype, {tokens_, s_.width()});
    if (s_.scores) add_unused("scores", s_.dtype, {tokens_, s_.width()});
    const auto args = CompressKvArgs::read(c_.inputs, c_.params);
    for (int64_t b = 0; b < args.paging.batch; ++b) fill_request(args, b);
    if (s_.store != CompressKvSpec::Store::none) add_cache(args.closing_tokens());
    return c_;
  }

 private:
  Tensor add_unused(const std::string& name, DType dtype, const Shape& shape) {
    return c_.inputs[name] = s_.placement.poisoned(name, dtype, shape, contract_);
  }

  int64_t first_live(const RequestSpec& request) const {
    return first_live_token(request.cached(), s_.ratio, s_.overlap);
  }

  // From below every format's least scale up to what its codes still hold.
  double channel_size(const char* of, int64_t channel) const {
    if (s_.family != Family::wide) return 1;
    const KeyedRandom random = random_(of)[channel % s_.head_dim / kSizedChannels];
    const KeyedRandom of_block = random_(of)[-1 - channel % s_.head_dim / (4 * kSizedChannels)];
    return std::exp2(random.uniform(-3, 3)) * (of_block.chance(0.2) ? 0x1p-18 : 1);
  }

  void add_bias() {
    const Tensor bias = c_.inputs["score_bias"] = Tensor::zeros(s_.bias_dtype, {s_.ratio, s_.width()});
    std::vector<double> row(s_.width());
    for (int64_t j = 0; j < s_.ratio; ++j) {
      const KeyedRandom random = random_("bias")[j];
      for (int64_t i = 0; i < s_.width(); ++i) row[i] = random[i].normal();
      bias.write_row(bias.at(j), row.data());
    }
  }

  void add_norm_weight() {
    const Tensor weight = c_.inputs["norm_weight"] = Tensor::zeros(s_.norm_dtype, {s_.head_dim});
    for (int64_t i = 0; i < s_.head_dim; ++i)
      weight.write(weight.at(i), (1 + random_("norm")[i].normal() / 2) * channel_size("norm size", i));
  }

  // Angles are random, so that a wrong row or pair shows in every number. Only live positions have them.
  void add_cos_sin() {
    const Tensor table = add_unused("cos_sin", s_.cos_sin_dtype, {most_keys(s_.requests) + 1, s_.rope_dim});
    const int64_t pairs = s_.rope_dim / 2;
    std::vector<double> row(s_.rope_dim);
    for (const RequestSpec& request : s_.requests) {
      for (int64_t j = first_live(request); j <= request.keys; ++j) {
        const KeyedRandom random = random_("angle")[j];
        for (int64_t i = 0; i < pairs; ++i) {
          const double angle = random[i].uniform(0, 2 * std::numbers::pi);
          row[i] = std::cos(angle);
          row[pairs + i] = std::sin(angle);
        }
        table.write_row(table.at(j), row.data());
      }
    }
  }

  // Without a ring, the pages before a request's live tokens have been freed.
  void add_pages() {
    const int64_t size = s_.page_size;
    const int64_t spare = random_("spare").below(3);
    const auto first_entry = [&](const RequestSpec& r) { return s_.ring ? 0 : first_live(r) / size; };
    const auto pages_of = [&](const RequestSpec& r) {
      return s_.ring ? std::max<int64_t>(ceil_div(r.keys - first_live(r), size), 1)
                     : ceil_div(r.keys, size) - first_entry(r);
    };
    int64_t pages = spare;
    for (const RequestSpec& request : s_.requests) pages += pages_of(request);
    pages = std::max<int64_t>(pages, 1);
    const std::vector<int64_t> order = random_order(pages, random_("pages"));
    const int64_t entries = std::max<int64_t>(ceil_div(most_keys(s_.requests), size) + spare, 1);
    const Tensor table = add_unused("block_table", s_.index_dtype, {std::ssize(s_.requests), entries});
    int64_t taken = 0;
    for (int64_t b = 0; b < std::ssize(s_.requests); ++b) {
      const RequestSpec& request = s_.requests[b];
      for (int64_t e = first_entry(request); e * size < request.keys; ++e)
        table.write(table.at(b, e), static_cast<double>(order[taken + e % pages_of(request)]));
      taken += pages_of(request);
    }
    add_unused("state_cache", DType::f32, {pages, size, 2 * s_.width()});
  }

  // A token's x and then its scores, in their type.
  std::vector<double> token_values(const char* kind, const RequestSpec& request, int64_t position) const {
    const KeyedRandom random = random_(kind)[request.id][position];
    const KeyedRandom group = random_("group")[request.id][position / (2 * s_.ratio)];
    double size = std::exp2(group("size").uniform(-2, 2));
    if (s_.family == Family::tiny) size *= std::sqrt(s_.eps);
    if (s_.family == Family::wide && group("zeros").chance(0.15)) size = 0;
    const bool peaked = s_.family == Family::peaked;
    const KeyedRandom levels = random_("level");
    std::vector<double> values(2 * s_.width());
    for (int64_t i = 0; i < s_.width(); ++i) {
      values[i] = size * channel_size("size", i) * random[i].normal();
      const double level = peaked ? levels[i % s_.head_dim].uniform(-200, 200) : 0;
      if (s_.scores) values[s_.width() + i] = level + (peaked ? 12 : 1) * random[-1 - i].normal();
    }
    row_.write_row(row_.data, values.data());
    row_.read_row(row_.data, values.data());
    return values;
  }

  void fill_state(const CompressKvArgs& a, int64_t b, int64_t position, const char* kind) const {
    std::vector<double> values = token_values(kind, s_.requests[b], position);
    for (int64_t i = 0; a.score_bias && i < a.width(); ++i)
      values[a.width() + i] += a.score_bias->real(position % a.ratio, i);
    a.state_cache.write_row(a.state_row(b, position), values.data());
  }

  // Rejected drafts come first, since in a ring the live tokens may have overwritten them.
  void fill_request(const CompressKvArgs& a, int64_t b) const {
    const RequestSpec& request = s_.requests[b];
    const int64_t end = std::min(request.keys + kMostRejected, round_up(request.keys, s_.page_size));
    for (int64_t j = request.cached(); s_.rejected_drafts && j < end; ++j) fill_state(a, b, j, "rejected");
    for (int64_t j = first_live(request); j < request.cached(); ++j) fill_state(a, b, j, "token");
    for (int64_t i = 0; i < request.queries; ++i) {
      const std::vector<double> values = token_values("token", request, request.cached() + i);
      a.x.write_row(a.x.at(offsets_[b] + i), values.data());
      if (a.scores) a.scores->write_row(a.scores->at(offsets_[b] + i), values.data() + a.width());
    }
  }

  void add_cache(const std::vector<CompressKvArgs::Token>& closing) {
    const SlotSpec slots{.seed = s_.seed,
                         .tokens = std::ssize(closing),
                         .page_size = s_.cache_page_size,
                         .padding = s_.skipped_slots,
                         .scattered = random_("scattered").chance(0.5),
                         .reserved_slot = s_.reserved_slot};
    const Case stores = slots.start_case(c_.params);
    c_.params = stores.params;
    if (s_.store != CompressKvSpec::Store::bf16) c_.params["cache_format"] = s_.store_name();
    if (EntryCache::takes_pow2_scale(s_.store_name())) c_.params["pow2_scale"] = s_.pow2_scale;
    const Tensor mapping =
        add_unused("slot_mapping", s_.index_dtype, {s_.extra_rows ? offsets_.back() : tokens_});
    for (int64_t i = 0; i < slots.tokens; ++i)
      mapping.write(mapping.at(closing[i].row), stores.inputs.at("slot_mapping").real(i));
    c_.inputs["cache"] = EntryCache::zeros(s_.store_name(), slots.pages(), slots.page_size, s_.head_dim);
    slots.fill_cache(c_.inputs["cache"], s_.placement.poison_for("cache", contract_));
  }

  const CompressKvSpec& s_;
  const Contract& contract_;
  KeyedRandom random_;
  std::vector<int64_t> offsets_;
  int64_t tokens_;  // with the padding
  Tensor row_;      // rounds a token's numbers
  Case c_;
};

}  // namespace

Case CompressKvSpec::build(const Contract& contract) const {
  return CompressCaseBuilder(*this, contract).build();
}

}  // namespace attncheck
