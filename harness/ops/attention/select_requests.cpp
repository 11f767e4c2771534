#include "core/attention/request.h"
#include "harness/ops/attention/attention.h"

namespace attncheck {
namespace {

using Ranges = std::vector<KeyRange>;

std::vector<int64_t> offsets_of(const Ranges& ranges) {
  std::vector<int64_t> offsets{0};
  for (const auto [begin, end] : ranges) offsets.push_back(offsets.back() + end - begin);
  return offsets;
}

// Replaces an input, if there is one, by these ranges of one axis.
void gather(Tensors& inputs, const std::string& name, const Ranges& ranges, int axis = 0) {
  if (!inputs.contains(name)) return;
  const Tensor whole = inputs.at(name);
  const std::vector<int64_t> offsets = offsets_of(ranges);
  Shape shape = whole.shape;
  shape[axis] = offsets.back();
  const Tensor gathered = inputs[name] = Tensor::zeros(whole.dtype, shape);
  for (size_t i = 0; i < ranges.size(); ++i) {
    gathered.slice(axis, offsets[i], offsets[i + 1])
        .copy_from(whole.slice(axis, ranges[i].begin, ranges[i].end));
  }
}

}  // namespace

Case select_requests(const Case& c, const std::vector<int64_t>& indices) {
  return select_requests(c, AttentionArgs::read(c.inputs, c.params), indices);
}

Case select_requests(const Case& c, const AttentionArgs& args, const std::vector<int64_t>& indices) {
  const std::vector<Request> requests = requests_of(args);
  const bool has_offsets = args.paging.form != KeyForm::block_table;
  Ranges rows, tokens, masks, entries;
  for (const int64_t b : indices) {
    const Request& request = requests[b];
    rows.push_back({b, b + 1});
    tokens.push_back({request.first_token, request.first_token + request.queries});
    masks.push_back({request.mask_offset, request.mask_offset + request.mask_entries()});
    if (has_offsets) entries.push_back({args.paging.offsets.integer(b), args.paging.offsets.integer(b + 1)});
  }

  Case selected{c.op, c.params, c.inputs, {}, {}, {}, {}, {}};
  Tensors& inputs = selected.inputs;
  for (const char* name : {"q", "q_nope", "q_rope", "positions", "chosen"}) gather(inputs, name, tokens);
  for (const char* name : {"k", "v", "kv_indices"}) gather(inputs, name, entries);
  for (const char* name : {"block_table", "seq_lens", "context_lens", "kv_last_page_len", "spans"})
    gather(inputs, name, rows);
  for (const char* name : {"q_descale", "k_descale", "v_descale", "alibi_slopes"}) {
    if (inputs.contains(name) && inputs.at(name).rank() == 2) gather(inputs, name, rows);
  }
  gather(inputs, "custom_mask", masks, args.has_head_mask() ? 1 : 0);
  gather(inputs, "bias", masks, 1);
  inputs["cu_seqlens_q"] = Tensor::of(args.cu_seqlens_q.dtype, offsets_of(tokens));
  if (has_offsets)
    inputs[args.paging.offsets.name] = Tensor::of(args.paging.offsets.dtype, offsets_of(entries));
  return selected;
}

}  // namespace attncheck
