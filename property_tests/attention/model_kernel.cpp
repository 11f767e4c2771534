#include "property_tests/attention/model_kernel.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/attention/attention.h"

namespace attncheck::testing {
namespace {

constexpr int64_t kTile = 32;
constexpr int64_t kSplits = 3;
constexpr float kNothing = -INFINITY;

struct Rounder {
  std::optional<Format> format;
  bool truncates = false;
  bool flushes = false;

  float operator()(double x) const {
    if (!format || x == 0) return static_cast<float>(x);
    int exponent = 0;
    std::frexp(x, &exponent);
    if (flushes && exponent - 1 < 1 - format->bias) return 0;
    const double step = std::ldexp(1.0, std::max(exponent - 1, 1 - format->bias) - format->mantissa_bits);
    return static_cast<float>((truncates ? std::trunc(x / step) : std::nearbyint(x / step)) * step);
  }
};

struct State {
  float top = kNothing;
  float total = 0;
  std::vector<float> sum;

  void raise(float x) {
    if (x <= top) return;
    const float shrink = std::exp(top - x);
    top = x;
    total *= shrink;
    for (float& value : sum) value *= shrink;
  }
};

class Model {
 public:
  Model(const Contract& contract, Mistake mistake, const AttentionArgs& args)
      : contract_(contract), mistake_(mistake), args_(args) {}

  // Returns the LSE.
  float solve(const reference::Head& head, int64_t row, double* out) const {
    const auto [begin, end] = head.range(row);
    const int64_t size = round_up(ceil_div(end - begin, kSplits), kTile);
    State merged{.sum = std::vector<float>(head.head_dim_v)};
    const Rounder partial = rounder("partials", contract_.arithmetic.partials);
    const auto sink = static_cast<float>(head.sink(row));
    for (int64_t first = begin; first < end; first += size) {
      State split = attend(head, row, first,
                           std::min(mistake_ == Mistake::drops_last_key ? end - 1 : end, first + size));
      if (split.total == 0) continue;
      if (mistake_ == Mistake::sink_in_every_split && first > begin) add_sink(split, sink);
      const float lse = split.top + std::log(split.total);
      merged.raise(lse);
      const float weight = std::exp(lse - merged.top);
      merged.total += weight;
      for (size_t c = 0; c < merged.sum.size(); ++c)
        merged.sum[c] += weight * partial(split.sum[c] / split.total);
    }
    const float keys_lse = merged.top + std::log(merged.total);
    add_sink(merged, sink);
    const Rounder output = rounder("out", name_of(args_.out_dtype));
    for (size_t c = 0; c < merged.sum.size(); ++c)
      out[c] = merged.total == 0 ? 0 : output(merged.sum[c] / merged.total);
    return contract_.conventions.sink_in_lse ? merged.top + std::log(merged.total) : keys_lse;
  }

 private:
  Rounder rounder(const char* what, std::string format, bool is_operand = false) const {
    if (format == "auto")
      format = args_.q.dtype == DType::f32 ? "f32" : args_.q.dtype == DType::f16 ? "f16" : "bf16";
    if (format == "input") format = name_of(args_.q.dtype);
    if (format == "none") return {};
    return {format == "tf32" ? Format{8, 10, 127, Specials::ieee} : format_of(dtype_named(format)),
            contains(contract_.arithmetic.truncated, what),
            is_operand && contract_.arithmetic.flushes_subnormals};
  }

  static void add_sink(State& state, float sink) {
    state.raise(sink);
    if (sink > kNothing) state.total += std::exp(sink - state.top);
  }

  float logit(const reference::Head& head, const std::vector<double>& q, int64_t j) const {
    const Contract::Arithmetic& a = contract_.arithmetic;
    const Rounder query = rounder("query", a.query);
    const Rounder kv = rounder("kv", a.kv);
    std::vector<double> k(head.head_dim);
    head.key(j, k.data());
    const double key_scale = kv.format ? head.key_scale : 1;
    const double query_scale = query.format ? head.scale / key_scale : 1;
    float x = 0;
    for (size_t d = 0; d < k.size(); ++d) x += query(q[d] * query_scale) * kv(k[d] * key_scale);
    x *= static_cast<float>(head.scale / key_scale / query_scale);
    if (mistake_ == Mistake::scale_one_percent_off) x *= 1.01F;
    if (mistake_ == Mistake::logits_in_16_bits) x = Rounder{kBF16}(x);
    if (head.softcap == 0) return x;
    const float capped = std::tanh(x / static_cast<float>(head.softcap));
    return static_cast<float>(head.softcap) *
           (args_.q.dtype == DType::f32 ? capped : Rounder{Format{8, 11, 127, Specials::ieee}}(capped));
  }

  State attend(const reference::Head& head, int64_t row, int64_t begin, int64_t end) const {
    const Contract::Arithmetic& a = contract_.arithmetic;
    const Rounder weights = rounder("weights", a.weights, true);
    const Rounder kv = rounder("kv", a.kv);
    const Rounder accumulator{Format{8, static_cast<int>(a.accumulator_bits) - 1, 127, Specials::ieee}, true};
    State state{.sum = std::vector<float>(head.head_dim_v)};
    std::vector<double> q(head.head_dim), v(head.head_dim_v);
    head.query(row, q.data());
    for (int64_t first = begin; first < end; first += kTile) {
      std::vector<double> x(std::min(kTile, end - first));
      head.bias(row, first, x);
      for (int64_t i = 0; i < std::ssize(x); ++i) {
        if (x[i] > kNothing) x[i] = static_cast<float>(x[i]) + logit(head, q, first + i);
        state.raise(static_cast<float>(x[i]));
      }
      std::vector<float> tile(v.size());
      for (int64_t i = 0; i < std::ssize(x); ++i) {
        if (x[i] == kNothing) continue;
        const float weight = std::exp(static_cast<float>(x[i]) - state.top);
        const double rounded = weights(weight * a.weight_scale) / a.weight_scale;
        state.total += weight;
        head.value(first + i, v.data());
        for (size_t c = 0; c < v.size(); ++c)
          tile[c] = accumulator(tile[c] + rounded * kv(v[c] * head.value_scale));
      }
      for (size_t c = 0; c < v.size(); ++c) state.sum[c] += tile[c];
    }
    return state;
  }

  const Contract& contract_;
  Mistake mistake_;
  const AttentionArgs& args_;
};

double in_convention(double lse, const Contract::Conventions& conventions) {
  if (lse == kNothing)
    return conventions.empty_lse == "+inf" ? kInfinity : conventions.empty_lse == "0" ? 0 : lse;
  return conventions.lse_base == "2" ? lse / std::numbers::ln2 : lse;
}

}  // namespace

Executor model_kernel(const Contract& behaviour, Mistake mistake) {
  return [behaviour, mistake](const Case& call) {
    const Contract::Conventions& conventions = behaviour.conventions;
    AttentionArgs args = AttentionArgs::read(call.inputs, call.params);
    if (conventions.window == "count" && args.window_left > 0) --args.window_left;
    const bool adds_position = conventions.alibi_lse == "key_position" && args.causal && !args.custom_mask;
    std::vector<double> offsets(args.tokens() * args.heads());
    for (const Request& request : requests_of(args)) {
      for (int64_t n = 0; adds_position && args.alibi_slopes && n < request.queries * args.heads(); ++n) {
        offsets[request.first_token * args.heads() + n] =
            args.alibi_slopes->real(request.index, n % args.heads()) *
            static_cast<double>(request.query_position(n / args.heads()));
      }
    }
    const Tensor out = call.actual.at("out");
    std::vector<double> values(args.head_dim_v());
    for (const auto& head : reference::attention_problem(args).parts) {
      for (int64_t row = 0; row < head->rows; ++row) {
        const double lse =
            Model(behaviour, mistake, args).solve(*head, row, values.data()) + offsets[head->output_row(row)];
        const int64_t t = head->output_row(row) / args.heads();
        const int64_t h = head->output_row(row) % args.heads();
        out.write_row(out.at(t, h), values.data());
        if (!call.actual.contains("lse")) continue;
        const Tensor& lses = call.actual.at("lse");
        lses.write(conventions.lse_layout == "HT" ? lses.at(h, t) : lses.at(t, h),
                   in_convention(lse, conventions));
      }
    }
    return Execution{{}, call.actual};
  };
}

}  // namespace attncheck::testing
