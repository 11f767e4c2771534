// The indexer's products, on a model of a matrix unit that aligns its terms by their stored exponents.
#include "core/keyed_random.h"
#include "property_tests/indexer/runs.h"
#include "reference/codes.h"

namespace attncheck::testing {
namespace {

// Each block of terms, and the accumulator, is cut toward zero `fraction` bits below the largest exponent.
struct AligningUnit {
  DType dtype;
  size_t block;
  int fraction;
  int bits;  // of the accumulator
  bool flushes = false;

  double dot(const std::vector<double>& a, const std::vector<double>& b) const {
    const int least = 1 - format_of(dtype).bias;
    const auto cut = [](double x, int exponent) {
      return std::ldexp(std::trunc(std::ldexp(x, -exponent)), exponent);
    };
    const auto counts = [&](double x) { return x != 0 && (!flushes || std::ilogb(x) >= least); };
    double sum = 0;
    for (size_t first = 0; first < a.size(); first += block) {
      std::vector<double> terms{sum};
      int top = sum == 0 ? -300 : std::ilogb(sum);
      for (size_t i = first; i < std::min(a.size(), first + block); ++i) {
        if (!counts(a[i]) || !counts(b[i])) continue;
        terms.push_back(a[i] * b[i]);
        top = std::max(top, std::max(std::ilogb(a[i]), least) + std::max(std::ilogb(b[i]), least));
      }
      sum = 0;
      for (const double term : terms) sum += cut(term, top - fraction);
      if (sum != 0) sum = cut(sum, std::ilogb(sum) + 1 - bits);
    }
    return sum;
  }
};

constexpr AligningUnit kAmpereUnit{DType::f16, 8, 24, 24};
constexpr AligningUnit kAdaFp8Unit{DType::e4m3fn, 16, 13, 14};

Tensor normal_rows(DType dtype, const Shape& shape, double size, const char* name) {
  std::vector<double> values(Tensor::zeros(dtype, shape).numel());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = size * KeyedRandom(seed())(name)[i].normal();
  return tensor(dtype, shape, values);
}

Verdict logits_verdict(const AligningUnit& unit, double q_size, double k_size, double factor = 1) {
  constexpr int64_t kKeys = 2000;
  const Tensor q = normal_rows(unit.dtype, {1, 1, 16}, q_size, "q");
  const Tensor k = normal_rows(unit.dtype, {kKeys, 16}, k_size, "k");
  std::vector<double> logits;
  for (int64_t j = 0; j < kKeys; ++j)
    logits.push_back(factor *
                     std::max(unit.dot(reference::row_of(q, q.data), reference::row_of(k, k.at(j))), 0.0));
  const Case c{"index_logits",
               {},
               {{"q", q},
                {"weights", Tensor::full(DType::f32, {1, 1}, 1)},
                {"k", k},
                {"ks", ints({0})},
                {"ke", ints({kKeys})}}};
  return verdict_on(c, {{"logits", tensor(DType::f32, {1, kKeys}, logits)}},
                    fmt::format(R"({{"arithmetic": {{"accumulator_bits": {}}}}})", unit.bits));
}

TEST(IndexerOnMatrixUnits, SubnormalOperandsPass) {
  for (const double size : {1.0, 1e-5, 1e-6, 1e-7}) {
    EXPECT_EQ(logits_verdict(kAmpereUnit, size, 1).outcome, Outcome::pass) << size;
    EXPECT_EQ(logits_verdict(kAmpereUnit, 1, size).outcome, Outcome::pass) << size;
    EXPECT_TRUE(logits_verdict(kAmpereUnit, size, 1, 1.01).failed()) << size;
  }
  for (const double size : {64.0, 0.01, 0.002}) {
    EXPECT_EQ(logits_verdict(kAdaFp8Unit, size, 64).outcome, Outcome::pass) << size;
    EXPECT_EQ(logits_verdict(kAdaFp8Unit, 64, size).outcome, Outcome::pass) << size;
  }
}

// With hidden numbers so small that all are subnormal. Zero weights leave q and k at 0.
Verdict gate_verdict(const AligningUnit& unit, const std::string& arithmetic) {
  constexpr int64_t kHeads = 256;
  const Tensor hidden = normal_rows(DType::f16, {1, 16}, 1e-7, "hidden");
  const Tensor w_gate = normal_rows(DType::f16, {kHeads, 16}, 1, "w_gate");
  const auto zeros = [](const Shape& shape) { return Tensor::zeros(DType::f16, shape); };
  const Case c{"index_project",
               {{"rope_dim", int64_t{0}}, {"hadamard", false}},
               {{"hidden", hidden},
                {"w_gate", w_gate},
                {"q_latent", zeros({1, 1})},
                {"wq", zeros({kHeads, 1})},
                {"wk", zeros({1, 16})},
                {"k_norm_weight", zeros({1})},
                {"k_norm_bias", zeros({1})},
                {"positions", ints({0})}}};
  std::vector<double> gates;
  for (int64_t h = 0; h < kHeads; ++h)
    gates.push_back(
        unit.dot(reference::row_of(hidden, hidden.data), reference::row_of(w_gate, w_gate.at(h))) / 16);
  return verdict_on(
      c,
      {{"q", Tensor::zeros(DType::bf16, {1, kHeads, 1})},
       {"k", Tensor::zeros(DType::bf16, {1, 1})},
       {"gate", tensor(DType::f32, {1, kHeads}, gates)}},
      R"({"supports": {"dtype": "f16"}, "arithmetic": {"activations": "f32")" + arithmetic + "}}");
}

TEST(IndexerOnMatrixUnits, AProjectionMayAlignSubnormalsButFlushesThemOnlyWhereDeclared) {
  EXPECT_EQ(gate_verdict(kAmpereUnit, "").outcome, Outcome::pass);
  AligningUnit flushing = kAmpereUnit;
  flushing.flushes = true;
  EXPECT_TRUE(gate_verdict(flushing, "").failed());
  EXPECT_FALSE(gate_verdict(flushing, R"(, "flushes_subnormals": true)").failed());
}

}  // namespace
}  // namespace attncheck::testing
