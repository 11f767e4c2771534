#include "harness/backend/selftest.h"

#include <cmath>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/types/placement.h"

namespace attncheck {
namespace {

constexpr int64_t kThreads = 256;

template <class Make>
Tensor tensor_of(DType dtype, const Shape& shape, Make make) {
  const Tensor flat = Tensor::zeros(dtype, {checked_bytes(dtype, shape) / size_of(dtype)});
  for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), make(i));
  return flat.reshaped(shape);
}

// The rows of each output. All but the functions must match bit for bit.
const std::vector<std::pair<std::string, Names>> kOutputs{
    {"warp",
     {"shuffle", "reduction over a warp", "ballot, lanes 0 to 31", "ballot, lanes 32 to 63",
      "a uniform value"}},
    {"atomics", {"shared atomic_add", "shared atomic_max", "global atomic_add", "global atomic_max"}},
    {"packed", {"rounding to f16", "rounding to bf16"}},
    {"functions", {"exp2", "log2", "tanh", "the larger of two"}},
    {"staged",
     {"staging e4m3fn", "staging e4m3fnuz", "staging e5m2", "staging e4m3fn as f16",
      "staging e4m3fnuz as f16", "staging e5m2 as f16"}},
    {"products",
     {"f16 product", "f16 product, transposed", "f16 product of a product", "f16 product of subnormals",
      "bf16 product", "bf16 product, transposed", "bf16 product of a product",
      "bf16 product of small numbers"}}};

// What the verdict allows an fp32 kernel's exp and tanh.
constexpr double kFunctionTolerance = 0x1p-19;

}  // namespace

// Matrix operands are small integers, or such integers times a power of two, so every sum is exact in any
// order.
Call primitives_call(int64_t seed) {
  const KeyedRandom random(seed);
  const auto operand = [&](int64_t i) {
    return static_cast<double>(random("matrix")[i].below(7) - 3) * (i % 40 >= 16 ? 0x1p-20 : 1);
  };
  Call call{.op = "primitives", .placement = {.seed = seed}};
  call.inputs["words"] = tensor_of(DType::i32, {kThreads}, [&](int64_t i) {
    return static_cast<double>(random("word")[i].below(1 << 20));
  });
  call.inputs["reals"] = tensor_of(DType::f32, {kThreads}, [&](int64_t i) {
    const double x = random("real")[i].uniform(-12, 12);
    return i % 3 == 0 ? x
                      : std::ldexp(std::round(std::ldexp(x, i % 3 == 1 ? 5 : 8)),
                                   i % 3 == 1 ? -5 : -8);  // with ties
  });
  for (const DType dtype : {DType::f16, DType::bf16})
    call.inputs[name_of(dtype)] = tensor_of(dtype, {32, 40}, operand);
  for (const DType dtype : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}) {
    call.inputs[name_of(dtype)] = tensor_of(dtype, {32, dtype == DType::e5m2 ? 56 : 64}, [&](int64_t i) {
      const double value = decode(format_of(dtype), i % 256);
      return dtype == DType::e5m2 && std::isnan(value) ? 0 : value;  // only its NaNs have no fixed bits
    });
  }
  call.outputs = {{"warp", Tensor::zeros(DType::i32, {5, kThreads})},
                  {"atomics", Tensor::zeros(DType::i32, {4})},
                  {"packed", Tensor::zeros(DType::i32, {2, kThreads})},
                  {"functions", Tensor::zeros(DType::f32, {4, kThreads})},
                  {"staged", Tensor::zeros(DType::i32, {6, kThreads, 4})},
                  {"products", Tensor::zeros(DType::f32, {8, 16, 16})}};
  for (const auto& output : call.outputs) fill_unwritten(output.second);
  return call;
}

std::vector<PrimitiveResult> compare_primitives(const Tensors& device, const Tensors& emulated) {
  std::vector<PrimitiveResult> results;
  for (const auto& [output, names] : kOutputs) {
    const Shape shape{std::ssize(names), device.at(output).numel() / std::ssize(names)};
    const Tensor got = device.at(output).reshaped(shape);
    const Tensor wanted = emulated.at(output).reshaped(shape);
    const double tolerance = output == "functions" ? kFunctionTolerance : 0;
    for (int64_t row = 0; row < shape[0]; ++row) {
      results.push_back({names[row], ""});
      for (int64_t i = shape[1] - 1; i >= 0; --i) {
        if (std::abs(got.real(row, i) - wanted.real(row, i)) <= tolerance * std::abs(wanted.real(row, i)))
          continue;
        results.back().difference = fmt::format("element {} is {}, but the emulator gives {}", i,
                                                got.real(row, i), wanted.real(row, i));
      }
    }
  }
  return results;
}

}  // namespace attncheck
