#include "harness/generate/batch_spec.h"

#include <algorithm>

#include "core/copied_rows.h"
#include "core/error.h"
#include "core/limits.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

bool is_crowded(const DrawContext& context) { return is_due(context, 20, 3); }
bool is_long(const DrawContext& context) { return is_due(context, 20, 9); }

bool is_index(const Tensor& tensor) { return tensor.dtype == DType::i32 || tensor.dtype == DType::i64; }

Tensor widened(const Tensor& indices) {
  const Tensor from = indices.reshaped({indices.numel()});
  const Tensor to = Tensor::zeros(DType::i64, from.shape);
  std::vector<double> values(from.numel());
  from.read_row(from.data, values.data());
  to.write_row(to.data, values.data());
  return to.reshaped(indices.shape);
}

int64_t propose_length(Draw& d, int64_t longest, int64_t page_size) {
  if (d.chance(0.12)) return std::min(longest, d.between(0, 1));
  if (page_size > 1 && d.chance(0.35)) {  // at the end of a page, or so near it that what is appended crosses
    const int64_t end = page_size * d.between(1, 3);
    return std::clamp<int64_t>(end + d.between(d.chance(0.5) ? -8 : -1, 1), 0, longest);
  }
  const int64_t edge = at_edge(d, {16, 32, 64, 128, 256, 512}, 2);
  if (edge <= longest && d.chance(0.5)) return edge;
  return std::min(longest, d.log_between(1, std::max<int64_t>(longest, 1)));
}

}  // namespace

SettingRows<BatchSpec, Tensor> BatchSpec::settings() {
  using S = BatchSpec;
  SettingRows<S, Tensor> rows;
  rows.add(Setting::integer("batch", 0, limits::kRequests))
      .classes(size_classes::kBatch)
      .read([](const Tensor& lengths) { return lengths.shape[0]; });
  rows.add(Setting::integer("lk", 0, limits::kTokens))
      .classes(size_classes::kKeys)
      .tile(size_classes::kKeyTile)
      .read(integers_of);
  rows.add_mixed_indices().member(&S::mixed_indices).shown();
  rows.add_index_dtype().member(&S::index_dtype).shown();
  return rows;
}

BatchSpec BatchSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  BatchSpec s;
  s.seed = d.bits();
  s.requests.resize(d.integer("batch", [&]() -> int64_t {
    if (is_empty_case(context) && d.chance(0.9))
      return 0;               // not always, in case a pinned feature needs a request
    if (is_crowded(context))  // past what one warp or one block can scan
      return d.one_of({64, 128, 256, full ? 1024 : 128}) + d.between(-1, 2);
    return d.log_between(1, is_long(context) ? 3 : full ? 256 : 9);
  }));
  for (int64_t b = 0; b < s.size(); ++b) s.requests[b].id = b;
  if (d.given().batch != nullptr) s.requests = given_requests(d);
  s.index_dtype = dtype_named(d.choice("index_dtype", {{"i32", 3}, {"i64", 1}}));
  s.mixed_indices = d.allowed().has("mixed_indices") && d.flag("mixed_indices", 0.15);
  if (s.mixed_indices) d.require_each("index_dtype", {"i32", "i64"});
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

int64_t BatchSpec::room(const DrawContext& context) const {
  const int64_t numbers = context.size == Size::full ? 1 << 24 : is_long(context) ? 1 << 18 : 1 << 15;
  return std::max<int64_t>(numbers / std::max<int64_t>(size(), 1), 1);
}

void BatchSpec::expect_fits(Draw& d, int64_t per_request) const {
  if (per_request > 1'000'000'000 / std::max<int64_t>(size(), 1)) d.rule_out("at most 1e9 numbers in a case");
}

void BatchSpec::draw_lengths(Draw& d, const DrawContext& context, const Lengths& lengths) {
  const int64_t usual = context.size == Size::full ? 131073 : is_long(context) ? 9000 : 1100;
  const int64_t most =
      std::min({usual, lengths.longest, lengths.per_token == 0 ? usual : room(context) / lengths.per_token});
  const int64_t long_one = is_long(context) ? d.between(0, size() - 1) : -1;
  expect_fits(d, lengths.per_request);
  for (int64_t b = 0; b < size() && d.conflict().empty(); ++b) {
    if (d.given().batch == nullptr) {
      requests[b].keys = d.integer(lengths.setting, [&] {
        return b == long_one ? d.between(most / 2, most) : propose_length(d, most, lengths.page_size);
      });
    }
    expect_fits(d, lengths.per_request + requests[b].keys * lengths.per_token);
  }
}

std::vector<BatchSpec> BatchSpec::shrinks() const {
  Shrinks<BatchSpec> shrinks(*this);
  shrinks.set_each(&BatchSpec::requests, fewer_requests(requests));
  shrinks.set_each(&BatchSpec::requests, shorter_requests(requests, /*keys_cover_queries=*/false));
  settings_of<BatchSpec>().shrink(shrinks);
  shrinks.part(&BatchSpec::placement);
  return shrinks.take();
}

Tensor BatchSpec::seq_lens() const {
  return Tensor::of(DType::i32, lengths_of(requests, &RequestSpec::keys));
}

Case BatchSpec::with_index_types(Case c) const {
  uint64_t turn = seed;
  for (auto& [name, tensor] : c.inputs) {
    if (is_index(tensor) && (mixed_indices ? turn++ % 2 == 0 : index_dtype == DType::i64))
      tensor = widened(tensor);
  }
  return c;
}

int64_t draw_page_size(Draw& d) {
  return d.integer("page_size", [&] { return d.one_of({1, 1, 1, 2, 3, 4, 4, 7, 8, 16, 16, 32, 64, 256}); });
}

SettingRows<CopiedRowsSpec, Tensor> CopiedRowsSpec::settings() {
  using S = CopiedRowsSpec;
  SettingRows<S, Tensor> rows;
  rows.add(Setting::integer("width", 1, kMostCopiedWidth))
      .classes({33, 257, 1025})
      .tile(size_classes::kVector)
      .read([](const Tensor& copied) { return copied.shape[1]; });
  rows.add(Setting::choice("dtype", names_of(kCopiedTypes)))
      .member(&S::dtype)
      .read(&Tensor::dtype)
      .shrinks_to("bf16");
  return rows;
}

CopiedRowsSpec CopiedRowsSpec::draw(Draw& d, int64_t widest) {
  Draw::Weighted types;
  for (const DType type : kCopiedTypes) types.emplace_back(name_of(type), size_of(type) == 2 ? 2 : 1);
  return {dtype_named(d.choice("dtype", types)), d.integer("width", [&] {
            const int64_t real = d.one_of({8, 16, 64, 128, 256, 576, 656, 1024, 2048, 7168});
            return real <= widest && d.chance(0.7) ? real
                                                   : d.log_between(1, std::clamp<int64_t>(widest, 1, 140));
          })};
}

std::vector<CopiedRowsSpec> CopiedRowsSpec::shrinks() const {
  Shrinks<CopiedRowsSpec> shrinks(*this);
  shrinks.lower_to(&CopiedRowsSpec::width, {8, 64, 128});
  shrinks.lower(&CopiedRowsSpec::width, 1);
  settings_of<CopiedRowsSpec>().shrink(shrinks);
  return shrinks.take();
}

void CopiedRowsSpec::fill(const Tensor& rows, int64_t row, KeyedRandom random) const {
  std::vector<double> values(width);
  for (int64_t i = 0; i < width; ++i)
    values[i] = dtype == DType::u8 ? static_cast<double>(random[i].below(256)) : random[i].normal();
  rows.write_row(rows.at(row), values.data());
}

CaseInfo describe_batch(const Tensor& lengths, std::vector<Names> far) {
  constexpr int64_t kShown = 6;
  const int64_t batch = lengths.shape[0];
  CaseInfo info{.summary = count_of(batch, "request"), .far = std::move(far), .most_far_rows = 4096};
  for (int64_t b = 0; b < std::min(batch, kShown); ++b)
    info.summary += fmt::format("{} {}", b == 0 ? " of length" : ",", lengths.integer(b));
  if (batch > kShown) info.summary += ", ...";
  return info;
}

}  // namespace attncheck
