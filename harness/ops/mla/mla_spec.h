// A case of latent attention before it has tensors: a spec of attention on one KV head, whose values become
// the latents and whose keys lend their first channels, which steer the logits, to the rotary part.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "core/limits.h"
#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

// Draws a spec of attention inside another operation's limits, which hold for the settings that both have.
// A feature of attention that the other operation lacks stays off.
class AttentionDraw {
 public:
  explicit AttentionDraw(Draw& outer);

  // `allowed` is as in a contract. A preference gives way to any limit of the outer operation.
  void limit(const std::string& name, const nlohmann::json& allowed) { allowed_.restrict(name, allowed); }
  void prefer(const std::string& name, const nlohmann::json& allowed);

  AttentionSpec draw(const DrawContext& context);

 private:
  Draw& outer_;
  AllowedSettings allowed_;
  Names limited_;  // by the outer operation
};

struct MlaSpec {
  AttentionSpec attention;  // its `group` is H, and its head sizes are not used
  int64_t latent_dim = 16;
  int64_t rope_dim = 8;
  int64_t nope_dim = 0;  // 0 unless there is a projection, and so with the next two
  int64_t head_dim_v = 0;
  int64_t chunk_tokens = 0;
  bool split_q = false;
  bool v_descale = false;

  bool operator==(const MlaSpec&) const = default;

  static MlaSpec draw_decode(Draw& draw, const DrawContext& context);
  static MlaSpec draw_prefill(Draw& draw, const DrawContext& context);
  std::vector<MlaSpec> shrinks() const;
  Case build(const Contract& contract) const;
  const PlacementSpec& placement() const { return attention.placement; }

  // For all three operations. Real sizes are DeepSeek's.
  void draw_entry(Draw& draw, bool real);

  // With the parameters that all three operations have.
  Case build_tensors(const Contract& contract) const;
};

// The settings of attention that all three operations take, and then `more`.
SettingRows<AttentionSpec, AttentionArgs> latent_settings(Names more);

// Their own settings: the sizes of an entry, and the heads that share it.
template <class Spec, class Args, class Heads, class LatentDim>
void add_entry_settings(SettingRows<Spec, Args>& rows, Heads heads, LatentDim latent_dim) {
  rows.add(Setting::integer("heads", 1, limits::kHeads)).classes(size_classes::kHeads).read(heads);
  rows.add(Setting::integer("latent_dim", 1, limits::kHeadDim / 2)).classes({65, 129, 512}).read(latent_dim);
  rows.add(Setting::integer("rope_dim", 0, limits::kHeadDim / 2)).classes({1, 64}).read(&Args::rope_dim);
}

}  // namespace attncheck
