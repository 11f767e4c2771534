#include "core/cache/pad_sequences.h"

#include "core/copied_rows.h"
#include "core/indices.h"

namespace attncheck {

PadSequencesArgs PadSequencesArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"x", "cu_seqlens"}, {"max_len"});
  PadSequencesArgs a{read_copied_rows(in, "x", "T"), in.tensor("cu_seqlens", kIndexTypes, {{"B+1"}}),
                     required_size(in, "max_len", 0, limits::kTokens)};
  expect_size("the length of cu_seqlens", a.batch() + 1, 1, limits::kRequests + 1);
  checked_bytes(a.x.dtype, {a.batch(), a.max_len, a.width()});
  return a;
}

void PadSequencesArgs::check_values() const {
  expect_offsets(cu_seqlens, x.shape[0], "x");
  for (int64_t b = 0; b < batch(); ++b) {
    if (length(b) > max_len)
      reject("cu_seqlens gives sequence {} {}, but max_len is {}", b, count_of(length(b), "token"), max_len);
  }
}

std::vector<Output> PadSequencesArgs::outputs() const {
  return {{"padded", x.dtype, {batch(), max_len, width()}}, {"mask", DType::u8, {batch(), max_len}}};
}

}  // namespace attncheck
