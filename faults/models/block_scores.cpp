#include <algorithm>

#include "faults/models/new_tokens.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {
namespace {

Matrix keys_of_request(const Call& call, int64_t request) {
  const Tensor& cache = call.inputs.at("k_cache");
  const int64_t count = call.inputs.at("seq_lens").integer(request);
  Matrix keys(count, cache.shape[2]);
  for (int64_t j = 0; j < count; ++j) {
    const Slot slot = slot_in(call.inputs.at("block_table"), request, j, cache.shape[1]);
    load_row(cache, cache.at(slot.page, slot.offset), keys[j]);
  }
  return keys;
}

}  // namespace

void block_scores(const Call& call) {
  const Tensor& q = call.inputs.at("q");
  const Tensor& scores = call.outputs.at("scores");
  const auto block = call.param<int64_t>("block", 1);
  const auto first_blocks = call.param<int64_t>("first_blocks", 0);
  const auto local_blocks = call.param<int64_t>("local_blocks", 0);
  const auto scale = static_cast<float>(call.param("scale", 1.0));
  Matrix keys(0, 0);
  Matrix query(1, q.shape[2]);
  for (const NewToken& token : new_tokens(call)) {
    if (token.index == 0) keys = keys_of_request(call, token.request);
    if (token.position < 0) continue;
    const int64_t blocks = token.position / block + 1;
    const int64_t end = call.has(Fault::block_sees_ahead) ? call.inputs.at("seq_lens").integer(token.request)
                                                          : token.position + 1;
    for (int64_t head = 0; head < q.shape[1]; ++head) {
      load_row(q, q.at(token.row, head), query[0]);
      if (!call.options.late_scales) multiply(query[0], scale);
      for (int64_t c = 0; c < blocks; ++c) {
        float best = call.has(Fault::block_maximum_from_zero) ? 0 : kNothing;
        for (int64_t j = c * block; j < std::min(end, (c + 1) * block); ++j)
          best = std::max(best, dot(query[0], keys[j]) * (call.options.late_scales ? scale : 1));
        const bool is_forced = c < first_blocks || c >= blocks - local_blocks;
        scores.write(scores.at(token.row, head, c), is_forced ? INFINITY : best);
      }
    }
  }
}

}  // namespace attncheck::faults
