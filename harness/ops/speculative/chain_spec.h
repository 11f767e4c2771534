// The generator of `verify_chain`.
#pragma once

#include "harness/ops/speculative/sampling_spec.h"

namespace attncheck {

struct ChainSpec : SamplingSpec {
  int64_t steps = 1;
  bool draft_probs = false;
  bool own_drafts = false;
  bool impossible_drafts = false;
  bool draft_lens = false;
  bool cut_drafts = false;
  bool greedy = false;
  bool noise = false;
  bool bonus_tokens = false;
  AcceptanceRule rule = AcceptanceRule::token;

  bool operator==(const ChainSpec&) const = default;

  static SettingRows<ChainSpec, VerifyChainArgs> settings();
  static ChainSpec draw(Draw& d, const DrawContext& context);
  std::vector<ChainSpec> shrinks() const;
  Case build(const Contract& contract) const;  // in chain_values.cpp
};

}  // namespace attncheck
