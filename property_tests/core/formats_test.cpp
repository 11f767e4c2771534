#include <cmath>
#include <cstring>

#include "core/json.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

const DTypes kNarrow{DType::f16, DType::bf16, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2};

bool identical(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

// The tables come from the ml_dtypes library.
TEST(Formats, Fp8CodesMatchTheOutsideTables) {
  const Json tables = Json::parse(read_text_file(ATTNCHECK_TEST_DATA "/fp8_tables.json"));
  for (const char* name : {"e4m3fn", "e4m3fnuz", "e5m2"}) {
    ASSERT_EQ(tables.at(name).size(), 256);
    for (uint32_t code = 0; code < 256; ++code) {
      EXPECT_TRUE(identical(decode(format_of(dtype_named(name)), code),
                            std::stod(tables[name][code].get<std::string>())))
          << name << code;
    }
  }
}

TEST(Formats, SixteenBitCodesMatchTheCompilersTypes) {
  for (uint32_t code = 0; code < 65536; ++code) {
    ASSERT_TRUE(identical(decode(kF16, code),
                          static_cast<double>(std::bit_cast<_Float16>(static_cast<uint16_t>(code)))))
        << code;
    ASSERT_TRUE(identical(decode(kBF16, code), std::bit_cast<float>(code << 16U))) << code;
  }
}

TEST(Formats, EveryCodeSurvivesARoundTripThroughATensor) {
  for (const DType dtype : kNarrow) {
    const Format format = format_of(dtype);
    const Tensor one = Tensor::zeros(dtype, {1});
    for (uint32_t code = 0; code < 2 * format.sign_bit(); ++code) {
      const double value = decode(format, code);
      ASSERT_EQ(format.is_finite(code), std::isfinite(value));
      if (std::isinf(value) && is_fp8(dtype)) continue;  // a store saturates
      one.write(one.data, value);
      ASSERT_TRUE(identical(one.real(0), value)) << name_of(dtype) << code;
      ASSERT_TRUE(std::isnan(value) || encode(format, value) == code);
    }
  }
}

// Rows are read, and searched for NaN, a vector at a time.
TEST(Formats, RowsAgreeWithSingleCodes) {
  for (const DType dtype : kNarrow) {
    const Format format = format_of(dtype);
    const Tensor all = Tensor::zeros(dtype, {2 * format.sign_bit()});
    for (uint32_t code = 0; code < all.numel(); ++code) std::memcpy(all.at(code), &code, size_of(dtype));
    std::vector<double> values(all.numel());
    all.read_row(all.data, values.data());
    const Tensor row = Tensor::zeros(dtype, {131});
    for (uint32_t code = 0; code < all.numel(); ++code) {
      ASSERT_TRUE(identical(values[code], decode(format, code))) << name_of(dtype) << code;
      const int64_t place = code % row.shape[0];
      std::memcpy(row.at(place), &code, size_of(dtype));
      ASSERT_EQ(row.first_non_finite(row.data), std::isfinite(values[code]) ? -1 : place)
          << name_of(dtype) << code;
      row.write(row.at(place), 1);
    }
  }
}

// At each code, at each tie, and next to the ties, where a detour through fp32 would round twice.
TEST(Formats, RowsAreRoundedAsSingleNumbersAre) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const Format format = format_of(dtype);
    std::vector<double> values{kInfinity, -1e300, 1e-300, 5e-324};
    const uint32_t stride = dtype == DType::f32 ? 65537 : 1;
    for (uint32_t code = 0; code <= format.largest_code(); code += stride) {
      const double low = decode(format, code);
      const double tie = code < format.largest_code() ? (low + decode(format, code + 1)) / 2
                                                      : low + (low - decode(format, code - 1)) / 2;
      for (const double value : {low, tie, std::nextafter(tie, 0), std::nextafter(tie, kInfinity)})
        values.push_back(code % 3 == 0 ? -value : value);
    }
    values.insert(values.end(), {1, -kNaN, 2, 3});
    const Tensor row = Tensor::zeros(dtype, {std::ssize(values)});
    row.write_row(row.data, values.data());
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t code = encode(format, values[i]);
      ASSERT_EQ(std::memcmp(row.at(i), &code, size_of(dtype)), 0) << name_of(dtype) << " " << values[i];
    }
  }
}

TEST(Formats, EveryBoundaryRoundsToNearestEven) {
  for (const DType dtype : kNarrow) {
    const Format format = format_of(dtype);
    for (uint32_t code = 0; code < format.largest_code(); ++code) {
      const double middle = (decode(format, code) + decode(format, code + 1)) / 2;
      for (const auto& [value, wanted] : {std::pair{std::nextafter(middle, 0.0), code},
                                          {middle, code + code % 2},
                                          {std::nextafter(middle, kInfinity), code + 1}}) {
        ASSERT_EQ(encode(format, value), wanted) << name_of(dtype) << value;
        ASSERT_EQ(encode(format, -value),
                  wanted == 0 && dtype == DType::e4m3fnuz ? 0 : wanted | format.sign_bit());
      }
    }
  }
}

TEST(Formats, Fp8SaturatesAndTheOthersOverflow) {
  for (const auto& [format, most] : {std::pair{kE4M3FN, 448.0}, {kE4M3FNUZ, 240.0}, {kE5M2, 57344.0}}) {
    for (const double value : {most, most * 1.2, 1e300, kInfinity}) {
      EXPECT_EQ(decode(format, encode(format, value)), most);
      EXPECT_EQ(decode(format, encode(format, -value)), -most);
    }
  }
  EXPECT_EQ(decode(kF16, encode(kF16, std::nextafter(65520.0, 0.0))), 65504);
  EXPECT_EQ(decode(kF16, encode(kF16, 65520)), kInfinity);
  EXPECT_EQ(decode(kBF16, encode(kBF16, -0x1.ffp127)), -kInfinity);
  EXPECT_EQ(encode(kBF16, std::nextafter(0x1.ffp127, 0.0)), kBF16.largest_code());
  EXPECT_EQ(encode(kF16, 5e-324), 0);
}

TEST(Formats, Fp32MatchesTheHardware) {
  for (uint64_t code = 0; code < kF32.largest_code(); code += 4099) {
    const double low = std::bit_cast<float>(static_cast<uint32_t>(code));
    const double middle = (low + std::bit_cast<float>(static_cast<uint32_t>(code + 1))) / 2;
    ASSERT_EQ(decode(kF32, code), low);
    for (const double value :
         {low, middle, std::nextafter(middle, 0.0), -std::nextafter(middle, kInfinity)}) {
      ASSERT_EQ(encode(kF32, value), std::bit_cast<uint32_t>(static_cast<float>(value)));
    }
  }
}

}  // namespace
}  // namespace attncheck::testing
