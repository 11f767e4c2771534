// A team for each request. A draft's decision needs two probabilities, so every thread makes it for itself.
// The team sweeps a row only for the final token, a greedy request's argmax, and the mass of a residual under
// the block rule, which tries the prefixes from the longest down.
#include "optimized/common/call.h"
#include "optimized/gpu/rounded_math.h"
#include "optimized/speculative/draw.h"
#include "optimized/speculative/scores.h"

namespace attncheck::optimized {
namespace {

// Some first drafts of a request, and the block rule's r for them.
struct DraftPrefix {
  int length = 0;
  float ratio = 1;
};

struct VerifyChain {
  static constexpr const char* kName = "verify_chain";

  Indices draft_tokens;
  Indices draft_lens;
  Indices bonus_tokens;
  Table<const uint8_t> greedy;
  Table<const float> target;
  Table<const float> draft;
  Table<const float> noise;
  CoinSource coins;
  Table<int32_t> tokens;
  Table<int32_t> accept_length;
  int steps;
  int vocab;
  bool by_blocks;

  template <class Members>
  GPU_DEVICE void run(int request) const {
    const int offered = draft_lens.present ? draft_lens(request) : steps;
    const int drafts = drafts_before_cut<Members>(request, offered);
    const bool is_greedy = greedy.present && greedy(request) != 0;
    DraftPrefix accepted = is_greedy ? DraftPrefix{} : longest_accepted<Members>(request, drafts);

    // A greedy request goes on while the token that it picks is the draft.
    int last = -1;
    for (;; ++accepted.length) {
      last = bonus_tokens.present && accepted.length == offered
                 ? bonus_tokens(request)
                 : final_token<Members>(request, accepted, !is_greedy && accepted.length < drafts, is_greedy);
      if (!is_greedy || accepted.length == drafts || last != draft_tokens(request, accepted.length)) break;
      store_draft<Members>(request, accepted.length, last);
    }

    if (by_blocks) Members::meet();  // it has also stored drafts that it did not accept
    for (int column = accepted.length + Members::rank(); column <= steps; column += Members::kSize)
      tokens.data.store(tokens.offset(request, column), column == accepted.length ? last : -1);
    if (Members::rank() == 0) accept_length.data.store(accept_length.offset(request), accepted.length);
  }

  template <class Members>
  GPU_DEVICE void store_draft(int request, int position, int token) const {
    if (Members::rank() == 0) tokens.data.store(tokens.offset(request, position), token);
  }

  template <class Members>
  GPU_DEVICE int drafts_before_cut(int request, int offered) const {
    if (!draft_tokens.present) return offered;
    int first = offered;
    for (int position = Members::rank(); position < first; position += Members::kSize) {
      if (draft_tokens(request, position) < 0) first = position;
    }
    return Members::reduce(first, gpu::Min{});
  }

  // Under the block rule a coin must be below h, and h is at most r. So only a prefix whose coin is below its
  // r needs the mass of its residual, and not even that if r is 1 or no draft follows.
  template <class Members>
  GPU_DEVICE DraftPrefix longest_accepted(int request, int drafts) const {
    for (int most = drafts;;) {
      const DraftPrefix prefix = longest_candidate<Members>(request, most);
      if (prefix.ratio == 1 || prefix.length == drafts) return prefix;
      float mass = 0;
      for (ScoreIndices at = first_tokens<Members>(); at.first < vocab;
           at.first += kSweepTile<Members::kSize>) {
        const ThreadScores weights = weights_at(request, prefix, true, at);
        GPU_UNROLL
        for (const float weight : weights.at) mass += weight;
      }
      mass = Members::reduce(mass, gpu::Sum{});
      if (coins.to_accept(request, prefix.length - 1) * (mass + (1 - prefix.ratio)) < mass) return prefix;
      most = prefix.length - 1;
    }
  }

  // Of up to `most` drafts: the prefix that the token rule accepts, or the longest whose coin is below its r.
  // Own drafts follow from the seed, so a second walk draws the same.
  template <class Members>
  GPU_DEVICE DraftPrefix longest_candidate(int request, int most) const {
    DraftPrefix longest;
    float ratio = 1;
    for (int position = 0; position < most; ++position) {
      const int drafted =
          draft_tokens.present
              ? draft_tokens(request, position)
              : gpu::max(0,  // a draw from NaN gives -1
                         draw_token<Members>(vocab, coins.to_draft(request, position), [&](ScoreIndices at) {
                           return load_probs(draft, request, position, vocab, at);
                         }));
      const float p = target(request, position, drafted);
      const float q = draft.present ? draft(request, position, drafted) : 1;
      const float coin = coins.to_accept(request, position);
      if (by_blocks) ratio = q > 0 ? gpu::min(gpu::divide(ratio * p, q), 1.0F) : 0;
      if (!(by_blocks ? ratio > 0 : coin * q < p)) break;
      if (coin < ratio) longest = {position + 1, ratio};
      store_draft<Members>(request, position, drafted);
    }
    return longest;
  }

  // The target's row after the prefix, or if `is_residual` max(r * p - q, 0).
  GPU_DEVICE ThreadScores weights_at(int request, DraftPrefix prefix, bool is_residual,
                                     ScoreIndices at) const {
    ThreadScores weights = load_probs(target, request, prefix.length, vocab, at);
    if (!is_residual) return weights;
    ThreadScores q;
    if (draft.present) {
      q = load_probs(draft, request, prefix.length, vocab, at);
    } else {
      const int drafted = draft_tokens(request, prefix.length);
      GPU_UNROLL
      for (int i = 0; i < kThreadScores; ++i) q.at[i] = at[i] == drafted ? 1 : 0;
    }
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; ++i)
      weights.at[i] = gpu::max(prefix.ratio * weights.at[i] - q.at[i], 0.0F);
    return weights;
  }

  template <class Members>
  GPU_DEVICE int final_token(int request, DraftPrefix prefix, bool is_rejection, bool is_greedy) const {
    return draw_final_token(
        [&](auto weights_of) {
          return is_greedy || noise.present
                     ? largest_weight<Members>(request, !is_greedy, weights_of)
                     : draw_token<Members>(vocab, coins.to_finish(request), weights_of);
        },
        [&](ScoreIndices at, bool is_first_try) {
          return weights_at(request, prefix, is_first_try && is_rejection, at);
        });
  }

  // The lowest token whose weight is the largest, once divided by the noise if `is_noisy`; -1 if all are 0.
  template <class Members, class Weights>
  GPU_DEVICE int largest_weight(int request, bool is_noisy, Weights weights_of) const {
    Argmax mine;
    for (ScoreIndices at = first_tokens<Members>(); at.first < vocab;
         at.first += kSweepTile<Members::kSize>) {
      ThreadScores scores = weights_of(at);
      GPU_UNROLL
      for (float& score : scores.at) score = score > 0 ? score : -gpu::kInf;
      if (is_noisy) {
        const ThreadScores divisors =
            FloatRow<const float>{noise.data + noise.offset(request), noise.strides[1], vocab}.load(at, 1);
        GPU_UNROLL
        for (int i = 0; i < kThreadScores; ++i) scores.at[i] /= divisors.at[i];
      }
      mine.offer(at, scores);
    }
    const Argmax best = mine.of_team<Members>();
    return best.score >= 0 ? best.token : -1;
  }

  template <class Members>
  static GPU_DEVICE ScoreIndices first_tokens() {
    return {Members::rank() * kQuad, Members::kSize * kQuad};
  }
};

void run_chain(const Call& call) {
  const auto args = VerifyChainArgs::read(call.inputs, call.params);
  const VerifyChain work{Indices(args.draft_tokens),
                         Indices(args.draft_lens),
                         Indices(args.bonus_tokens),
                         Table<const uint8_t>(args.greedy),
                         Table<const float>(args.target_probs),
                         Table<const float>(args.draft_probs),
                         Table<const float>(args.noise),
                         CoinSource(args),
                         Table<int32_t>(call.outputs.at("tokens")),
                         Table<int32_t>(call.outputs.at("accept_length")),
                         static_cast<int>(args.steps()),
                         static_cast<int>(args.vocab()),
                         args.rule == AcceptanceRule::block};
  launch_teams(work, args.batch(), args.vocab(), call.stream);
}

}  // namespace

Launcher verify_chain_launcher() {
  return {
      "verify_chain",
      R"({"supports": {"impossible_drafts": "any", "draft_lens": "any", "cut_drafts": "any", "greedy": "any",
                           "noise": "any", "bonus_tokens": "any", "rule": "any"}})",
      run_chain};
}

}  // namespace attncheck::optimized
