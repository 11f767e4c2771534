#include "harness/generate/placement_spec.h"

#include <array>
#include <numeric>

#include "core/keyed_random.h"
#include "harness/generate/draw.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

// Axes in a random order, with gaps after some. Unless `permutable`, the last axis stays contiguous.
Layout strided_layout(const Shape& shape, int64_t alignment, bool permutable, KeyedRandom random) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> order(rank);  // outermost first
  std::iota(order.begin(), order.end(), 0);
  const int movable = permutable ? rank : rank - 1;
  if (movable > 1 && random("swap").chance(0.4)) {
    const auto first = random("which").below(movable - 1);
    std::swap(order[first], order[first + 1]);
  }
  Layout layout{Shape(rank), alignment * random("offset").below(4)};
  int64_t stride = 1;
  for (int i = rank - 1; i >= 0; --i) {
    layout.strides[order[i]] = stride;
    stride = round_up(stride * std::max<int64_t>(shape[order[i]], 1), alignment);
    const KeyedRandom gap = random("gap")[i];
    if (gap("some").chance(0.5)) stride += alignment * (1 + gap.below(3));
    if (i == 1 && gap("fused").chance(0.2)) stride *= 3;  // a slice of a fused QKV tensor
  }
  return layout;
}

Layout aligned_layout(Shape shape, int64_t alignment) {
  shape.back() = round_up(shape.back(), alignment);
  return {compact_strides(shape), 0};
}

void move_pages_far(Placement& placement, const Tensors& tensors, const CaseInfo& info, int64_t far,
                    int64_t alignment, KeyedRandom random) {
  int64_t least_stride = INT64_MAX;
  int64_t most_stride = 0;
  for (const std::string& name : info.caches) {
    Layout layout = placement.layout_of(name, tensors.at(name));
    Tensor page = tensors.at(name).slice(0, 0, 1);
    page.strides = layout.strides;
    if (layout.strides[0] < page.span())
      layout = aligned_layout(page.shape, alignment);  // pages must be outermost
    least_stride = std::min(least_stride, layout.strides[0]);
    most_stride = std::max(most_stride, layout.strides[0]);
    placement.layouts[name] = layout;
  }
  // Every cache passes `far`, unless that would take another to more than twice it.
  const int64_t stride = most_stride > 2 * least_stride ? most_stride : least_stride;
  const int64_t pages = tensors.at(info.caches[0]).shape[0];
  const int64_t shift = std::min<int64_t>(ceil_div(far, stride), INT32_MAX / info.page_size - pages);
  const int64_t first = std::max(random.below(pages / 2 + 1), info.fixed_pages);
  placement.far_pages = {info.caches, info.tables, first, shift, info.slots, info.page_size};
}

// The later half of the slices of `axis` lie past element `far`.
Layout far_layout(Shape shape, int axis, int64_t far, int64_t alignment) {
  std::swap(shape[0], shape[axis]);
  Layout layout = aligned_layout(shape, alignment);
  layout.strides[0] = std::max(layout.strides[0], round_up(ceil_div(far, (shape[0] + 1) / 2), 256));
  std::swap(layout.strides[0], layout.strides[axis]);
  return layout;
}

// False if the case has no caches, or if they have one page or too many.
bool spread_pages(Placement& placement, const Tensors& tensors, const CaseInfo& info, FarStride stride,
                  int64_t alignment) {
  constexpr int64_t kMostPages =
      2048;  // each has its own guard bands, which take about 20 KiB with their copy
  const int axis = info.sharded_caches.empty() ? 0 : 1;
  const Names& caches = axis == 0 ? info.caches : info.sharded_caches;
  const int64_t pages = caches.empty() ? 0 : tensors.at(caches[0]).shape[axis];
  if (pages < 2 || pages > kMostPages) return false;
  for (const std::string& name : caches) {
    const Tensor& cache = tensors.at(name);
    const int64_t far = stride.offset / (stride.in_bytes ? size_of(cache.dtype) : 1);
    placement.layouts[name] = far_layout(cache.shape, axis, far, alignment);
  }
  return true;
}

// A kernel may choose 32-bit offsets by one of these limits, and then wrap at a lower one. So each has cases
// that pass it and stay below twice it. The largest wraps every kind of offset, and is drawn most.
FarStride draw_far_stride(const Draw& draw, const DrawContext& context) {
  constexpr int64_t kSigned = int64_t{1} << 31;
  constexpr FarStride kLargest{2 * kSigned, false};
  constexpr std::array<FarStride, 6> kTurns{kLargest, {kSigned, true}, kLargest, {2 * kSigned, true},
                                            kLargest, {kSigned, false}};
  const AllowedSettings& allowed = draw.allowed();
  const bool always_far = !allowed.allows("far_offsets", false);
  const int64_t period = always_far ? 4 : 16;
  if (!is_due(context, period, 9 % period) || !allowed.allows("far_offsets", true) ||
      !allowed.allows("strided", true))
    return {};
  const FarStride stride = kTurns.at(context.index / period % kTurns.size());
  return {stride.offset, stride.in_bytes && !always_far};  // the setting counts elements
}

// False if none of the tensors has a second row.
bool move_rows_far(Placement& placement, const Tensors& tensors, const Names& names, int64_t far,
                   int64_t alignment) {
  bool moved = false;
  for (const std::string& name : names) {
    const Tensor& tensor = tensors.at(name);
    if (tensor.shape[0] < 2 || tensor.numel() == 0) continue;
    placement.layouts[name] = far_layout(tensor.shape, 0, far, alignment);
    moved = true;
  }
  return moved;
}

// The groups that have heads on axis 1 take turns.
void move_heads_far(Placement& placement, const Tensors& tensors, const CaseInfo& info, int64_t turn,
                    int64_t alignment) {
  constexpr int64_t kMostHeads = 256;  // each has its own guard bands
  std::vector<Names> groups = info.far;
  std::erase_if(groups, [&](const Names& group) {
    return group == info.caches || group == info.sharded_caches ||
           std::ranges::any_of(group, [&](const std::string& name) {
             const Tensor& tensor = tensors.at(name);
             return tensor.rank() != 3 || tensor.numel() == 0 || tensor.shape[1] < 2 ||
                    tensor.shape[1] > kMostHeads;
           });
  });
  if (groups.empty()) return;
  for (const std::string& name : groups[turn % groups.size()])
    placement.layouts[name] = far_layout(tensors.at(name).shape, 1, int64_t{1} << 32, alignment);
}

}  // namespace

void add_placement_settings(Operation& operation, bool far_offsets_are_opt_in) {
  Names calls{name_of(Calls::once), name_of(Calls::twice)};
  if (operation.warm_up_case != nullptr) calls.push_back(name_of(Calls::after_other));
  if (operation.single_request != nullptr) calls.push_back(name_of(Calls::alone));
  if (operation.chunks != nullptr) calls.push_back(name_of(Calls::chunked));
  const Setting far = Setting::flag("far_offsets");
  Settings& settings = operation.schema.settings;
  settings.insert(settings.end(),
                  {Setting::choice("poison", kPoisonNames), Setting::choice("calls", calls),
                   Setting::flag("strided"), far_offsets_are_opt_in ? Setting::opt_in(far, false) : far});
}

PlacementSpec PlacementSpec::draw(Draw& draw, const DrawContext& context) {
  PlacementSpec spec;
  spec.poison = enum_named<Poison>("poison", draw.choice("poison", {{"nan", 6}, {"huge", 2}, {"stale", 2}}),
                                   kPoisonNames);
  Draw::Weighted calls;
  for (const std::string& name : draw.allowed().setting("calls").choices) {
    const bool promised = (name == "alone" && context.contract.batch_invariant) || name == "chunked";
    calls.emplace_back(name, name == "once" ? 10 : promised ? 8 : 1);
  }
  spec.calls = enum_named<Calls>("calls", draw.choice("calls", calls), kCallsNames);
  spec.strided = draw.flag("strided", 0.5);
  // By index, so that every run reaches every tensor. 2^32 wraps unsigned offsets too, but takes twice the
  // memory.
  constexpr int64_t kPeriod = 8;
  if (draw.flag("far_offsets", is_due(context, kPeriod, 5) ? 1 : 0))
    spec.far = int64_t{1} << (draw.chance(0.75) ? 32 : 31);
  spec.turn = context.index / kPeriod + context.index % kPeriod;
  spec.far_stride = draw_far_stride(draw, context);
  spec.far_heads = is_due(context, 3 * kPeriod, 2) && spec.far == 0 && spec.far_stride.offset == 0 &&
                   draw.allowed().allows("far_offsets", true) && draw.allowed().allows("strided", true);
  spec.seed = draw.between(0, INT32_MAX);
  return spec;
}

std::vector<PlacementSpec> PlacementSpec::shrinks() const {
  std::vector<PlacementSpec> simpler(4, *this);
  simpler[0].calls = Calls::once;
  simpler[1].far = 0;
  simpler[1].far_stride = {};
  simpler[1].far_heads = false;
  simpler[2].strided = false;
  simpler[3].poison = Poison::stale;
  return simpler;
}

Poison PlacementSpec::poison_for(const std::string& name, const Contract& contract) const {
  return contains(contract.finite_unused, name) ? Poison::stale : poison;
}

Tensor PlacementSpec::poisoned(const std::string& name, DType dtype, const Shape& shape,
                               const Contract& contract) const {
  const double value = poison_value(dtype, poison_for(name, contract));
  return Tensor::full(dtype, shape, dtype == DType::u8 ? static_cast<int>(value) & 0xff : value);
}

void PlacementSpec::apply(Case& c, const CaseInfo& info, const Contract& contract) const {
  Tensors tensors = shapes_of(c, info);
  for (const std::string& name : info.whole_pages) {  // each page is laid out as one row
    Tensor& cache = tensors.at(name);
    cache.shape = {cache.shape[0], cache.shape[1] * cache.shape[2]};
    cache.strides = compact_strides(cache.shape);
  }
  const KeyedRandom random(seed);
  Placement placement{{}, {}, poison, calls, seed};
  for (const auto& [name, tensor] : tensors) {
    if (info.aliases.contains(name)) continue;
    int64_t alignment = contains(info.row_tensors, name) ? contract.alignment : 1;
    // A cache of bytes holds wider numbers too, so its rows stay as aligned as they are when it is compact.
    if (tensor.dtype == DType::u8 && (contains(info.caches, name) || name.ends_with("_cache")))
      alignment = std::max(alignment, std::gcd(tensor.shape.back(), int64_t{16}));
    // A kernel may load a row's scales together.
    if (name.ends_with("_scale_cache") && !contains(info.permutable, name))
      alignment = std::gcd(tensor.shape.back(), contract.alignment);
    if (strided && tensor.rank() > 1) {
      placement.layouts[name] =
          strided_layout(tensor.shape, alignment, contains(info.permutable, name), random(name));
    } else if (tensor.rank() > 1 && tensor.shape.back() % alignment != 0) {
      placement.layouts[name] = aligned_layout(tensor.shape, alignment);
    }
  }
  const bool may_stride = contract.supports.allows("strided", true);
  std::vector<Names> groups = info.far;
  std::erase_if(groups, [&](const Names& group) {
    return group != info.caches && tensors.at(group[0]).shape[0] > info.most_far_rows;
  });
  const bool is_spread =
      far_stride.offset > 0 && spread_pages(placement, tensors, info, far_stride, contract.alignment);
  for (size_t i = 0; far > 0 && !is_spread && i < groups.size(); ++i) {
    const Names& group = groups[(turn + i) % groups.size()];
    if (group == info.caches) {
      move_pages_far(placement, tensors, info, far, contract.alignment, random("first"));
      break;
    }
    if (may_stride && move_rows_far(placement, tensors, group, far, contract.alignment)) break;
  }
  if (far_heads) move_heads_far(placement, tensors, info, turn / 3, contract.alignment);
  for (const std::string& name : info.whole_pages) {
    if (const auto found = placement.layouts.find(name); found != placement.layouts.end())
      found->second.strides = {found->second.strides[0], c.inputs.at(name).shape[2], 1};
  }
  c.placement = placement.to_json();
}

}  // namespace attncheck
