// Rows of attention on which rounding errors go together, and so test what the bound assumes.
#pragma once

#include <cmath>

#include "core/keyed_random.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {

// Every number starts as a normal one. A family then changes key j and its value, a channel at a time.
struct HardKey {
  KeyedRandom random;  // of the case
  int64_t j;
  int64_t keys;
  int64_t c;

  double noise(const char* label) const { return random(label)[j][c].normal(); }
  double of_token(const char* label) const {
    return random(label)[random("token")[j].below(2 + random("tokens").below(30))][c].normal();
  }
  double of_two_factors(const char* label) const {
    return (random("f")[j].normal() * random(label)[c].normal() +
            random("g")[j].normal() * random(label)[~c].normal()) /
           1.4;
  }
  double striped(int64_t width) const {
    return (j / width % 2 == 0 ? 1 : -0.98) * (1 + random[c].normal() / 10);
  }
};

struct HardFamily {
  using Number = double (*)(const HardKey&);
  static double any_key(const HardKey& at) { return at.noise("k"); }
  static double any_value(const HardKey& at) { return at.noise("v"); }

  const char* name;
  double spread = 1;  // of the logits
  Number k = any_key;
  Number v = any_value;
  Number raise = nullptr;  // added to the key's logit
};

inline double one_key_raised(const HardKey& at) { return at.j == at.random("raised").below(at.keys) ? 3 : 0; }

inline const std::vector<HardFamily> kHardFamilies{
    {"normal"},
    {"sharp", 6},
    {"nearly flat", 1e-3},
    {"flat", 0},
    {.name = "offset", .v = [](const HardKey& at) { return 1 + at.noise("v") / 4; }},
    {.name = "skewed", .v = [](const HardKey& at) { return std::pow(at.noise("v"), 2) - 1; }},
    {.name = "two values", .v = [](const HardKey& at) { return at.noise("v") > 0.43 ? 1.5 : -0.75; }},
    {.name = "tiny values", .v = [](const HardKey& at) { return at.noise("v") / 4096; }},
    {.name = "outliers",
     .v = [](const HardKey& at) { return at.noise("v") * (at.noise("large") > 3 ? 100 : 1); }},
    {.name = "comb", .spread = 0.05, .v = [](const HardKey& at) { return at.j % 32 == at.c ? 1.0 : 0.0; }},
    {.name = "V is K", .v = HardFamily::any_key},
    {"two factors", 1, [](const HardKey& at) { return at.of_two_factors("k"); },
     [](const HardKey& at) { return at.of_two_factors("v"); }},
    {"few tokens", 1, [](const HardKey& at) { return at.of_token("k"); },
     [](const HardKey& at) { return at.of_token("v"); }},
    {"few tokens, jittered", 1, [](const HardKey& at) { return at.of_token("k") + at.noise("k") / 250; },
     [](const HardKey& at) { return at.of_token("v"); }},
    {"few keys, many values", 1, [](const HardKey& at) { return at.of_token("k"); },
     [](const HardKey& at) { return at.of_token("v") + at.noise("v"); }},
    {"two halves", 1e-3, HardFamily::any_key,
     [](const HardKey& at) { return (2 * at.j < at.keys ? 1 : -1) + at.noise("v") / 50; }, one_key_raised},
    {"stripes of 1", 1e-3, HardFamily::any_key, [](const HardKey& at) { return at.striped(1); },
     one_key_raised},
    {"stripes of 256", 1, HardFamily::any_key, [](const HardKey& at) { return at.striped(256); },
     one_key_raised},
    {"V follows the logit", 0, HardFamily::any_key,
     [](const HardKey& at) {
       return std::sin(at.random("x")[at.j].normal() * at.random("pace")[at.c].uniform(0, 40));
     },
     [](const HardKey& at) { return at.random("x")[at.j].normal(); }},
    {.name = "sink",
     .raise = [](const HardKey& at) { return at.j == 0 ? std::log(static_cast<double>(at.keys)) : 0; }},
    {"sink, then skewed", 0.3, HardFamily::any_key,
     [](const HardKey& at) { return (at.noise("v") > 0.6745 ? 1.5 : -0.5) * (1 + 0.3 * at.noise("size")); },
     [](const HardKey& at) { return at.j == 0 ? std::log(static_cast<double>(at.keys)) + 0.5 : 0; }},
    {"one large, then nearly opposite", 0, HardFamily::any_key,
     [](const HardKey& at) {
       return at.j == 0 ? 10 * at.noise("v")
                        : (at.j % 2 == 0 ? 1.002 : -1) * at.random[at.c].uniform(0.5, 1.5);
     }},
    {.name = "rising",
     .raise =
         [](const HardKey& at) { return 8.0 * static_cast<double>(at.j) / static_cast<double>(at.keys); }},
    {.name = "shifted", .raise = [](const HardKey& /*at*/) { return 100.0; }},
};

// One request with one query, whose heads share a KV head. Channel 0 of a key raises its logit.
inline Case hard_case(const HardFamily& family, KeyedRandom random, int64_t keys, DType dtype, DType kv_dtype,
                      int64_t heads = 2, int64_t width = 32) {
  const double scale = 1 / std::sqrt(static_cast<double>(width));
  const double descale = dtype == kv_dtype ? 1 : 0.37;
  const bool raised = family.raise != nullptr;
  std::vector<double> q(heads * width), k(keys * width), v(keys * width);
  for (int64_t i = 0; i < heads * width; ++i)
    q[i] = raised && i % width == 0 ? 1 / scale : family.spread * random("q")[i].normal();
  for (int64_t i = 0; i < keys * width; ++i) {
    const HardKey at{random, i / width, keys, i % width};
    k[i] = (raised && at.c == 0 ? family.raise(at) : family.k(at)) / descale;
    v[i] = family.v(at) / descale;
  }
  Case c{.op = "attention",
         .inputs = {{"q", tensor(dtype, {1, heads, width}, q)},
                    {"k", tensor(kv_dtype, {keys, 1, width}, k)},
                    {"v", tensor(kv_dtype, {keys, 1, width}, v)},
                    {"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})},
                    {"cu_seqlens_k", Tensor::of(DType::i32, {0, keys})}}};
  if (descale != 1) c.inputs["k_descale"] = c.inputs["v_descale"] = tensor(DType::f32, {1}, {descale});
  return c;
}

}  // namespace attncheck::testing
