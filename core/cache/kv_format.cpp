#include "core/cache/kv_format.h"

#include <algorithm>

#include "core/error.h"
#include "core/limits.h"
#include "core/microscaling.h"

namespace attncheck {
namespace {

constexpr int64_t kSwizzle = 4;  // tokens whose scales are interleaved

template <class Enum>
Enum read_enum(Arguments& in, const std::string& name, const Names& names) {
  return static_cast<Enum>(std::ranges::find(names, in.choice(name, names[0], names)) - names.begin());
}

const std::string& format_name(const KvForm& form) {
  return kKvFormatNames[static_cast<size_t>(form.format)];
}
const std::string& layout_name(const KvForm& form) {
  return kKvLayoutNames[static_cast<size_t>(form.layout)];
}

// An axis of `whole` / `divisor` entries, which is unknown if the whole is.
Axis part_of(const char* name, const Axis& whole, int64_t divisor) {
  return {name, whole.size < 0 ? -1 : whole.size / divisor};
}

// `sizes` is [pages,P,Hk,width], here and below.
Axes cache_axes(const KvForm& form, KvPart part, DType dtype, const Axes& sizes) {
  const auto [pages, page_size, heads, width] = std::tie(sizes[0], sizes[1], sizes[2], sizes[3]);
  const bool keys = part == KvPart::keys;
  if (form.has_stripes()) {
    const Axis stripe{"X", stripe_of(dtype)};
    if (keys) return {pages, heads, part_of("D/X", width, stripe.size), page_size, stripe};
    if (form.layout == KvLayout::striped) return {pages, heads, width, page_size};
    return {pages, heads, part_of("P/X", page_size, stripe.size), width, stripe};
  }
  Axes axes = sizes;
  if (form.format == KvFormat::nvfp4) axes[3] = part_of(keys ? "D/2" : "Dv/2", width, 2);
  if (form.layout == KvLayout::hnd) std::swap(axes[1], axes[2]);
  return axes;
}

Axes scale_axes(const KvForm& form, const Axes& sizes) {
  Axes axes(sizes.begin(), sizes.end() - 1);
  if (form.format != KvFormat::token) axes.push_back(part_of("blocks", sizes[3], form.block(sizes[3].size)));
  if (form.layout == KvLayout::hnd) std::swap(axes[1], axes[2]);
  return axes;
}

Axes nameless_axes(const Shape& shape) {
  Axes axes;
  for (const int64_t size : shape) axes.push_back({"", size});
  return axes;
}

Shape sizes_of(const Axes& axes) {
  Shape shape;
  for (const Axis& axis : axes) shape.push_back(axis.size);
  return shape;
}

// Rejects a known size that the form cannot cut into whole blocks or stripes.
void expect_whole_units(const KvForm& form, KvPart part, DType dtype, const Axes& sizes) {
  const auto expect = [](const Axis& axis, int64_t unit, const std::string& who) {
    if (axis.size > 0 && axis.size % unit != 0)
      reject("{} is {}, but {} needs a multiple of {}", axis.name, axis.size, who, unit);
  };
  const int64_t block = form.block(sizes[3].size);
  if (form.has_scales()) expect(sizes[3], block, fmt::format("kv_format \"{}\"", format_name(form)));
  if (form.has_stripes()) {
    const std::string who = fmt::format("layout \"{}\" in {}", layout_name(form), name_of(dtype));
    if (part == KvPart::keys) expect(sizes[3], stripe_of(dtype), who);
    if (form.layout == KvLayout::shuffled) expect(sizes[1], stripe_of(dtype), who);
  }
  if (form.swizzle_v && part == KvPart::values) {
    expect(sizes[1], kSwizzle, "swizzle_v");
    expect(sizes[3], kSwizzle * block, "swizzle_v");
  }
}

Tensor any_shape(const Arguments& in, const std::string& name, const DTypes& dtypes, const KvForm& form,
                 KvPart part, const Axes& sizes) {
  Axes axes = cache_axes(form, part, dtypes[0], sizes);
  for (Axis& axis : axes) axis.size = -1;
  return in.tensor(name, dtypes, axes);
}

KvCache read_kv_cache(const Arguments& in, const KvForm& form, KvPart part, const DTypes& code_types,
                      const DTypes& scale_types, Axes sizes) {
  const std::string letter = part == KvPart::keys ? "k" : "v";
  const std::string scales = letter + "_scale_cache";
  if (!form.has_scales() && in.has(scales))
    reject(R"('{}' needs a kv_format: "token", "q8_0" or "nvfp4")", scales);
  // What a form needs of the sizes depends on the type, and is a clearer complaint than a wrong shape.
  const Tensor codes = form.is_simple() ? in.tensor(letter + "_cache", code_types,
                                                    cache_axes(form, part, code_types[0], sizes))
                                        : any_shape(in, letter + "_cache", code_types, form, part, sizes);
  expect_whole_units(form, part, codes.dtype, sizes);
  expect_shape(codes, cache_axes(form, part, codes.dtype, sizes));
  KvCache bare = KvCache::of(form, part, codes, std::nullopt);
  sizes[0].size = bare.pages();
  sizes[1].size = bare.page_size();
  sizes[2].size = bare.heads();
  sizes[3].size = bare.width();
  expect_size("the head size of " + codes.name, bare.width(), 1, limits::kHeadDim);
  expect_size("the page size", bare.page_size(), 1, limits::kTokens);
  expect_whole_units(form, part, codes.dtype, sizes);
  if (!form.has_scales()) return bare;
  return KvCache::of(form, part, codes, in.tensor(scales, scale_types, scale_axes(form, sizes)));
}

}  // namespace

KvForm KvForm::read(Arguments& in, const Params& params) {
  KvForm form;
  form.layout = read_enum<KvLayout>(in, "layout", kKvLayoutNames);
  if (params.contains("kv_format")) form.format = read_enum<KvFormat>(in, "kv_format", kKvFormatNames);
  form.swizzle_v = params.contains("swizzle_v") && in.flag("swizzle_v", false);
  if (form.has_scales() && form.has_stripes())
    reject(R"(layout "{}" is for plain caches, but kv_format is "{}")", layout_name(form), format_name(form));
  if (form.swizzle_v && form.format != KvFormat::nvfp4)
    reject(R"(swizzle_v is for kv_format "nvfp4", but that is "{}")", format_name(form));
  return form;
}

DTypes KvForm::code_types() const {
  if (format == KvFormat::token) return {DType::i8, DType::e4m3fn, DType::e4m3fnuz};
  return {format == KvFormat::q8_0 ? DType::i8 : DType::u8};
}

DTypes KvForm::scale_types() const {
  if (format == KvFormat::q8_0) return {DType::f16, DType::f32};
  return {format == KvFormat::nvfp4 ? DType::e4m3fn : DType::f32};
}

Shape KvForm::cache_shape(KvPart part, DType dtype, const Shape& sizes) const {
  return sizes_of(cache_axes(*this, part, dtype, nameless_axes(sizes)));
}

Shape KvForm::scale_shape(const Shape& sizes) const {
  return sizes_of(scale_axes(*this, nameless_axes(sizes)));
}

KvTensor::KvTensor(Tensor tensor, KvLayout layout, KvPart part, bool swizzled)
    : given(std::move(tensor)), layout_(layout), part_(part), swizzled_(swizzled) {
  const Tensor t = given.rank() == 3 ? given.unsqueezed(3) : given;  // a scale for each token and head
  const auto whole = [&](size_t axis) {
    return SplitAxis{t.shape[axis], std::max<int64_t>(t.shape[axis], 1), t.strides[axis], 0};
  };
  const auto split = [&](size_t outer, size_t inner) {
    return SplitAxis{t.shape[outer] * t.shape[inner], t.shape[inner], t.strides[inner], t.strides[outer]};
  };
  const size_t head_axis = layout == KvLayout::nhd ? 2 : 1;
  page_stride = t.strides[0];
  head_stride = t.strides[head_axis];
  heads = t.shape[head_axis];
  if (layout == KvLayout::nhd || layout == KvLayout::hnd) {
    token = whole(3 - head_axis);
    column = whole(3);
  } else if (part == KvPart::keys) {
    token = whole(3);
    column = split(2, 4);
  } else if (layout == KvLayout::striped) {
    token = whole(3);
    column = whole(2);
  } else {
    token = split(2, 4);
    column = whole(3);
  }
  if (swizzled) {
    // With n = 4m blocks, place 4n*(i/4) + 4c + i%4 is in row 4*(i/4) + c/m and column 4*(c%m) + i%4.
    const int64_t row_stride = token.stride;
    token = {token.size, kSwizzle, column.stride, kSwizzle * row_stride};
    column = {column.size, column.size / kSwizzle, kSwizzle * column.stride, row_stride};
  }
  run_ = {given.dtype, {column.run}, {column.stride}, nullptr, {}, {}};
}

Shape KvTensor::index_in_given(Slot slot, int64_t head, int64_t c) const {
  Tensor compact = given;
  compact.strides = compact_strides(given.shape);
  return unravel(KvTensor(compact, layout_, part_, swizzled_).offset(slot, head, c), given.shape);
}

void KvTensor::read(Slot slot, int64_t head, double* values) const {
  const std::byte* first = at(slot, head);
  for (int64_t c = 0; c < column.size; c += column.run, first += column.run_stride * size_of(given.dtype))
    run_.read_row(first, values + c);
}

void KvTensor::write(Slot slot, int64_t head, const double* values) const {
  for (int64_t c = 0; c < column.size; c += column.run) run_.write_row(at(slot, head, c), values + c);
}

int64_t KvTensor::first_non_finite(Slot slot, int64_t head) const {
  for (int64_t c = 0; is_real(given.dtype) && c < column.size; c += column.run) {
    if (const int64_t found = run_.first_non_finite(at(slot, head, c)); found >= 0) return c + found;
  }
  return -1;
}

KvCache KvCache::of(const KvForm& form, KvPart part, const Tensor& codes,
                    const std::optional<Tensor>& scales) {
  KvCache cache{form, {codes, form.layout, part}, std::nullopt};
  if (scales) cache.scales.emplace(*scales, form.layout, part, form.swizzle_v && part == KvPart::values);
  return cache;
}

Tensor KvCache::view() const {
  Tensor whole = codes.given;
  whole.shape = {pages(), page_size(), heads(), width()};
  whole.strides = {codes.page_stride, codes.token.stride, codes.head_stride, codes.column.stride};
  if (form.format == KvFormat::nvfp4 || codes.token.is_split() || codes.column.is_split())
    whole.strides = {0, 0, 0, 0};
  return whole;
}

void KvCache::read_codes(Slot slot, int64_t head, double* values) const {
  const std::byte* first = codes.at(slot, head);
  if (codes.given.dtype == DType::i8 && codes.column.stride == 1) {  // a loop that the compiler vectorizes
    std::copy_n(reinterpret_cast<const int8_t*>(first), codes.column.size, values);
    return;
  }
  if (form.format != KvFormat::nvfp4) return codes.read(slot, head, values);
  static const auto pairs = [] {
    std::array<std::array<double, 2>, 256> table{};
    for (size_t bits = 0; bits < table.size(); ++bits) {
      const auto byte = static_cast<std::byte>(bits);
      table[bits] = {e2m1::decode(e2m1::code_at(&byte, 0)), e2m1::decode(e2m1::code_at(&byte, 1))};
    }
    return table;
  }();
  for (int64_t c = 0; c < codes.column.size; ++c)
    std::ranges::copy(pairs[std::to_integer<size_t>(first[c * codes.column.stride])], values + 2 * c);
}

void KvCache::write_codes(Slot slot, int64_t head, const double* values) const {
  if (form.format != KvFormat::nvfp4) return codes.write(slot, head, values);
  for (int64_t d = 0; d < width(); ++d)
    e2m1::set_code(codes.at(slot, head, d / 2), d % 2, e2m1::encode(values[d]));
}

void KvCache::decode(Slot slot, int64_t head, double* numbers) const {
  read_codes(slot, head, numbers);
  if (!scales) return;
  std::array<double, limits::kHeadDim / 16>
      factors;  // no block is under 16 numbers, unless it is the only one
  scales->read(slot, head, factors.data());
  const int64_t size = block();
  for (int64_t c = 0; c < scales->column.size; ++c) {
    const double factor = factors[c];
    for (int64_t d = c * size; d < (c + 1) * size; ++d) numbers[d] *= factor;
  }
}

KvCaches KvCaches::read(const Arguments& in, const KvForm& form, const DTypes& plain_types, int64_t heads,
                        int64_t head_dim, int64_t head_dim_v) {
  const KvCache k = read_kv_cache(in, form, KvPart::keys, form.has_scales() ? form.code_types() : plain_types,
                                  form.scale_types(), {{"pages"}, {"P"}, {"Hk", heads}, {"D", head_dim}});
  return {k,
          read_kv_cache(in, form, KvPart::values, {k.codes.given.dtype},
                        k.scales ? DTypes{k.scales->given.dtype} : DTypes{},
                        {{"pages", k.pages()}, {"P", k.page_size()}, {"Hk", k.heads()}, {"Dv", head_dim_v}})};
}

}  // namespace attncheck
