#include "harness/placement_spec.h"

#include <numeric>

#include "harness/draw.h"
#include "harness/noise.h"

namespace attncheck {
namespace {

// Axes in a random order, with gaps after some. Unless `permutable`, the last axis stays contiguous.
Layout strided_layout(const Shape& shape, int64_t alignment, bool permutable, Noise noise) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> order(rank);  // outermost first
  std::iota(order.begin(), order.end(), 0);
  const int movable = permutable ? rank : rank - 1;
  if (movable > 1 && noise("swap").chance(0.4)) {
    const auto first = noise("which").below(movable - 1);
    std::swap(order[first], order[first + 1]);
  }
  Layout layout{Shape(rank), alignment * noise("offset").below(4)};
  int64_t stride = 1;
  for (int i = rank - 1; i >= 0; --i) {
    layout.strides[order[i]] = stride;
    stride = round_up(stride * std::max<int64_t>(shape[order[i]], 1), alignment);
    const Noise gap = noise("gap")[i];
    if (gap("some").chance(0.5)) stride += alignment * (1 + gap.below(3));
    if (i == 1 && gap("fused").chance(0.2)) stride *= 3;  // a slice of a fused QKV tensor
  }
  return layout;
}

Layout aligned_layout(Shape shape, int64_t alignment) {
  shape.back() = round_up(shape.back(), alignment);
  return {compact_strides(shape), 0};
}

void move_pages_far(Placement& placement, const Tensors& tensors, const Signature& signature, int64_t far,
                    int64_t alignment, Noise noise) {
  int64_t least_stride = INT64_MAX;
  int64_t most_stride = 0;
  for (const std::string& name : signature.caches) {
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
  const int64_t pages = tensors.at(signature.caches[0]).shape[0];
  const int64_t shift = std::min<int64_t>(ceil_div(far, stride), INT32_MAX / signature.page_size - pages);
  placement.far_pages = {signature.caches, signature.tables,   noise.below(pages / 2 + 1), shift,
                         signature.slots,  signature.page_size};
}

// False if none of the tensors has a second row.
bool move_rows_far(Placement& placement, const Tensors& tensors, const Names& names, int64_t far,
                   int64_t alignment) {
  bool moved = false;
  for (const std::string& name : names) {
    const Tensor& tensor = tensors.at(name);
    if (tensor.shape[0] < 2 || tensor.numel() == 0) continue;
    Layout layout = aligned_layout(tensor.shape, alignment);
    layout.strides[0] = std::max(layout.strides[0], round_up(ceil_div(far, (tensor.shape[0] + 1) / 2), 256));
    placement.layouts[name] = layout;
    moved = true;
  }
  return moved;
}

}  // namespace

Knobs with_placement_knobs(Knobs knobs, const Names& calls) {
  knobs.push_back(Knob::choice("poison", kPoisonNames));
  knobs.push_back(Knob::choice("calls", calls));
  knobs.push_back(Knob::flag("strided"));
  knobs.push_back(Knob::flag("far_offsets"));
  return knobs;
}

PlacementSpec PlacementSpec::draw(Draw& draw, const GeneratorSettings& settings) {
  PlacementSpec spec;
  spec.poison = enum_named<Poison>("poison", draw.choice("poison", {{"nan", 6}, {"huge", 2}, {"stale", 2}}),
                                   kPoisonNames);
  Draw::Weighted calls;
  for (const std::string& name : draw.domain().knob("calls").choices) {
    const bool promised = name == "alone" && settings.contract.batch_invariant;
    calls.emplace_back(name, name == "once" ? 10 : promised ? 8 : 1);
  }
  spec.calls = enum_named<Calls>("calls", draw.choice("calls", calls), kCallsNames);
  spec.strided = draw.flag("strided", 0.5);
  // By index, so that every run reaches every tensor. 2^32 wraps unsigned offsets too, but takes twice the
  // memory.
  constexpr int64_t kPeriod = 8;
  if (draw.flag("far_offsets", settings.index % kPeriod == 5 ? 1 : 0))
    spec.far = int64_t{1} << (draw.chance(0.75) ? 32 : 31);
  spec.turn = settings.index / kPeriod + settings.index % kPeriod;
  spec.seed = draw.between(0, INT32_MAX);
  return spec;
}

std::vector<PlacementSpec> PlacementSpec::shrinks() const {
  std::vector<PlacementSpec> simpler(4, *this);
  simpler[0].calls = Calls::once;
  simpler[1].far = 0;
  simpler[2].strided = false;
  simpler[3].poison = Poison::stale;
  return simpler;
}

Traits PlacementSpec::traits() const { return {{"poison", name_of(poison)}}; }

Poison PlacementSpec::poison_for(const std::string& name, const Contract& contract) const {
  return contains(contract.finite_unused, name) ? Poison::stale : poison;
}

void PlacementSpec::apply(Case& c, const Signature& signature, const Roles& roles,
                          const Contract& contract) const {
  const Tensors tensors = shapes_of(c, signature);
  const Noise noise(seed);
  Placement placement{{}, {}, poison, calls, seed};
  for (const auto& [name, tensor] : tensors) {
    int64_t alignment = contains(signature.row_tensors, name) ? contract.alignment : 1;
    // A cache of bytes holds wider numbers too, so its rows stay as aligned as they are when it is compact.
    if (tensor.dtype == DType::u8 && contains(signature.caches, name))
      alignment = std::max(alignment, std::gcd(tensor.shape.back(), int64_t{16}));
    if (strided && tensor.rank() > 1) {
      placement.layouts[name] =
          strided_layout(tensor.shape, alignment, contains(roles.permutable, name), noise(name));
    } else if (tensor.rank() > 1 && tensor.shape.back() % alignment != 0) {
      placement.layouts[name] = aligned_layout(tensor.shape, alignment);
    }
  }
  const bool may_stride = contract.supports.allows("strided", true);
  for (size_t i = 0; far > 0 && i < roles.far.size(); ++i) {
    const Names& group = roles.far[(turn + i) % roles.far.size()];
    if (group == signature.caches) {
      move_pages_far(placement, tensors, signature, far, contract.alignment, noise("first"));
      break;
    }
    if (may_stride && move_rows_far(placement, tensors, group, far, contract.alignment)) break;
  }
  c.placement = placement.to_json();
}

Tensors shapes_of(const Case& c, const Signature& signature) {
  Tensors tensors = c.inputs;
  for (const Output& output : signature.outputs) {
    tensors[output.name] = {output.dtype, output.shape, compact_strides(output.shape),
                            nullptr,      {},           output.name};
  }
  return tensors;
}

}  // namespace attncheck
