// Generates attention's rules for which keys a query sees that are no masks: `chosen`, chunks and spans.
#pragma once

#include <vector>

#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

void add_key_rules(SettingRows<AttentionSpec, AttentionArgs>& rows);

// Once the spec has its requests. With `hides_none`, it gets only the rules that the contract insists on.
void draw_key_rules(AttentionSpec& spec, Draw& d, const DrawContext& context, bool hides_none);

// The entries of one list of query i, with their padding.
std::vector<int64_t> chosen_list(const AttentionSpec& spec, const RequestSpec& request, int64_t i,
                                 int64_t list);

struct PositionSpan {
  int64_t first;
  int64_t last;
};
int64_t span_count(const AttentionSpec& spec);
std::vector<PositionSpan> spans_of(const AttentionSpec& spec, const RequestSpec& request);

// Places between two keys at which these rules start or stop showing keys to query i.
std::vector<int64_t> edges_of_key_rules(const AttentionSpec& spec, const RequestSpec& request, int64_t i);

}  // namespace attncheck
