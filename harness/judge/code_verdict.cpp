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

// Whether some arithmetic that the contract allows gives `code`.
bool is_allowed(uint32_t code, float x, float scale, const Format& format, bool reciprocal) {
  const double quotient = x / scale;
  if (code == encode(format, quotient)) return true;
  if (std::abs(x) < reference::kTiniest && code == encode(format, std::copysign(0.0, x)))
    return true;  // flushed
  int exponent = 0;
  if (!reciprocal || std::frexp(scale, &exponent) == 0.5F) return false;  // a power of two's is exact
  return code == encode(format, quotient * (1 - kReciprocalError)) ||
         code == encode(format, quotient * (1 + kReciprocalError));
}

Verdict wrong_code(size_t index, uint32_t code, float x, float scale, const Format& format) {
  const uint32_t expected = encode(format, x / scale);
  const char* hint = code == encode(format, x * (1 / scale)) ? "; x * (1 / scale) gives that code" : "";
  return Verdict::failure(
      kind_of_wrong_number(decode(format, code)),
      fmt::format("code {} is {:#04x} ({}), expected {:#04x} ({}) for {:.9g} / {:.9g} = {:.9g}{}", index,
                  code, decode(format, code), expected, decode(format, expected), x, scale, x / scale, hint));
}

std::string slot_name(int64_t slot, int64_t page_size) {
  return fmt::format("slot {} (page {}, offset {})", slot, slot / page_size, slot % page_size);
}

BlockScaling without_floor(BlockScaling rule) {
  rule.least_amax = rule.least_scale = 0;
  return rule;
}

bool is_scale_of(float amax, const BlockScaling& rule, float scale) {
  const float usual = reference::scale_of(amax, rule, rule.divides);
  if (scale == usual || scale == reference::scale_of(amax, rule, !rule.divides)) return true;
  if (usual >= reference::kTiniest) return false;
  // Only without a floor. Zeros need no scale, and fp32 may flush a subnormal one or raise it by its
  // exponent.
  if (amax < reference::kTiniest) return scale >= 0 && std::isfinite(scale);
  int exponent = 0;
  return scale == 0 ||
         (rule.pow2 && std::frexp(scale, &exponent) == 0.5F && scale > usual && scale <= reference::kTiniest);
}

// Under a scale of 0, or one whose reciprocal may be infinite, the block is 0 whatever its codes, but for
// NaN.
Verdict judge_scaled_codes(std::span<const double> x, float scale, DType format, const std::byte* codes,
                           const Contract& contract) {
  const bool reciprocal = contract.arithmetic.scaling == Scaling::reciprocal;
  if (scale >= reference::kTiniest || (scale > 0 && !reciprocal))
    return judge_codes(x, scale, format, codes, contract);
  for (size_t i = 0; i < x.size(); ++i) {
    const auto code = static_cast<uint32_t>(codes[i]);
    if (std::isfinite(decode(format_of(format), code))) continue;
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
  const bool reciprocal = contract.arithmetic.scaling == Scaling::reciprocal;
  const Format bits = format_of(format);
  for (size_t i = 0; i < x.size(); ++i) {
    const auto code = static_cast<uint32_t>(codes[i]);
    const auto value = static_cast<float>(x[i]);
    if (!is_allowed(code, value, scale, bits, reciprocal)) return wrong_code(i, code, value, scale, bits);
  }
  return {};
}

Verdict judge_block(std::span<const double> x, const BlockScaling& rule, const std::byte* codes,
                    const std::byte* scale_bytes, const Contract& contract) {
  float scale = 0;
  std::memcpy(&scale, scale_bytes, sizeof scale);
  const float amax = reference::amax_of(x);
  const BlockScaling declared = declared_scaling(rule, contract);
  if (is_scale_of(amax, declared, scale)) return judge_scaled_codes(x, scale, rule.format, codes, contract);
  const float usual = reference::scale_of(amax, declared, rule.divides);
  const float other = reference::scale_of(amax, declared, !rule.divides);
  const bool no_floor = amax >= reference::kTiniest && is_scale_of(amax, without_floor(rule), scale) &&
                        !judge_scaled_codes(x, scale, rule.format, codes, contract).failed();
  const bool unwritten = is_unwritten(scale_bytes, DType::f32);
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

Verdict judge_other_slots(std::string_view name, const Tensor& before, const Tensor& after,
                          const SlotMapping& mapping) {
  const int64_t page_size = before.shape[1];
  const std::vector<SlotMapping::Store> stores = mapping.stores();
  const Tensor undone = after.clone();
  for (const SlotMapping::Store& store : stores) {
    const auto slot_of = [&](const Tensor& cache) {
      return cache.select(0, store.slot / page_size).select(0, store.slot % page_size);
    };
    slot_of(undone).copy_from(slot_of(before));
  }
  if (const int64_t changed = first_difference(before, undone); changed >= 0) {
    const Shape at = unravel(changed, before.shape);
    const int64_t slot = at[0] * page_size + at[1];
    return Verdict::failure(FailureKind::wrong,
                            fmt::format("{} changed in {}, which {}", name, slot_name(slot, page_size),
                                        slot == mapping.reserved ? "is reserved" : "no token goes to"));
  }
  return {};
}

}  // namespace attncheck
