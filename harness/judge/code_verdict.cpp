#include "harness/judge/code_verdict.h"

#include "core/error.h"
#include "harness/types/placement.h"
#include "reference/codes.h"

namespace attncheck {
namespace {

using reference::kEps;

// Between x / s and x * (1 / s): 4 eps for a reciprocal that is good to two units in the last place, 2 eps if
// it comes from amax instead of from the scale, and the roundings of the product and of the quotient.
constexpr double kReciprocalError = 8 * kEps;

// For the KV caches with their own scales: up to three such reciprocals, and four roundings.
constexpr double kChainError = 16 * kEps;

bool is_power_of_two(float x) {
  int exponent = 0;
  return std::frexp(x, &exponent) == 0.5F;
}

// How a block's numbers become codes.
struct Conversion {
  CodeType type;
  float divisor;
  double error = 0;  // relative, of a quotient
  bool inverts = false;

  bool allows(uint32_t code, float x) const {
    const double quotient = x / divisor;
    if (code == type.encode(quotient)) return true;
    if (std::abs(x) < reference::kTiniest && code == type.encode(std::copysign(0.0, x)))
      return true;  // flushed
    return code == type.encode(quotient * (1 - error)) || code == type.encode(quotient * (1 + error));
  }

  Verdict wrong_code(int64_t index, uint32_t code, float x) const {
    const float quotient = reference::quotient_of(x, divisor, inverts);
    const uint32_t expected = type.encode(quotient);
    const char* hint = code == type.encode(x * (1 / divisor)) ? "; x * (1 / scale) gives that code" : "";
    return Verdict::failure(
        kind_of_wrong_number(type.decode(code)),
        fmt::format("code {} is {:#04x} ({}), expected {:#04x} ({}) for {:.9g} / {:.9g} = {:.9g}{}", index,
                    code, type.decode(code), expected, type.decode(expected), x, divisor, quotient, hint));
  }

  Verdict judge(std::span<const double> x, const std::byte* codes) const {
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const auto value = static_cast<float>(x[i]);
      if (!allows(type.at(codes, i), value)) return wrong_code(i, type.at(codes, i), value);
    }
    return {};
  }
};

// The reciprocal of a power of two is exact.
double declared_error(float scale, const Contract& contract) {
  return contract.arithmetic.scaling == Scaling::reciprocal && !is_power_of_two(scale) ? kReciprocalError : 0;
}

bool has_reciprocals(const BlockScaling& rule) { return rule.inverts || rule.has_tensor_scale; }

// For a kernel that stored `scale`.
Conversion conversion_of(float amax, const BlockScaling& rule, float scale, const Contract& contract) {
  const CodeType type{rule.format};
  if (!has_reciprocals(rule)) return {type, scale, declared_error(scale, contract)};
  if (rule.has_tensor_scale) {
    const bool exact = is_power_of_two(scale) && is_power_of_two(rule.tensor_scale);
    return {type, scale * rule.tensor_scale, exact ? 0 : kChainError};
  }
  // A half may go to either neighbour in i8, so even an exact quotient has the allowance there.
  const float divisor =
      rule.scale_type == DType::f32 ? scale : reference::divisor_of(amax, rule, rule.divides);
  const bool exact = rule.format != DType::i8 && is_power_of_two(scale) && amax == rule.top * scale;
  return {type, divisor, exact ? 0 : kChainError, true};
}

std::string slot_name(int64_t slot, int64_t page_size) {
  return fmt::format("slot {} (page {}, offset {})", slot, slot / page_size, slot % page_size);
}

BlockScaling without_floor(BlockScaling rule) {
  rule.least_amax = rule.least_scale = 0;
  return rule;
}

// The two scales that a kernel may store, which are usually one.
std::pair<float, float> scales_of(float amax, const BlockScaling& rule) {
  if (!rule.has_tensor_scale)
    return {reference::scale_of(amax, rule, rule.divides), reference::scale_of(amax, rule, !rule.divides)};
  const double quotient = double{amax} / (rule.top * rule.tensor_scale);
  const CodeType type{rule.scale_type};
  return {type.rounded(quotient * (1 - kChainError)), type.rounded(quotient * (1 + kChainError))};
}

bool is_scale_of(float amax, const BlockScaling& rule, float scale) {
  const auto [usual, other] = scales_of(amax, rule);
  if (scale == usual || scale == other) return true;
  if (usual >= reference::kTiniest) return false;
  if (rule.inverts) return scale >= 0 && scale <= reference::kTiniest;  // a subnormal one need not be flushed
  if (rule.has_tensor_scale) return false;
  // Only without a floor. Zeros need no scale, and fp32 may flush a subnormal one or raise it by its
  // exponent.
  if (amax < reference::kTiniest) return scale >= 0 && std::isfinite(scale);
  return scale == 0 || (rule.pow2 && is_power_of_two(scale) && scale > usual && scale <= reference::kTiniest);
}

// Under a scale of 0, or one whose reciprocal may be infinite, the block is 0 whatever its codes, but for
// NaN.
Verdict judge_scaled_codes(std::span<const double> x, const BlockScaling& rule, float scale,
                           const std::byte* codes, const Contract& contract) {
  const Conversion conversion = conversion_of(reference::amax_of(x), rule, scale, contract);
  const bool reciprocal = contract.arithmetic.scaling == Scaling::reciprocal || has_reciprocals(rule);
  if (scale > 0 && (conversion.divisor >= reference::kTiniest || !reciprocal))
    return conversion.judge(x, codes);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const uint32_t code = conversion.type.at(codes, i);
    if (std::isfinite(conversion.type.decode(code))) continue;
    return Verdict::failure(FailureKind::not_finite,
                            fmt::format("code {} is {:#04x} (nan), expected a finite one for {:.9g} / {:.9g}",
                                        i, code, x[i], scale));
  }
  return {};
}

}  // namespace

BlockScaling declared_scaling(const BlockScaling& rule, const Contract& contract) {
  return contract.conventions.scale_floor ? rule : without_floor(rule);
}

Verdict judge_codes(std::span<const double> x, float scale, DType format, const std::byte* codes,
                    const Contract& contract) {
  return Conversion{{format}, scale, declared_error(scale, contract)}.judge(x, codes);
}

Verdict judge_block(std::span<const double> x, const BlockScaling& rule, const std::byte* codes,
                    const std::byte* scale_bytes, const Contract& contract) {
  const float scale = ScaleType{rule.scale_type}.load(scale_bytes);
  const float amax = reference::amax_of(x);
  const BlockScaling declared = declared_scaling(rule, contract);
  if (is_scale_of(amax, declared, scale)) return judge_scaled_codes(x, rule, scale, codes, contract);
  const auto [usual, other] = scales_of(amax, declared);
  const bool no_floor = amax >= reference::kTiniest && is_scale_of(amax, without_floor(rule), scale) &&
                        !judge_scaled_codes(x, rule, scale, codes, contract).failed();
  const bool unwritten = rule.scale_type == DType::f32 && is_unwritten(scale_bytes, DType::f32);
  return Verdict::failure(
      kind_of_wrong_number(scale, unwritten),
      fmt::format("the scale {}, expected {:.9g}{} for an amax of {:.9g}{}",
                  unwritten ? "was never written" : fmt::format("is {:.9g}", scale), usual,
                  other == usual ? "" : fmt::format(" or {:.9g}", other), amax,
                  no_floor ? R"(; a kernel whose scale has no floor declares "scale_floor": false)" : ""));
}

Verdict in_output(const std::string& name, const Shape& index, Verdict failure) {
  failure.output = name;
  return located(name + to_string(index), std::move(failure));
}

std::string place_of(std::string_view cache, int64_t page_size, const SlotMapping::Store& store,
                     std::string_view source) {
  return fmt::format("{}, {}, from {}[{}]", cache, slot_name(store.slot, page_size), source, store.token);
}

SlottedCache SlottedCache::of_rows(std::string_view name, int64_t page_size) {
  return {std::string(name), page_size, [page_size](const Tensor& cache, int64_t slot) {
            return std::vector{cache.select(0, slot / page_size).select(0, slot % page_size)};
          }};
}

void SlottedCache::copy_slot(int64_t slot, const Tensor& from, const Tensor& to) const {
  const std::vector<Tensor> sources = views_of(from, slot);
  const std::vector<Tensor> targets = views_of(to, slot);
  for (size_t i = 0; i < sources.size(); ++i) targets[i].copy_from(sources[i]);
}

Verdict judge_other_slots(const SlottedCache& cache, const Tensor& before, const Tensor& after,
                          const SlotMapping& mapping) {
  const Tensor undone = after.clone();
  for (const SlotMapping::Store& store : mapping.stores()) cache.copy_slot(store.slot, before, undone);
  const int64_t changed = first_difference(before, undone);
  if (changed < 0) return {};
  const auto has_same_bits = [](const Tensor& a, const Tensor& b) { return first_difference(a, b) < 0; };
  int64_t slot = unravel(changed, before.shape)[0] * cache.page_size;
  while (std::ranges::equal(cache.views_of(before, slot), cache.views_of(undone, slot), has_same_bits))
    ++slot;
  return Verdict::failure(
      FailureKind::wrong,
      fmt::format("{} changed in {}, which {}", cache.name, slot_name(slot, cache.page_size),
                  slot == mapping.reserved ? "is reserved" : "no token goes to"));
}

Verdict judge_other_slots(std::string_view name, const Tensor& before, const Tensor& after,
                          const SlotMapping& mapping) {
  return judge_other_slots(SlottedCache::of_rows(name, before.shape[1]), before, after, mapping);
}

}  // namespace attncheck
