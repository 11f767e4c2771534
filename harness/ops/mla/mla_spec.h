// A case of latent attention before it has tensors: a spec of attention on one KV head, whose values become
// the latents and whose keys lend their first channels, which steer the logits, to the rotary part.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

// Draws a spec of attention inside another operation's domain, which holds for the settings that both have.
class AttentionDraw {
 public:
  explicit AttentionDraw(Draw& outer);

  // `allowed` is as in a contract. A preference gives way to any limit of the outer domain.
  void limit(const std::string& name, const nlohmann::json& allowed) { allowed_.restrict(name, allowed); }
  void prefer(const std::string& name, const nlohmann::json& allowed);

  AttentionSpec draw(const DrawContext& context);

 private:
  Draw& outer_;
  AllowedSettings allowed_;
  Names limited_;  // by the outer domain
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
  SettingValues setting_values() const { return attention.setting_values(); }

  // For all three operations. Real sizes are DeepSeek's.
  void draw_entry(Draw& draw, bool real);

  // With attention's parameters, and no placement.
  Case build_tensors(const Contract& contract) const;
};

}  // namespace attncheck
