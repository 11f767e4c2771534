#include "harness/ops/indexer/projection_spec.h"

#include <numeric>

#include "core/error.h"
#include "core/indexer/hadamard.h"
#include "core/keyed_random.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

// value(the random stream of a row, a column) gives each element.
template <class Value>
Tensor matrix(DType dtype, int64_t rows, int64_t columns, KeyedRandom random, const Value& value) {
  Tensor all = Tensor::zeros(dtype, {rows, columns});
  std::vector<double> row(columns);
  for (int64_t i = 0; i < rows; ++i) {
    const KeyedRandom own = random[i];
    for (int64_t j = 0; j < columns; ++j) row[j] = value(own, j);
    all.write_row(all.at(i), row.data());
  }
  return all;
}

// Activations of about `size`. Sparse ones have a few columns, at the edges of tiles, that make the whole
// sum.
Tensor activations(Activations family, DType dtype, int64_t tokens, int64_t width, double size,
                   KeyedRandom random) {
  Tensor all = matrix(dtype, tokens, width, random, [&](KeyedRandom row, int64_t j) {
    return family == Activations::sparse ? 0
                                         : size * (row[j].normal() + (family == Activations::offset ? 1 : 0));
  });
  for (int64_t t = 0; t < tokens && family == Activations::sparse; ++t) {
    for (int64_t n = 0; n < 4; ++n) {
      const KeyedRandom pick = random[t]("needle")[n];
      const int64_t edge = 16 * pick("tile").below(ceil_div(width, 16)) - pick("side").below(2);
      const int64_t column = n == 0 ? width - 1 : n == 1 ? pick.below(width) : std::max<int64_t>(edge, 0);
      all.write(all.at(t, column), size * pick("height").uniform(1, 2) * (pick("sign").chance(0.5) ? 1 : -1));
    }
  }
  return all;
}

int64_t draw_groups(Draw& d, int64_t hidden_dim) {
  if (hidden_dim % 128 == 0 && d.chance(0.7)) return hidden_dim / 128;
  return std::gcd(hidden_dim, d.one_of({1, 2, 3, 4, 56}));
}

void draw_sizes(ProjectionSpec& s, Draw& d, const DrawContext& context) {
  // By index, so that every run has DeepSeek's layer, and its long sums and head size more often.
  const bool full = context.size == Size::full;
  const bool whole_layer = is_due(context, full ? 4 : 50, 3);
  const bool real = whole_layer || is_due(context, full ? 2 : 10, 1);
  s.heads = d.integer("heads", [&] {
    return whole_layer ? 64 : d.log_between(1, full ? 130 : real ? 3 : 70);
  });
  s.head_dim = d.integer("head_dim", [&] {
    if (real) return int64_t{128};
    const int64_t most = full || s.heads < 8 ? 256 : 32;
    return std::min(most,
                    !s.hadamard && d.chance(0.3) ? 8 * d.log_between(1, 32) : int64_t{8} << d.between(1, 5));
  });
  if (s.hadamard && !is_power_of_two(s.head_dim)) d.rule_out("head_dim");
  s.rope_dim = d.integer("rope_dim", [&] {
    if (real) return std::min<int64_t>(64, s.head_dim / 2 * 2);
    return d.chance(0.04) ? 0 : std::min(16 * d.between(1, s.head_dim / 16), s.head_dim / 2 * 2);
  });
  if (s.rope_dim % 2 != 0 || s.rope_dim > s.head_dim) d.rule_out("rope_dim");
  s.hidden_dim = d.integer("hidden_dim", [&] { return real ? 7168 : 8 * d.log_between(1, 40); });
  s.latent_dim = d.integer("latent_dim", [&] { return real ? 1536 : 8 * d.log_between(1, 20); });
}

}  // namespace

int64_t farthest_position(const IndexProjectArgs& args) {
  int64_t farthest = 0;
  for (int64_t t = 0; t < args.tokens(); ++t) farthest = std::max(farthest, args.positions.integer(t));
  return farthest;
}

SettingRows<ProjectionSpec, IndexProjectArgs> ProjectionSpec::settings() {
  using S = ProjectionSpec;
  using A = IndexProjectArgs;
  SettingRows<S, A> rows;
  rows.add(Setting::opt_in(Setting::choice("dtype", names_of(kOutputTypes)), "bf16"))
      .member(&S::dtype)
      .read([](const A& a) { return a.wq.dtype; })
      .weights({{"bf16", 2}, {"f16", 1}, {"f32", 1}});
  rows.add(Setting::flag("hadamard")).member(&S::hadamard).read(&A::hadamard).chance(0.6).shown();
  rows.add(Setting::choice("hidden_format", {"none", "e4m3fn", "e4m3fnuz", "e5m2"}, "none"))
      .read([](const A& a) { return is_fp8(a.hidden.dtype) ? name_of(a.hidden.dtype) : "none"; });
  rows.add(Setting::flag("hidden_scale")).input();
  rows.add(Setting::flag("wide_gate")).member(&S::wide_gate).read([](const A& a) {
    return a.w_gate.dtype != a.wq.dtype;
  });
  rows.add(Setting::flag("wide_norm")).member(&S::wide_norm).read([](const A& a) {
    return a.k_norm_weight.dtype != a.wq.dtype;
  });
  rows.add(Setting::integer("heads", 1, limits::kHeads)).classes(size_classes::kHeads).read(&A::heads);
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .tile(size_classes::kChannelTile)
      .read(&A::head_dim);
  rows.add(Setting::integer("hidden_dim", 1, kWidestRow)).read(&A::hidden_dim);
  rows.add(Setting::integer("latent_dim", 1, kWidestRow)).read(&A::latent_dim);
  rows.add(Setting::integer("rope_dim", 0, limits::kHeadDim)).read([](const A& a) { return a.rope.dim; });
  rows.add(Setting::choice("rope_style", {"neox", "interleaved"})).read([](const A& a) {
    return a.rope.interleaved ? "interleaved" : "neox";
  });
  rows.add(Setting::flag("yarn")).read([](const A& a) { return a.rope.yarn_factor > 1; });
  rows.add(Setting::flag("long_positions")).read([](const A& a) {
    return farthest_position(a) > kLongPosition;
  });
  rows.add(Setting::choice("family", kActivationsNames)).member(&S::family).shrinks_to("normal");
  return rows;
}

std::string ProjectionSpec::summary_of(const IndexProjectArgs& a) {
  Names parts{fmt::format("{} of {}", count_of(a.heads(), "head"), a.head_dim()),
              fmt::format("{} hidden of {}", name_of(a.hidden.dtype), a.hidden_dim()),
              fmt::format("latent of {}", a.latent_dim())};
  if (a.wq.dtype != DType::bf16) parts.push_back(name_of(a.wq.dtype) + " weights");
  if (a.hidden_scale) parts.push_back(count_of(a.hidden_scale->shape[1], "scale"));
  if (a.w_gate.dtype != a.wq.dtype) parts.emplace_back("f32 gate");
  if (a.rope.dim > 0)
    parts.push_back(fmt::format("{} RoPE on {}", a.rope.interleaved ? "interleaved" : "neox", a.rope.dim));
  if (a.rope.yarn_factor > 1) parts.push_back(fmt::format("YaRN {}", a.rope.yarn_factor));
  return join(parts, "; ");
}

ProjectionSpec ProjectionSpec::draw(Draw& d, const DrawContext& context) {
  ProjectionSpec s;
  s.seed = d.bits();
  settings_of<ProjectionSpec>().draw(s, d, context);
  draw_sizes(s, d, context);
  const std::string format =
      d.choice("hidden_format", {{"none", 7}, {"e4m3fn", 2}, {"e4m3fnuz", 1}, {"e5m2", 1}});
  if (format != "none") s.hidden_format = dtype_named(format);
  if (d.flag("hidden_scale", s.hidden_format ? 0.85 : 0)) s.scale_groups = draw_groups(d, s.hidden_dim);
  if (s.scale_groups > 0 && !s.hidden_format) d.rule_out("hidden_scale");
  s.wide_gate = d.flag("wide_gate", s.dtype == DType::f32 ? 0 : 0.4);
  s.wide_norm = d.flag("wide_norm", s.dtype == DType::f32 ? 0 : 0.6);
  if (s.dtype == DType::f32 && (s.wide_gate || s.wide_norm)) d.rule_out("dtype");
  s.interleaved = d.choice("rope_style", {{"neox", 1}, {"interleaved", 1}}) == "interleaved";
  s.rope_theta = static_cast<double>(d.one_of({10'000, 10'000, 50'000, 1'000'000}));
  if (d.flag("yarn", 0.45)) {
    s.yarn_factor = static_cast<double>(d.one_of({5, 8, 80, 80})) / 2;
    s.yarn_original_len =
        d.one_of({64, 4096, 4096, 32768, 1 << 20});  // the first and last push the ramp off an end
  }
  s.family = enum_named<Activations>(
      "family", d.choice("family", {{"normal", 2}, {"sparse", 2}, {"offset", 1}, {"tiny", 1}}),
      kActivationsNames);
  return s;
}

std::vector<ProjectionSpec> ProjectionSpec::shrinks() const {
  using S = ProjectionSpec;
  Shrinks<S> shrinks(*this);
  shrinks.lower(&S::heads, 1);
  for (const int64_t size : {8, 64, 128}) {
    if (size >= hidden_dim) continue;
    shrinks.change([&](S& s) {
      s.hidden_dim = size;
      s.scale_groups = scale_groups > 0 ? std::gcd(scale_groups, size) : 0;
    });
  }
  shrinks.lower_to(&S::latent_dim, {8, 64, 128});
  shrinks.lower_to(&S::rope_dim, {0, 16, 32});
  for (const int64_t size : {16, 32, 64, 128}) {
    if (size >= rope_dim && size < head_dim) shrinks.set(&S::head_dim, size);
  }
  settings_of<S>().shrink(shrinks);
  shrinks.set(&S::interleaved, false);
  shrinks.set(&S::yarn_factor, 1);
  shrinks.set(&S::rope_theta, 10000);
  shrinks.set(&S::scale_groups, 0);
  if (scale_groups == 0) shrinks.set(&S::hidden_format, std::nullopt);
  return shrinks.take();
}

void ProjectionSpec::add_to(Case& c, const Tensor& positions) const {
  const KeyedRandom random(seed);
  const int64_t tokens = positions.shape[0];
  c.inputs["positions"] = positions;
  c.inputs["q_latent"] = activations(family, dtype, tokens, latent_dim, 1, random("latent"));
  c.inputs["hidden"] = activations(family, hidden_format.value_or(dtype), tokens, hidden_dim,
                                   scale_groups > 0 ? 40 : 1, random("hidden"));
  if (family == Activations::tiny && tokens > 1)
    c.inputs["hidden"].select(0, 1).fill(0);  // as graph padding has
  if (scale_groups > 0) {
    c.inputs["hidden_scale"] =
        matrix(DType::f32, tokens, scale_groups, random("scale"),
               [](KeyedRandom row, int64_t g) { return std::exp2(row[g].uniform(-1.5, 1)) / 40; });
  }

  // Each product has a deviation of about `size`, and under `offset` a mean of about `mean`.
  const auto weights = [&](const char* name, DType type, int64_t rows, int64_t width, double size,
                           double mean) {
    const auto terms = static_cast<double>(family == Activations::sparse ? 8 : width);
    const double centre = family == Activations::offset ? mean / terms : 0;
    const double deviation = size / std::sqrt(terms);
    c.inputs[name] = matrix(type, rows, width, random(name),
                            [&](KeyedRandom row, int64_t j) { return centre + deviation * row[j].normal(); });
  };
  weights("wq", dtype, heads * head_dim, latent_dim, 1, 2);
  weights("wk", dtype, head_dim, hidden_dim, family == Activations::tiny ? 1e-3 : 3,
          6);  // tiny: a variance near 1e-6
  weights("w_gate", wide_gate ? DType::f32 : dtype, heads, hidden_dim, 1, -2);
  const auto norm = [&](const char* name, double centre) {
    c.inputs[name] =
        matrix(wide_norm ? DType::f32 : dtype, 1, head_dim, random(name), [&](KeyedRandom row, int64_t j) {
          return centre + 0.4 * row[j].normal();
        }).select(0, 0);
  };
  norm("k_norm_weight", 1);
  norm("k_norm_bias", 0);

  c.params.insert({{"rope_dim", rope_dim},
                   {"rope_style", interleaved ? "interleaved" : "neox"},
                   {"rope_theta", rope_theta},
                   {"hadamard", hadamard}});
  if (yarn_factor > 1)
    c.params.insert({{"yarn_factor", yarn_factor}, {"yarn_original_len", yarn_original_len}});
}

}  // namespace attncheck
