// verify_chain: one request at a time, by the token rule, the block rule or greedily.
#include "faults/models/draws.h"

namespace attncheck::faults {
namespace {

class ChainRequest {
 public:
  ChainRequest(const Call& call, Draws& draws, int64_t request)
      : call_(call),
        draws_(draws),
        request_(request),
        target_(call.inputs.at("target_probs")),
        given_drafts_(call.input("draft_tokens")),
        planned_(entry_of("draft_lens", target_.shape[1] - 1)) {
    while (count_ < planned_ && (given_drafts_ == nullptr || given_drafts_->integer(request, count_) >= 0))
      ++count_;
  }

  // The accepted drafts, and then the last token.
  std::vector<int64_t> tokens() {
    const bool is_greedy = entry_of("greedy", 0) != 0;
    const bool by_block = call_.text("rule") == "block";
    const int64_t accepted = is_greedy ? accept_greedily() : by_block ? accept_block() : accept_tokens();
    std::vector<int64_t> tokens;
    for (int64_t i = 0; i < accepted; ++i) tokens.push_back(draft(i));
    const int64_t bonus = entry_of("bonus_tokens", -1);
    if (bonus >= 0 && accepted == (call_.has(Fault::bonus_after_cut) ? count_ : planned_)) {
      tokens.push_back(bonus);
    } else {
      tokens.push_back(is_greedy ? first_largest(p(accepted)) : draw_after(accepted));
    }
    return tokens;
  }

 private:
  static int64_t first_largest(const Floats& row) { return std::ranges::max_element(row) - row.begin(); }

  int64_t entry_of(std::string_view name, int64_t otherwise) const {
    return call_.input(name) != nullptr ? call_.input(name)->integer(request_) : otherwise;
  }

  Floats p(int64_t i) const { return row_at(target_, request_, i); }

  Floats q(int64_t i) const {
    if (i < count_ && call_.input("draft_probs") != nullptr)
      return row_at(*call_.input("draft_probs"), request_, i);
    Floats row(target_.shape[2]);
    if (i < count_) row[given_drafts_->integer(request_, i)] = 1;
    return row;
  }

  // A kernel that draws its own drafts does so when it first needs each.
  int64_t draft(int64_t i) {
    if (given_drafts_ != nullptr) return given_drafts_->integer(request_, i);
    while (std::ssize(own_drafts_) <= i)
      own_drafts_.push_back(draws_.race(q(std::ssize(own_drafts_)), false));
    return own_drafts_[i];
  }

  int64_t accept_greedily() {
    for (int64_t i = 0; i < count_; ++i) {
      const Floats row = p(i);
      const int64_t best = first_largest(row);
      if (call_.has(Fault::greedy_accepts_ties) ? row[draft(i)] < row[best] : draft(i) != best) return i;
    }
    return count_;
  }

  int64_t accept_tokens() {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t x = draft(i);
      const float scaled = draws_.coin(request_, i) * q(i)[x];
      if (call_.has(Fault::inclusive_test) ? scaled > p(i)[x] : scaled >= p(i)[x]) return i;
    }
    return count_;
  }

  int64_t accept_block() {
    int64_t accepted = 0;
    float ratio = 1;
    for (int64_t i = 1; i <= count_; ++i) {
      const int64_t x = draft(i - 1);
      const float proposed = q(i - 1)[x];
      ratio = proposed == 0 ? 0 : std::min(1.0F, ratio * (p(i - 1)[x] / proposed));
      float chance = ratio;
      if (i < count_ && ratio < 1) {
        const float mass = draws_.sum_of(residual(i, ratio));
        chance = call_.divide(mass, call_.options.backwards ? mass + 1 - ratio : mass + (1 - ratio));
      }
      if (draws_.coin(request_, i - 1) < chance) {
        accepted = i;
        accepted_ratio_ = ratio;
      } else if (call_.has(Fault::block_stops_at_failure)) {
        break;
      }
    }
    return accepted;
  }

  Floats residual(int64_t i, float ratio) const {
    Floats rest = p(i);
    if (i == count_ || call_.has(Fault::keeps_rejected)) return rest;
    const Floats proposed = q(i);
    for (size_t x = 0; x < rest.size(); ++x) rest[x] = std::max(ratio * rest[x] - proposed[x], 0.0F);
    return rest;
  }

  int64_t draw_after(int64_t accepted) {
    if (accepted == count_ || given_drafts_ != nullptr) draws_.forget_noise();
    const int64_t i = call_.has(Fault::first_position) ? 0 : accepted;
    return draws_.draw(request_, residual(i, call_.has(Fault::block_residual_unscaled) ? 1 : accepted_ratio_),
                       p(i));
  }

  const Call& call_;
  Draws& draws_;
  int64_t request_;
  const Tensor& target_;
  const Tensor* given_drafts_;
  int64_t planned_;    // drafts, by `draft_lens`
  int64_t count_ = 0;  // those before the first -1
  std::vector<int64_t> own_drafts_;
  float accepted_ratio_ = 1;  // the block rule's r after the accepted drafts
};

}  // namespace

void verify_chain(const Call& call) {
  const Tensor& tokens = call.outputs.at("tokens");
  const Tensor& lengths = call.outputs.at("accept_length");
  tokens.fill(-1);
  Draws draws(call);
  for (int64_t b = 0; b < tokens.shape[0]; ++b) {
    const std::vector<int64_t> row = ChainRequest(call, draws, b).tokens();
    for (size_t i = 0; i < row.size(); ++i) tokens.write(tokens.at(b, i), static_cast<double>(row[i]));
    lengths.write(lengths.at(b), static_cast<double>(row.size() - 1));
  }
}

}  // namespace attncheck::faults
