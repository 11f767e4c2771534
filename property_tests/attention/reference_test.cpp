// The reference against a plain long-double loop that reads the tensors by name and shares no code with it.
#include <cmath>

#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

using Real = long double;

class PlainAttention {
 public:
  explicit PlainAttention(const Case& c) : in_(c.inputs), params_(c.params), q_(in_.at("q")) {}

  Tensors solve() const {
    const Tensor& v = in_.at(has("v") ? "v" : "v_cache");
    const Tensor out = Tensor::zeros(DType::f64, {q_.shape[0], q_.shape[1], v.shape.back()});
    const Tensor lse = Tensor::zeros(DType::f64, {q_.shape[0], q_.shape[1]});
    lse.fill(-kInfinity);
    int64_t mask_start = 0;
    for (int64_t b = 0; b + 1 < in_.at("cu_seqlens_q").shape[0]; ++b) {
      for (int64_t i = 0; i < queries(b); ++i) {
        for (int64_t h = 0; h < q_.shape[1]; ++h) solve_row(b, i, h, mask_start + i * keys(b), out, lse);
      }
      mask_start += queries(b) * keys(b);
    }
    return {{"out", out}, {"lse", lse}};
  }

 private:
  bool has(const char* name) const { return in_.contains(name); }
  int64_t at(const char* name, int64_t i) const { return in_.at(name).integer(i); }
  double param(const char* name) const { return as_real(params_.at(name)).value_or(0); }
  bool hnd() const { return params_.at("layout") == Value("HND"); }
  int64_t page_size() const { return in_.at("k_cache").shape[hnd() ? 2 : 1]; }
  int64_t kv_heads() const {
    return has("k") ? in_.at("k").shape[1] : in_.at("k_cache").shape[hnd() ? 1 : 2];
  }
  int64_t queries(int64_t b) const { return at("cu_seqlens_q", b + 1) - at("cu_seqlens_q", b); }

  int64_t keys(int64_t b) const {
    if (has("k")) return at("cu_seqlens_k", b + 1) - at("cu_seqlens_k", b);
    if (has("seq_lens")) return at("seq_lens", b);
    const int64_t pages = at("kv_indptr", b + 1) - at("kv_indptr", b);
    return pages == 0 ? 0 : (pages - 1) * page_size() + at("kv_last_page_len", b);
  }

  std::vector<double> entry(const std::string& name, int64_t b, int64_t j, int64_t head) const {
    const Tensor& source = in_.at(has("k") ? name : name + "_cache");
    std::vector<double> row(source.shape.back());
    if (has("k")) {
      source.read_row(source.at(at("cu_seqlens_k", b) + j, head), row.data());
    } else {
      const int64_t page = has("seq_lens") ? in_.at("block_table").integer(b, j / page_size())
                                           : at("kv_indices", at("kv_indptr", b) + j / page_size());
      source.read_row(hnd() ? source.at(page, head, j % page_size()) : source.at(page, j % page_size(), head),
                      row.data());
    }
    return row;
  }

  Real scalar(const char* name, int64_t b, int64_t head, Real otherwise) const {
    if (!has(name)) return otherwise;
    const Tensor& t = in_.at(name);
    return t.rank() == 2 ? t.real(b, head) : t.real(t.shape[0] == 1 ? 0 : head);
  }

  int64_t position(int64_t b, int64_t j) const {
    const int64_t i = j - (keys(b) - queries(b));
    return has("positions") && i >= 0 ? at("positions", at("cu_seqlens_q", b) + i) : j;
  }

  void solve_row(int64_t b, int64_t i, int64_t h, int64_t mask_row, const Tensor& out,
                 const Tensor& lse) const {
    const int64_t t = at("cu_seqlens_q", b) + i;
    const int64_t g = h / (q_.shape[1] / kv_heads());
    const auto p = static_cast<double>(position(b, i + keys(b) - queries(b)));
    std::vector<std::pair<int64_t, Real>> logits;
    const Real sink = scalar("sinks", b, h, -kInfinity);
    Real top = sink;
    for (int64_t j = 0; j < keys(b); ++j) {
      const auto r = static_cast<double>(position(b, j));
      if (param("window_left") >= 0 && r < p - param("window_left")) continue;
      if (param("window_right") >= 0 && r > p + param("window_right")) continue;
      if (has("custom_mask") ? at("custom_mask", mask_row + j) == 0
                             : params_.at("causal") == Value(true) && r > p)
        continue;
      const std::vector<double> k = entry("k", b, j, g);
      Real x = 0;
      for (size_t d = 0; d < k.size(); ++d) x += Real{q_.real(t, h, d)} * k[d];
      x *= param("scale") * scalar("q_descale", b, g, 1) * scalar("k_descale", b, g, 1);
      if (param("softcap") > 0) x = param("softcap") * std::tanh(x / param("softcap"));
      logits.emplace_back(j, x - scalar("alibi_slopes", b, h, 0) * std::abs(p - r));
      top = std::max(top, logits.back().second);
    }
    if (top == -kInfinity) return;
    Real z = std::exp(sink - top);
    std::vector<Real> sum(out.shape[2]);
    for (const auto& [j, x] : logits) {
      const Real weight = std::exp(x - top);
      const std::vector<double> v = entry("v", b, j, g);
      z += weight;
      for (size_t d = 0; d < v.size(); ++d) sum[d] += weight * v[d];
    }
    for (size_t d = 0; d < sum.size(); ++d)
      out.write(out.at(t, h, d), static_cast<double>(scalar("v_descale", b, g, 1) * sum[d] / z));
    lse.write(lse.at(t, h), static_cast<double>(top + std::log(z)));
  }

  const Tensors& in_;
  const Params& params_;
  const Tensor& q_;
};

TEST(Reference, AttentionMatchesAPlainLoop) {
  const CaseSource source =
      source_of("attention", {}, R"({"supports": {"head_dim": {"max": 24}, "head_dim_v": {"max": 24},
                                                           "group": {"max": 5}, "lq": {"max": 40}, "batch": {"max": 5}}})");
  for_cases(source, 120, [&](const Case& c) {
    EXPECT_TRUE(close(PlainAttention(c).solve(), source.operation->reference(c)));
  });
}

TEST(Reference, MergeStatesMatchesAPlainLoop) {
  const CaseSource source = source_of("merge_states", {"head_dim_v=5"});
  for_cases(source, 60, [&](const Case& c) {
    const Tensor& outs = c.inputs.at("outs");
    const Tensor& lses = c.inputs.at("lses");
    const Tensor out = Tensor::zeros(DType::f64, {outs.shape[1], outs.shape[2], 5});
    const Tensor lse = Tensor::zeros(DType::f64, {outs.shape[1], outs.shape[2]});
    for (int64_t n = 0; n < out.numel(); ++n) {
      const Shape i = unravel(n, out.shape);
      Real total = -kInfinity;
      Real mean = 0;
      for (int64_t s = 0; s < outs.shape[0]; ++s) {
        const Real x = lses.real(s, i[0], i[1]);
        if (std::isinf(x)) continue;
        const Real merged = std::max(total, x) + std::log1p(std::exp(-std::abs(total - x)));
        mean = mean * std::exp(total - merged) + outs.real(s, i[0], i[1], i[2]) * std::exp(x - merged);
        total = merged;
      }
      out.write(out.at(i[0], i[1], i[2]), static_cast<double>(mean));
      lse.write(lse.at(i[0], i[1]), static_cast<double>(total));
    }
    EXPECT_TRUE(close({{"out", out}, {"lse", lse}}, source.operation->reference(c)));
  });
}

}  // namespace
}  // namespace attncheck::testing
