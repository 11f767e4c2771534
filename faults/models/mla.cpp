// mla_decode and mla_prefill.
#include "core/mla/mla.h"

#include "faults/models/batch.h"

namespace attncheck::faults {
namespace {

// As engines do it: the entries are descaled and rounded to q's type, and so is their projection.
Keys project(const MlaArgs& args, const Keys& entries, int64_t head) {
  const Rounder narrow(format_of(args.attention.q.dtype), false);
  const int64_t nope = args.nope_dim();
  const int64_t width = nope + args.head_dim_v();
  Matrix weights(width, args.latent_dim());
  for (int64_t i = 0; i < width; ++i)
    load_row(*args.kv_b_proj, args.kv_b_proj->at(head * width + i), weights[i]);
  Keys keys(entries.count(), nope + args.rope_dim(), args.head_dim_v());
  for (int64_t j = 0; j < keys.count(); ++j) {
    for (int64_t i = 0; i < width; ++i)
      (i < nope ? keys.k[j][i] : keys.v[j][i - nope]) = narrow(dot(weights[i], entries.v[j]));
    std::ranges::copy(entries.k[j].subspan(args.latent_dim(), args.rope_dim()), keys.k[j].begin() + nope);
  }
  return keys;
}

}  // namespace

void mla_decode(const Call& call) {
  const auto args = MlaArgs::read_decode(call.inputs, call.params);
  attend_batch(call, {args.attention, args.q_rope});
}

// A pass for each of up to eight chunks of the prefix, and one for the new tokens.
void mla_prefill(const Call& call) {
  const auto args = MlaArgs::read_prefill(call.inputs, call.params);
  Batch batch{args.attention};
  batch.args.k.shape[2] = batch.args.heads();
  Keys entries(0, 0, 0);
  batch.load = [&](const Request& request, int64_t head) {
    if (head == 0) {
      entries = load_keys(call, request, 0);
      for (const std::span<float> numbers : {entries.k.all(), entries.v.all()}) {
        multiply(numbers, entries.k_scale);
        Rounder(format_of(args.attention.q.dtype), false).apply(numbers);
      }
    }
    return project(args, entries, head);
  };
  batch.cuts = [&](const Request& request) {
    const int64_t prefix = std::max<int64_t>(request.keys - request.queries, 0);
    const int64_t chunks =
        args.chunk_tokens == 0 ? 1 : std::clamp<int64_t>(ceil_div(prefix, args.chunk_tokens), 1, 8);
    std::vector<int64_t> cuts = even_cuts(prefix, chunks, 1);
    cuts.push_back(request.keys);
    return cuts;
  };
  attend_batch(call, batch);
}

}  // namespace attncheck::faults
