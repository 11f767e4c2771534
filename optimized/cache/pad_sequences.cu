#include "core/cache/pad_sequences.h"

#include "optimized/common/copy_rows.h"
#include "optimized/common/written_table.h"

namespace attncheck::optimized {
namespace {

// A row of `padded` comes from its token or is zeros, and its first thread writes the mask.
struct Pad {
  static constexpr const char* kName = "pad_sequences";

  RawRows x;
  RawRows padded;
  Indices cu_seqlens;
  Written<uint8_t> mask;
  int64_t max_len;

  GPU_DEVICE Move operator()(int64_t row, bool is_first_unit) const {
    const int64_t request = row / max_len;
    const int64_t position = row - request * max_len;
    const int64_t token = cu_seqlens(request) + position;
    const bool is_token = token < cu_seqlens(request + 1);
    if (is_first_unit) mask.put(is_token, request, position);
    return {is_token ? x.offset(token) : Move::kNone, padded.offset(request, position)};
  }
};

void run_pad_sequences(const Call& call) {
  const auto args = PadSequencesArgs::read(call.inputs, call.params);
  const Pad pad{RawRows(args.x),
                RawRows(call.outputs.at("padded")),
                Indices(args.cu_seqlens),
                {call, "mask"},
                args.max_len};
  copy_rows(pad, pad.x, pad.padded, args.batch() * args.max_len, call.stream);
}

}  // namespace

Launcher pad_sequences_launcher() { return {"pad_sequences", "{}", run_pad_sequences}; }

}  // namespace attncheck::optimized
