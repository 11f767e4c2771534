// cvt. The conversions that kernels spend their time in have handlers of their own. The others go by way of
// fp64, which holds every narrower number exactly.
#include <algorithm>
#include <utility>

#include "emulator/ptx/instructions/instructions.h"
#include "emulator/ptx/instructions/lanewise.h"
#include "emulator/ptx/instructions/numbers.h"

namespace attncheck::emulator::ptx {
namespace conversion {

constexpr const char* kTypeNames =
    "s8 u8 s16 u16 s32 u32 s64 u64 f16 f16x2 bf16 bf16x2 tf32 f32 f64 e4m3x2 e5m2x2 e2m1x2 ue8m0x2";

// clang-format off
template <class To, class From> To cast(From x) { return static_cast<To>(x); }
template <bool kBf16> uint32_t to_halves(float high, float low) { return pair_of(to_half<kBf16>(low), to_half<kBf16>(high)); }
// clang-format on

float widen_f16(uint32_t code) { return canonical(from_f16(code)); }
float narrow_double(double x) { return static_cast<float>(x); }
float same_float(float x) { return canonical(x); }

struct Integer {
  Type type;
  Rounding rounding;
  bool is_from_signed;
  uint64_t of_nan;

  __int128_t most() const { return (__int128_t{1} << (bits_of(type) - (is_signed(type) ? 1 : 0))) - 1; }
  uint64_t clamp(__int128_t x) const {
    return static_cast<uint64_t>(std::clamp(x, is_signed(type) ? -most() - 1 : 0, most()));
  }
};

uint64_t clamp_integer(Integer to, uint64_t x) {
  return to.clamp(to.is_from_signed ? static_cast<int64_t>(x) : __int128_t{x});
}

uint64_t to_integer(Integer to, double x) {
  if (std::isnan(x)) return to.of_nan;
  const double whole = to_integral(x, to.rounding);
  if (std::abs(whole) < 0x1p63) return to.clamp(static_cast<int64_t>(whole));
  return to.clamp(static_cast<__int128_t>(std::clamp(whole, -0x1p65, 0x1p65)));
}

// A format of 16 bits or fewer.
struct Narrow {
  Type type;
  Rounding rounding;
  bool stays_finite, relu;

  const Format& format() const {
    if (type == Type::e4m3x2 || type == Type::e5m2x2) return type == Type::e4m3x2 ? kE4M3FN : kE5M2;
    return is_bf16(type) ? kBF16 : kF16;
  }
};

double integral(Narrow how, double x) { return to_integral(x, how.rounding); }

uint32_t to_narrow(Narrow to, double x) {
  return encode_rounded(to.format(), to.relu && x <= 0 ? 0 : x, to.rounding, to.stays_finite);
}

uint32_t to_narrow_pair(Narrow to, float high, float low) {
  return to_narrow(to, low) | to_narrow(to, high) << to.format().bits();
}

uint32_t halves_to_fp8(Narrow to, uint32_t pair) {
  return to_narrow_pair(to, from_f16(pair >> 16U), from_f16(pair));
}

template <bool kIsE4m3>
uint32_t fp8_to_halves(uint32_t pair) {
  const auto half = [](uint32_t code) {
    if (!kIsE4m3) return (code & 0x7fU) > 0x7c ? kHalfNaN : code << 8U;
    const uint32_t finite =
        to_f16(from_f16((code & 0x7fU) << 7U) * 256) | (code & 0x80U) << 8U;  // the biases differ by 8
    return (code & 0x7fU) == 0x7f ? kHalfNaN : finite;
  };
  return pair_of(half(pair & 0xffU), half(pair >> 8U & 0xffU));
}

// Ties round away from zero.
uint32_t to_tf32(Narrow to, float x) {
  constexpr uint32_t kKept = 0xffffe000;
  if (std::isnan(x)) return code_of(x) & kKept;
  const uint32_t rounded = std::isinf(x) ? code_of(x) : (code_of(x) + 0x1000) & kKept;
  return to.stays_finite && std::isinf(float_of(rounded)) ? rounded - 0x2000 : rounded;
}

uint32_t pack_integers(Integer to, int32_t a, int32_t b, uint32_t rest) {
  const int bits = bits_of(to.type);
  const auto field = [&](int32_t x) { return to.clamp(x) & ((1U << bits) - 1); };
  return static_cast<uint32_t>((uint64_t{rest} << bits | field(a)) << bits | field(b));
}

Ref widened_integer(Statement& s, Type type) {
  const Ref value = s.extended(s.input(1, type, Fit::or_wider), type);
  return is_wide(type) ? value : s.compute(widen_handler(is_signed(type)), true, {value});
}

void emit_integer(Statement& s, Type type, Ref wide) {
  s.emit(is_wide(type) ? move_handler(true) : narrow_handler(), {s.output(0, type, Fit::or_wider)}, {wide});
}

void decode_between_integers(Statement& s, Type to, Type from) {
  if (s.take("sat"))
    return emit_integer(s, to,
                        s.compute(lanewise<clamp_integer>, true, {widened_integer(s, from)},
                                  Integer{to, {}, is_signed(from), 0}));
  Ref value = s.input(1, from, Fit::or_wider);
  if (bits_of(to) > bits_of(from)) value = s.extended(value, from);
  Handler handler = move_handler(is_wide(to));
  if (is_wide(to) != is_wide(from)) handler = is_wide(to) ? widen_handler(is_signed(from)) : narrow_handler();
  const Ref result = s.output(0, to, Fit::or_wider);
  s.emit(handler, {result}, {value});
  if (s.register_bits(0) > bits_of(to) && bits_of(to) < 32) s.emit(extend_handler(to), {result}, {result});
}

template <class To>
Handler from_integer(Type from) {
  if (is_wide(from)) return is_signed(from) ? lanewise<cast<To, int64_t>> : lanewise<cast<To, uint64_t>>;
  return is_signed(from) ? lanewise<cast<To, int32_t>> : lanewise<cast<To, uint32_t>>;
}

Rounding need_rounding(Statement& s, const char* choices = "rn rz rm rp") {
  return static_cast<Rounding>(s.need_choice(choices));
}

void decode_integer_to_float(Statement& s, Type to, Type from) {
  const Rounding rounding = need_rounding(s);
  const Ref value = s.extended(s.input(1, from, Fit::or_wider), from);
  const Ref result = s.output(0, to);
  if (to == Type::f16) {  // fp64 rounds only what is far past the range of fp16
    s.emit(lanewise<to_narrow>, {result}, {s.compute(from_integer<double>(from), true, {value})})
        .with(Narrow{to, rounding, false, false});
  } else {
    if (to == Type::f32) s.take("ftz");
    emit_rounded(s, to == Type::f32 ? from_integer<float>(from) : from_integer<double>(from), rounding,
                 result, {value});
  }
  apply_if(s, "sat", saturate_handler(to), result);
}

// The source, of type f16, f32 or f64.
Ref as_double(Statement& s, Type from, bool flushes) {
  Ref value = float_sources(s, 1, from, flushes && from == Type::f32)[0];
  if (from == Type::f16) value = s.compute(lanewise<from_f16>, false, {value});
  return from == Type::f64 ? value : s.compute(lanewise<cast<double, float>>, true, {value});
}

void decode_float_to_integer(Statement& s, Type to, Type from) {
  s.take("sat");  // it always saturates
  const bool nan_is_sign = is_wide(to) || is_wide(from);
  const uint64_t of_nan = !nan_is_sign ? 0 : (is_signed(to) ? ~uint64_t{0} : 1) << (bits_of(to) - 1);
  const Integer how{to, need_rounding(s, "rni rzi rmi rpi"), false, of_nan};
  emit_integer(
      s, to,
      s.compute(lanewise<to_integer>, true, {as_double(s, from, from == Type::f32 && s.take("ftz"))}, how));
}

void decode_between_floats(Statement& s, Type to, Type from) {
  const bool flushes = (to == Type::f32 || from == Type::f32) && s.take("ftz");
  const Rounding rounding = bits_of(to) < bits_of(from) ? need_rounding(s) : Rounding::nearest;
  const int to_whole = to == from ? s.take_choice("rni rzi rmi rpi") : -1;
  const Ref result = s.output(0, to);
  if (to == Type::f32 && from == Type::f16) {
    s.emit(lanewise<widen_f16>, {result}, s.sources(1, from));
  } else if (to == Type::f16 && from == Type::f32 && rounding == Rounding::nearest) {
    s.emit(lanewise<to_f16>, {result}, s.sources(1, from));
  } else if (to == from && to_whole < 0) {
    s.emit(move_handler(is_wide(to)), {result}, s.sources(1, from));
  } else {
    Ref value = as_double(s, from, flushes);
    if (to_whole >= 0)
      value = s.compute(lanewise<integral>, true, {value},
                        Narrow{to, static_cast<Rounding>(to_whole), false, false});
    if (to == Type::f16)
      s.emit(lanewise<to_narrow>, {result}, {value}).with(Narrow{to, rounding, false, false});
    if (to == Type::f32) emit_rounded(s, lanewise<narrow_double>, rounding, result, {value});
    if (to == Type::f32 && from == Type::f32) s.emit(lanewise<same_float>, {result}, {result});
    if (to == Type::f64) s.emit(move_handler(true), {result}, {value});
  }
  if (flushes && to == Type::f32) s.emit(flush_handler(to), {result}, {result});
  apply_if(s, "sat", saturate_handler(to), result);
}

// From one or two fp32 numbers to fp16 or bf16.
void decode_to_halves(Statement& s, Type to) {
  const Narrow how{to, need_rounding(s, "rn rz"), s.take("satfinite"), s.take("relu")};
  const Ref result = s.output(0, to);
  Refs values = s.sources(is_pair(to) ? 2 : 1, Type::f32);
  if (!is_pair(to)) values.insert(values.begin(), s.constant(0));
  const bool is_plain = how.rounding == Rounding::nearest && !how.stays_finite && !how.relu;
  s.emit(!is_plain     ? lanewise<to_narrow_pair>
         : is_bf16(to) ? lanewise<to_halves<true>>
                       : lanewise<to_halves<false>>,
         {result}, values)
      .with(how);
}

void decode_fp8(Statement& s, Type to, Type from) {
  s.need_target(89);
  s.need("rn");
  const Ref result = s.output(0, to);
  if (to == Type::f16x2) {
    s.emit(from == Type::e4m3x2 ? lanewise<fp8_to_halves<true>> : lanewise<fp8_to_halves<false>>, {result},
           {s.input(1, from, Fit::or_wider)});
    return apply_if(s, "relu", relu_handler(), result);
  }
  s.need("satfinite");
  s.emit(from == Type::f32 ? lanewise<to_narrow_pair> : lanewise<halves_to_fp8>, {result},
         s.sources(from == Type::f32 ? 2 : 1, from))
      .with(Narrow{to, Rounding::nearest, true, s.take("relu")});
}

void decode_pack(Statement& s) {
  s.need("sat");
  const Type to = s.need_type("s8 u8 s16 u16");
  Refs values = s.sources(2, s.need_type("s32"));
  values.push_back(bits_of(to) == 8 ? s.input(3, s.need_type("b32")) : s.constant(0));
  s.emit(lanewise<pack_integers>, {s.output(0, Type::b32)}, values).with(Integer{to, {}, true, 0});
}

void decode_cvt(Statement& s) {
  if (s.take("pack")) return decode_pack(s);
  const Type to = s.need_type(kTypeNames);
  const Type from = s.need_type(kTypeNames);
  const auto is_ieee = [](Type type) { return type == Type::f16 || type == Type::f32 || type == Type::f64; };
  const auto is_fp8 = [](Type type) { return type == Type::e4m3x2 || type == Type::e5m2x2; };
  if (is_microscaling(to) || is_microscaling(from)) return decode_microscaling(s, to, from);
  if (!is_float(to) && !is_float(from)) return decode_between_integers(s, to, from);
  if (is_ieee(to) && !is_float(from)) return decode_integer_to_float(s, to, from);
  if (!is_float(to) && is_ieee(from)) return decode_float_to_integer(s, to, from);
  if (is_ieee(to) && is_ieee(from) && !s.has("relu") && !s.has("satfinite"))
    return decode_between_floats(s, to, from);
  if (from == Type::f32 && to >= Type::f16 && to <= Type::bf16x2) return decode_to_halves(s, to);
  if (is_fp8(to) ? from == Type::f32 || from == Type::f16x2 : is_fp8(from) && to == Type::f16x2)
    return decode_fp8(s, to, from);
  if (to == Type::f32 && from == Type::bf16) {
    s.emit(lanewise<from_bf16>, {s.output(0, to)}, s.sources(1, from));
  } else if (to == Type::tf32 && from == Type::f32) {
    s.need("rna");
    s.emit(lanewise<to_tf32>, {s.output(0, to)}, s.sources(1, from))
        .with(Narrow{to, {}, s.take("satfinite"), false});
  } else {
    s.reject("it has no conversion between these types");
  }
}

constexpr Opcode kOpcodes[] = {{"cvt", decode_cvt}};

}  // namespace conversion

Opcodes conversion_opcodes() { return conversion::kOpcodes; }

Handler narrow_handler() { return lanewise<conversion::cast<uint32_t, uint64_t>>; }

Handler widen_handler(bool is_signed) {
  return is_signed ? lanewise<conversion::cast<int64_t, int32_t>>
                   : lanewise<conversion::cast<uint64_t, uint32_t>>;
}

Handler extend_handler(Type type) {
  using conversion::cast;
  if (bits_of(type) == 8)
    return is_signed(type) ? lanewise<cast<int8_t, uint32_t>> : lanewise<cast<uint8_t, uint32_t>>;
  return is_signed(type) ? lanewise<cast<int16_t, uint32_t>> : lanewise<cast<uint16_t, uint32_t>>;
}

}  // namespace attncheck::emulator::ptx
