// cvt with e2m1 and e8m0. An H100 has none of these, so the probe cannot cover them.
#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "property_tests/emulator/ptx/small_kernel.h"

namespace attncheck::emulator::ptx {
namespace {

// `lines` leave their result in %r0, and may use the byte %b and the half %h.
uint32_t converted(const std::string& lines) {
  const std::string body = "{ .reg .b8 %b; .reg .b16 %h; " + lines + " }\nst.global.u32 [%my_out], %r0;";
  return SmallKernel{.body = body, .threads = 1}.run().out.at(0);
}

std::string literal_of(float x) { return fmt::format("0f{:08x}", std::bit_cast<uint32_t>(x)); }

uint32_t e2m1_pair(float high, float low, const char* more = "") {
  return converted(fmt::format("cvt.rn.satfinite{}.e2m1x2.f32 %b, {}, {}; cvt.u32.u8 %r0, %b;", more,
                               literal_of(high), literal_of(low)));
}

uint32_t e8m0_pair(const char* modifiers, float high, float low) {
  return converted(fmt::format("cvt{}.ue8m0x2.f32 %h, {}, {}; cvt.u32.u16 %r0, %h;", modifiers,
                               literal_of(high), literal_of(low)));
}

TEST(Microscaling, E2m1RoundsTiesToEvenAndSaturates) {
  EXPECT_EQ(e2m1_pair(0.25F, 0.75F), 0x02U);
  EXPECT_EQ(e2m1_pair(1.25F, 1.75F), 0x24U);
  EXPECT_EQ(e2m1_pair(2.5F, -3.5F), 0x4eU);
  EXPECT_EQ(e2m1_pair(5, std::nextafter(5.0F, 6.0F)), 0x67U);
  EXPECT_EQ(e2m1_pair(-0.1F, -INFINITY), 0x8fU);
  EXPECT_EQ(e2m1_pair(-NAN, 100), 0x77U);
  EXPECT_EQ(e2m1_pair(-1, 3, ".relu"), 0x05U);
}

TEST(Microscaling, E2m1WidensExactly) {
  const std::string byte = "mov.b32 %r1, 0xf1; cvt.u8.u32 %b, %r1; ";  // -6 and 0.5
  EXPECT_EQ(converted(byte + "cvt.rn.f16x2.e2m1x2 %r0, %b;"), 0xc6003800U);
  EXPECT_EQ(converted(byte + "cvt.rn.bf16x2.e2m1x2 %r0, %b;"), 0xc0c03f00U);
  EXPECT_EQ(converted(byte + "cvt.rn.relu.f16x2.e2m1x2 %r0, %b;"), 0x3800U);
}

TEST(Microscaling, E8m0KeepsOnlyAnExponent) {
  EXPECT_EQ(e8m0_pair(".rp", 1, -1.5F), 0x7f80U);
  EXPECT_EQ(e8m0_pair(".rz", 1.5F, 0), 0x7f00U);
  EXPECT_EQ(e8m0_pair(".rp", 0x1p-127F, 0x1.8p-127F), 0x0001U);
  EXPECT_EQ(e8m0_pair(".rp", 0x1.8p127F, NAN), 0xffffU);
  EXPECT_EQ(e8m0_pair(".rp.satfinite", INFINITY, NAN), 0xfeffU);
  EXPECT_EQ(converted("mov.b16 %h, 0x8000; cvt.rn.bf16x2.ue8m0x2 %r0, %h;"), 0x40000040U);
}

}  // namespace
}  // namespace attncheck::emulator::ptx
