// The causes that a diagnosis can name. The names appear in reports; docs/guide/diagnosis.md lists them.
#pragma once

namespace attncheck::cause {

using Name = const char*;

// Memory and calls, in any operation.
constexpr Name kUnwritten = "unwritten";         // part of an output is never written
constexpr Name kOverrun = "overrun";             // an access outside a tensor, or a write to an input
constexpr Name kUnusedMemory = "unused-memory";  // the output depends on unused entries, or on scratch
constexpr Name kOffsetWrap = "offset-wrap";      // an offset is held in 32 bits
constexpr Name kStrides = "strides";             // a tensor's strides are ignored, or another's are used
constexpr Name kAliasing = "aliasing";           // an output overwrites input that is yet to be read
constexpr Name kStaleState = "stale-state";      // something of an earlier call is used again
constexpr Name kRace = "race";  // two threads use one byte of shared memory with no barrier between
constexpr Name kUnrepeatable = "unrepeatable";          // two calls on one case differ
constexpr Name kBatchDependent = "batch-dependent";     // a request's result depends on its neighbours
constexpr Name kChunkDependent = "chunk-dependent";     // a token's result depends on how its request is cut
constexpr Name kNonFiniteValues = "non-finite-values";  // it fails only if some values are NaN or infinite
constexpr Name kMisplacedOutput = "misplaced-output";   // right values in the wrong rows

// Which elements are read and written, in any operation.
constexpr Name kWrongIndex = "wrong-index";      // an input with no cause of its own is read at another index
constexpr Name kStopsEarly = "stops-early";      // only the start of an axis is read or computed
constexpr Name kStrayWrite = "stray-write";      // a cache changes where no token goes
constexpr Name kWrongPadding = "wrong-padding";  // only an output's padding is wrong

// Numbers, in any operation.
constexpr Name kConstantOffset = "constant-offset";    // an output is off by one amount, other than 1
constexpr Name kClamp = "clamp";                       // a floor or a ceiling is missing, or is another
constexpr Name kSign = "sign";                         // a sign is lost or flipped
constexpr Name kRoundingMode = "rounding-mode";        // FP8 codes are rounded in one direction
constexpr Name kPrecision = "precision";               // a rounding that the contract does not declare
constexpr Name kFp8Format = "fp8-format";              // one FP8 format is read or written as another
constexpr Name kDescale = "descale";                   // a descale is ignored, inverted, doubled or another's
constexpr Name kScaleRounded = "scale-rounded";        // block scales become powers of two, or fail to
constexpr Name kScale = "scale";                       // the softmax scale, or a temperature, is another
constexpr Name kOutputScale = "output-scale";          // the output is off by one factor throughout
constexpr Name kOverflow = "overflow";                 // exp or tanh overflows on large logits
constexpr Name kUnderflow = "underflow";               // low logits vanish: the maximum has a finite start
constexpr Name kIgnoredArgument = "ignored-argument";  // an input or parameter with no cause of its own
constexpr Name kOffByOne = "off-by-one";               // a count, length or position with no cause of its own

// Attention, its paths, merges and MLA.
constexpr Name kCausalOffset = "causal-offset";    // the causal mask is off by one, absent or unasked for
constexpr Name kTopLeft = "top-left";              // queries are aligned top-left
constexpr Name kWindow = "window";                 // a window is off by one, or ignored
constexpr Name kMask = "mask";                     // custom_mask is ignored, transposed or another row's
constexpr Name kKeysDropped = "keys-dropped";      // a key, page, tile or state is left out
constexpr Name kKeysRepeated = "keys-repeated";    // or counts twice
constexpr Name kExtraKeys = "extra-keys";          // padding lanes or invalid indices join the softmax
constexpr Name kUnevenWeights = "uneven-weights";  // tiles or splits are weighed by different factors
constexpr Name kWrongKeys = "wrong-keys";          // K or V comes from another page or row
constexpr Name kKvHead = "kv-head";                // a query head reads the wrong KV head
constexpr Name kAlibi = "alibi";                   // slopes are ignored, negated or another head's
constexpr Name kSoftcap = "softcap";               // the softcap is ignored or misapplied
constexpr Name kSinkMissing = "sink-missing";      // the sink is left out, if only of the LSE
constexpr Name kSinkRepeated = "sink-repeated";    // or counts more than once
constexpr Name kWrongSink = "wrong-sink";          // or is another head's, or is scaled
constexpr Name kLseBase = "lse-base";              // an LSE is read or written in the other base
constexpr Name kLseLayout = "lse-layout";          // or with its axes swapped
constexpr Name kWrongLse = "wrong-lse";            // or is wrong in another way, while the output is right
constexpr Name kEmptyRow = "empty-row";            // only rows that see nothing are wrong
constexpr Name kMaskedTile = "masked-tile";  // a wholly masked tile or split, or an empty state, gives NaN

// Top-k and other choices.
constexpr Name kCandidatesDropped = "candidates-dropped";  // valid indices, but better ones are left out
constexpr Name kSelectionShort = "selection-short";        // fewer valid indices than there should be

// Sampling and trees.
constexpr Name kInclusiveTest = "inclusive-test";  // a coin that equals its threshold falls the wrong way
constexpr Name kWrongPosition = "wrong-position";  // another position's distribution or coin is used
constexpr Name kFallback = "fallback";  // the token is wrong when a coin lies past the last running sum
constexpr Name kResidual = "residual";  // the draw after a rejection is not from the residual

}  // namespace attncheck::cause
