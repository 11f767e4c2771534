#include "harness/types/placement.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"

namespace attncheck {
namespace {

constexpr int64_t kMostOffset = 4096;

// In the real types, a NaN that no arithmetic produces.
uint64_t unwritten_bits(DType dtype) {
  switch (dtype) {
    case DType::f64: return 0xfffa5a5a5a5a5a5a;
    case DType::f32: return 0xffda5a5a;
    case DType::f16: return 0xfe5a;
    case DType::bf16: return 0xffda;
    default: return is_fp8(dtype) ? format_of(dtype).nan_code() : 0xa5a5a5a5a5a5a5a5;
  }
}

bool is_nearly_all_gaps(int64_t span, const Tensor& tensor) {
  return span / 256 > tensor.numel() + (1 << 16);
}

void check_layout(const Layout& layout, const Tensor& tensor, int64_t shift) {
  if (layout.strides.size() != tensor.shape.size()) {
    reject("strides {} do not fit shape {}", to_string(layout.strides), to_string(tensor.shape));
  }
  if (tensor.numel() == 0) return;
  std::vector<std::pair<int64_t, int>> axes;
  for (int axis = 0; axis < tensor.rank(); ++axis) axes.emplace_back(layout.strides[axis], axis);
  std::sort(axes.begin(), axes.end());
  const int64_t most = limits::kTensorBytes / size_of(tensor.dtype);
  int64_t extent = 1;
  for (const auto& [stride, axis] : axes) {
    const int64_t steps = tensor.shape[axis] - 1 + (axis == 0 ? shift : 0);
    if (steps > 0 && stride < extent) reject("strides {} make elements overlap", to_string(layout.strides));
    if (stride > (most - extent) / std::max<int64_t>(steps, 1)) {
      reject("strides {} reach past the limit of {} GiB", to_string(layout.strides),
             limits::kTensorBytes >> 30);
    }
    extent += steps * stride;
  }
  // Gaps between the slices of one axis cost no memory; all others do.
  const Tensor placed{tensor.dtype, tensor.shape, layout.strides, nullptr, {}, {}};
  const int far = shift > 0 ? 0 : far_axis(placed);
  const int64_t row = tensor.rank() == 0 ? 1 : placed.select(far, 0).span();
  const int64_t filled = tensor.rank() == 0 || layout.strides[far] < row ? extent : row * tensor.shape[far];
  if (is_nearly_all_gaps(filled, tensor))
    reject("only one axis may have a far stride, but strides are {}", to_string(layout.strides));
}

}  // namespace

int far_axis(const Tensor& placed) {
  if (placed.numel() == 0 || !is_nearly_all_gaps(placed.span(), placed)) return 0;
  int outermost = 0;
  for (int axis = 1; axis < placed.rank(); ++axis) {
    if (placed.shape[axis] > 1 &&
        (placed.shape[outermost] == 1 || placed.strides[axis] > placed.strides[outermost]))
      outermost = axis;
  }
  return outermost;
}

double poison_value(DType dtype, Poison poison) {
  if (!is_real(dtype)) return poison == Poison::nan ? -1 : poison == Poison::huge ? 0x7b7b7b7b : 0;
  if (poison == Poison::nan) return kNaN;
  if (poison == Poison::stale) return 3;
  return std::min(largest(format_of(dtype)), 0x1p40);  // huge, yet its products with real values fit in fp32
}

void fill_unwritten(const Tensor& output) {
  const uint64_t bits = unwritten_bits(output.dtype);
  fill_pattern(output.data, output.bytes(), &bits, size_of(output.dtype));
}

bool is_unwritten(const std::byte* element, DType dtype) {
  const uint64_t bits = unwritten_bits(dtype);
  return std::memcmp(element, &bits, size_of(dtype)) == 0;
}

Placement Placement::parse(std::string_view text) {
  Placement placement;
  if (text.empty()) return placement;
  const Json json = parse_json_object(text, "placement");
  expect_fields(json, "placement", {"tensors", "far_pages", "poison", "calls", "seed"});
  const Json tensors = json.value("tensors", Json::object());
  expect_object(tensors, "placement.tensors");
  for (const auto& item : tensors.items()) {
    const std::string what = "the placement of " + item.key().substr(0, 80);
    expect_fields(item.value(), what, {"strides", "offset"});
    placement.layouts[item.key()] = {
        json_sizes(field(item.value(), "strides", what), "strides"),
        json_integer(item.value().value("offset", Json(0)), "offset", 0, kMostOffset)};
  }
  if (json.contains("far_pages")) {
    const Json& far = json["far_pages"];
    expect_fields(far, "far_pages", {"caches", "tables", "first", "shift", "slots", "page_size"});
    placement.far_pages = {json_names(field(far, "caches", "far_pages"), "caches"),
                           json_names(field(far, "tables", "far_pages"), "tables"),
                           json_integer(field(far, "first", "far_pages"), "first", 0, INT32_MAX),
                           json_integer(field(far, "shift", "far_pages"), "shift", 0, INT32_MAX),
                           json_names(far.value("slots", Json::array()), "slots"),
                           json_integer(far.value("page_size", Json(1)), "page_size", 1, INT32_MAX)};
  }
  placement.poison =
      enum_named<Poison>("poison", json_text(json.value("poison", Json("nan")), "poison"), kPoisonNames);
  placement.calls =
      enum_named<Calls>("calls", json_text(json.value("calls", Json("once")), "calls"), kCallsNames);
  placement.seed = json_integer(json.value("seed", Json(0)), "seed", 0, INT64_MAX);
  return placement;
}

std::string Placement::to_json() const {
  Json json = {
      {"tensors", Json::object()}, {"poison", name_of(poison)}, {"calls", name_of(calls)}, {"seed", seed}};
  for (const auto& [name, layout] : layouts)
    json["tensors"][name] = {{"strides", layout.strides}, {"offset", layout.offset}};
  if (far_pages) {
    json["far_pages"] = {{"caches", far_pages->caches},
                         {"tables", far_pages->tables},
                         {"first", far_pages->first},
                         {"shift", far_pages->shift}};
    if (!far_pages->slots.empty())
      json["far_pages"].update({{"slots", far_pages->slots}, {"page_size", far_pages->page_size}});
  }
  return to_text(json);
}

void Placement::check(const Tensors& tensors) const {
  Names names;
  for (const auto& tensor : tensors) names.push_back(tensor.first);
  for (const auto& layout : layouts) expect_known("tensor in the placement", layout.first, names);
  if (far_pages &&
      tensors.at(far_pages->caches.at(0)).shape[0] > INT32_MAX / far_pages->page_size - far_pages->shift) {
    reject("far_pages moves {} past 2^31", far_pages->slots.empty() ? "pages" : "slots");
  }
  for (const auto& entry : tensors) {
    in_context("the placement of " + entry.first, [&] {
      check_layout(layout_of(entry.first, entry.second), entry.second, shift_of(entry.first));
    });
  }
}

Layout Placement::layout_of(const std::string& name, const Tensor& tensor) const {
  const auto found = layouts.find(name);
  return found == layouts.end() ? Layout{compact_strides(tensor.shape), 0} : found->second;
}

int64_t Placement::shift_of(const std::string& name) const {
  return far_pages && contains(far_pages->caches, name) ? far_pages->shift : 0;
}

int64_t Placement::reach(const std::string& name, const Tensor& tensor) const {
  const Layout layout = layout_of(name, tensor);
  Tensor placed{tensor.dtype, tensor.shape, layout.strides, nullptr, {}, {}};
  if (placed.rank() > 0 && placed.numel() > 0) placed.shape[0] += shift_of(name);
  return layout.offset + placed.span();
}

}  // namespace attncheck
