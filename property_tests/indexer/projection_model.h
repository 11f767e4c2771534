// `index_project` as engines compute it: fp32 throughout, with a rounding to bf16 after each step.
#pragma once

#include <numbers>
#include <numeric>

#include "core/indexer/index_project.h"
#include "harness/types/call.h"
#include "reference/codes.h"

namespace attncheck::testing {

struct ProjectionModel {
  using Floats = std::vector<float>;

  // Choices that are all right.
  bool rounds_steps = true;
  bool bf16_rope = false;  // its table, and each product
  bool truncates_sums = false;
  bool one_pass_variance = false;
  bool angles_by_exp = false;

  // Faults.
  float epsilon = 1e-6F;
  bool keeps_mean = false;
  bool unbiased_variance = false;
  bool rotates_last = false;
  bool bf16_frequencies = false;
  bool bf16_sums = false;
  bool rectifies_gate = false;

  static float bf16(float x) {
    const auto bits = std::bit_cast<uint32_t>(x);
    return std::bit_cast<float>((bits + 0x7fffU + (bits >> 16U & 1U)) & 0xffff0000U);
  }
  float step(float x) const { return rounds_steps ? bf16(x) : x; }

  Floats product(const std::vector<double>& x, const Tensor& weights, int64_t first, int64_t count) const {
    Floats out;
    for (int64_t i = first; i < first + count; ++i) {
      const std::vector<double> row = reference::row_of(weights, weights.at(i));
      const double *w = row.data(), *v = x.data();
      float sum = 0;
      for (size_t j = 0, n = x.size(); j < n; ++j) {
        const double exact = sum + w[j] * v[j];
        sum = static_cast<float>(exact);
        if (truncates_sums && (exact > 0 ? sum > exact : sum < exact)) sum = std::nextafter(sum, 0.0F);
        if (bf16_sums && j % 16 == 15) sum = bf16(sum);
      }
      out.push_back(step(sum));
    }
    return out;
  }

  Floats normalized(Floats x, const IndexProjectArgs& a) const {
    const auto d = static_cast<float>(x.size());
    const float mean = keeps_mean ? 0 : std::accumulate(x.begin(), x.end(), 0.0F) / d;
    float squares = 0;
    for (const float value : x)
      squares += one_pass_variance ? value * value : (value - mean) * (value - mean);
    const float variance = squares / (unbiased_variance ? d - 1 : d) - (one_pass_variance ? mean * mean : 0);
    for (size_t j = 0; j < x.size(); ++j) {
      x[j] =
          step((x[j] - mean) / std::sqrt(variance + epsilon) * static_cast<float>(a.k_norm_weight.real(j)) +
               static_cast<float>(a.k_norm_bias.real(j)));
    }
    return x;
  }

  float frequency(const Rope& rope, int64_t pair) const {
    const auto i = static_cast<float>(pair), r = static_cast<float>(rope.dim),
               theta = static_cast<float>(rope.theta);
    float f = angles_by_exp ? std::exp(2 * i * (-std::log(theta) / r)) : 1 / std::pow(theta, 2 * i / r);
    if (rope.yarn_factor > 1) {
      const double base = std::log(static_cast<double>(rope.yarn_original_len) / 2 / std::numbers::pi);
      const double per_pair = 2 * std::log(rope.theta) / r;
      const auto lo = static_cast<float>(std::max(0.0, std::floor((base - std::log(32)) / per_pair)));
      const auto hi = static_cast<float>(std::min<double>(r - 1, std::ceil(base / per_pair)));
      const float kept = 1 - std::clamp((i - lo) / std::max(hi - lo, 0.001F), 0.0F, 1.0F);
      f = f / static_cast<float>(rope.yarn_factor) * (1 - kept) + f * kept;
    }
    return bf16_frequencies ? bf16(f) : f;
  }

  void finish(Floats x, const IndexProjectArgs& a, int64_t token, const Tensor& out) const {
    const auto part = [&](float value) { return bf16_rope ? bf16(value) : value; };
    float* rotated = x.data() + (rotates_last ? a.head_dim() - a.rope.dim : 0);
    for (int64_t i = 0; i < a.rope.dim / 2; ++i) {
      float& u = rotated[a.rope.interleaved ? 2 * i : i];
      float& v = rotated[a.rope.interleaved ? 2 * i + 1 : i + a.rope.dim / 2];
      const float angle = static_cast<float>(a.positions.integer(token)) * frequency(a.rope, i);
      const float cos = part(std::cos(angle)), sin = part(std::sin(angle));
      std::tie(u, v) = std::pair(step(part(u * cos) - part(v * sin)), step(part(v * cos) + part(u * sin)));
    }
    for (size_t bit = x.size() / 2; a.hadamard && bit > 0; bit /= 2) {
      const Floats before = x;
      for (size_t j = 0; j < x.size(); ++j)
        x[j] = before[j ^ bit] + ((j & bit) == 0 ? before[j] : -before[j]);
    }
    for (size_t j = 0; j < x.size(); ++j)
      out.write(out.at(j), a.hadamard ? part(x[j]) / std::sqrt(static_cast<float>(x.size())) : x[j]);
  }

  CallResult operator()(const Call& call) const {
    const auto a = IndexProjectArgs::read(call.inputs, call.params);
    const int64_t d = a.head_dim();
    const Tensor& gate = call.outputs.at("gate");
    for (int64_t t = 0; t < a.tokens(); ++t) {
      std::vector<double> hidden = reference::row_of(a.hidden, a.hidden.at(t));
      for (int64_t j = 0; a.hidden_scale && j < a.hidden_dim(); ++j)
        hidden[j] = step(static_cast<float>(
            hidden[j] * a.hidden_scale->real(t, j * a.hidden_scale->shape[1] / a.hidden_dim())));
      finish(normalized(product(hidden, a.wk, 0, d), a), a, t, call.outputs.at("k").select(0, t));
      const std::vector<double> latent = reference::row_of(a.q_latent, a.q_latent.at(t));
      for (int64_t h = 0; h < a.heads(); ++h) {
        finish(product(latent, a.wq, h * d, d), a, t, call.outputs.at("q").select(0, t).select(0, h));
        const float sum = product(hidden, a.w_gate, h, 1)[0];
        const float g =
            step(step(sum / std::sqrt(static_cast<float>(a.heads()))) / std::sqrt(static_cast<float>(d)));
        gate.write(gate.at(t, h), rectifies_gate ? std::max(g, 0.0F) : g);
      }
    }
    return {{}, call.outputs};
  }
};

}  // namespace attncheck::testing
