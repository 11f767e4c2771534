// cvt to and from pairs of e2m1 numbers and of e8m0 scales. On a card these need Blackwell. They run under
// every target here, so that a kernel whose only use of Blackwell is a line of inline assembly can be
// checked.
#include "core/microscaling.h"

#include <algorithm>

#include "emulator/ptx/instructions/instructions.h"
#include "emulator/ptx/instructions/lanewise.h"
#include "emulator/ptx/instructions/numbers.h"

namespace attncheck::emulator::ptx {
namespace microscaling {

struct Modifiers {
  bool relu, rounds_up, stays_finite;
};

// NaN becomes +6.
uint32_t to_e2m1(Modifiers how, float high, float low) {
  const auto code = [&](float x) {
    return e2m1::encode(std::isnan(x) ? e2m1::kLargest : how.relu && x <= 0 ? 0 : x);
  };
  return code(high) << 4U | code(low);
}

template <bool kBf16>
uint32_t from_e2m1(uint32_t pair) {
  const auto half = [](uint32_t code) { return to_half<kBf16>(static_cast<float>(e2m1::decode(code))); };
  return pair_of(half(pair & 0xfU), half(pair >> 4U & 0xfU));
}

// The sign is dropped. The code 0 stands for 2^-127, which is subnormal in fp32.
uint32_t to_e8m0(Modifiers how, float high, float low) {
  const auto code = [&](float x) {
    if (std::isnan(x)) return e8m0::kNanCode;
    const uint32_t size = code_of(x) & ~kSignBit;
    const bool is_inexact = size > code_of(0x1p-127F) && (size & 0x7fffffU) != 0;
    const uint32_t exponent = (size >> 23U) + (how.rounds_up && is_inexact ? 1 : 0);
    return std::min(exponent, how.stays_finite ? e8m0::kNanCode - 1 : e8m0::kNanCode);
  };
  return code(high) << 8U | code(low);
}

uint32_t halves_to_e8m0(Modifiers how, uint32_t pair) {
  return to_e8m0(how, from_bf16(pair >> 16U), from_bf16(pair));
}

uint32_t from_e8m0(uint32_t pair) {
  const auto half = [](uint32_t code) { return to_bf16(static_cast<float>(e8m0::decode(code))); };
  return pair_of(half(pair & 0xffU), half(pair >> 8U & 0xffU));
}

}  // namespace microscaling

void decode_microscaling(Statement& s, Type to, Type from) {
  using namespace microscaling;
  const Ref result = s.output(0, to, Fit::or_wider);
  if (to == Type::e2m1x2 && from == Type::f32) {
    s.need("rn");
    s.need("satfinite");
    s.emit(lanewise<to_e2m1>, {result}, s.sources(2, from)).with(Modifiers{.relu = s.take("relu")});
  } else if (from == Type::e2m1x2 && (to == Type::f16x2 || to == Type::bf16x2)) {
    s.need("rn");
    s.emit(is_bf16(to) ? lanewise<from_e2m1<true>> : lanewise<from_e2m1<false>>, {result},
           {s.input(1, from, Fit::or_wider)});
    apply_if(s, "relu", relu_handler(), result);
  } else if (to == Type::ue8m0x2 && (from == Type::f32 || from == Type::bf16x2)) {
    const Modifiers how{.rounds_up = s.need_choice("rz rp") == 1, .stays_finite = s.take("satfinite")};
    s.emit(from == Type::f32 ? lanewise<to_e8m0> : lanewise<halves_to_e8m0>, {result},
           s.sources(from == Type::f32 ? 2 : 1, from))
        .with(how);
  } else if (from == Type::ue8m0x2 && to == Type::bf16x2) {
    s.need("rn");
    s.emit(lanewise<from_e8m0>, {result}, {s.input(1, from, Fit::or_wider)});
  } else {
    s.reject("it has no conversion between these types");
  }
}

}  // namespace attncheck::emulator::ptx
