// Speculative decoding from end to end, with every kernel in it run on the subject.
#include <utility>

#include "core/error.h"
#include "harness/ops/speculative/draft_beam.h"
#include "property_tests/speculative/tiny_model.h"
#include "property_tests/support/kernel_under_test.h"
#include "reference/speculative/engine_rules.h"

namespace attncheck::testing {
namespace {

using reference::DraftInput;
using Tokens = TinyModel::Tokens;

constexpr int64_t kWidth = TinyModel::kWidth;
constexpr int64_t kStop = 0;

Tensor indices(const Tokens& values) { return Tensor::of(DType::i32, values); }
Tensor rows_of(const Tokens& values, int64_t rows) {
  return indices(values).reshaped({rows, std::ssize(values) / rows});
}

struct Kernels {
  KernelUnderTest build_tree{"build_tree"};
  KernelUnderTest attention{"attention"};
  KernelUnderTest verify_greedy{"verify_greedy"};
  KernelUnderTest commit{"commit"};
  KernelUnderTest move_kv{"move_kv"};
};

struct Drafting {
  int64_t topk;
  int64_t steps;
  int64_t nodes;
};

class Engine {
 public:
  struct Counts {
    int64_t accepted = 0;   // draft tokens
    int64_t cut_short = 0;  // verifications that rejected every child of a node
    int64_t moved = 0;      // rows of the cache
    int64_t finished = 0;
  };

  Engine(Kernels& kernels, const TinyModel& model, Drafting drafting, int64_t page_size, KeyedRandom random)
      : kernels_(kernels), model_(model), drafting_(drafting), page_size_(page_size), random_(random) {}

  const Counts& counts() const { return counts_; }
  bool is_idle() const { return next_.requests.empty(); }

  // Prefills a new request, on the plain model. Its budget is what plain decoding gives it.
  void admit() {
    const int64_t id = std::ssize(requests_);
    Request& request = requests_.emplace_back();
    for (int64_t attempt = 0; request.plain.size() < request.tokens.size() + 4; ++attempt) {
      const KeyedRandom prompt = random_("prompt")[id][attempt];
      request.tokens.resize(1 + prompt.below(36));
      for (int64_t i = 0; i < std::ssize(request.tokens); ++i) request.tokens[i] = prompt[i].below(kWidth);
      request.plain = model_.decode(request.tokens, 30, kStop);
    }
    const int64_t length = std::ssize(request.tokens);
    request.slots = pool_.allocate({0}, {-1}, length);
    const Tensor hidden = Tensor::zeros(DType::f32, {length, kWidth});
    for (int64_t j = 0; j < length; ++j) {
      cache_.select(0, request.slots[j]).copy_from(model_.key_and_value(request.tokens[j], j));
      hidden.write_row(hidden.at(j), plain_state(request, j).data());
    }
    next_ = next_.merged(DraftInput::after_prefill(id, request.tokens, request.plain[length], hidden));
    request.tokens.push_back(request.plain[length]);
  }

  void step() {
    Tokens ids;
    for (const DraftInput::Request& input : next_.requests) ids.insert(ids.begin(), input.id);
    const int64_t batch = std::ssize(ids);
    Tokens parent_list, selected_index, candidates, lengths, last_slots, left;
    for (const DraftInput::Request& input : next_.filtered(ids).requests) {
      const Request& request = requests_[input.id];
      const DraftBeam beam = draft(input);
      parent_list.insert(parent_list.end(), beam.parent_list().begin(), beam.parent_list().end());
      candidates.push_back(request.tokens.back());
      for (const int64_t id : beam.selected_index(drafting_.nodes)) {
        selected_index.push_back(id);
        candidates.push_back(beam[id].token);
      }
      lengths.push_back(std::ssize(request.slots));
      last_slots.push_back(request.slots.back());
      // One that ends on the stop token is left to find that out.
      left.push_back(std::ssize(request.plain) - std::ssize(request.tokens) +
                     (request.plain.back() == kStop ? 9 : 0));
    }

    const Tensors tree =
        kernels_.build_tree.outputs({.op = "build_tree",
                                     .params = {{"topk", drafting_.topk}},
                                     .inputs = {{"parent_list", rows_of(parent_list, batch)},
                                                {"selected_index", rows_of(selected_index, batch)},
                                                {"seq_lens", indices(lengths)}}});
    const Tokens cache_loc = pool_.allocate(lengths, last_slots, drafting_.nodes);
    const Tensor hidden = attend(ids, candidates, cache_loc, tree);

    Case verify{.op = "verify_greedy",
                .params = {{"steps", drafting_.steps}},
                .inputs = {{"candidates", rows_of(candidates, batch)},
                           {"logits", hidden.reshaped({batch, drafting_.nodes, kWidth})}}};
    for (const char* link : {"retrieve_index", "next_token", "next_sibling"})
      verify.inputs[link] = tree.at(link);
    const Tensors verified = kernels_.verify_greedy.outputs(verify);
    const Tensor& path = verified.at("accept_index");
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t last = path.integer(b, verified.at("accept_length").integer(b));
      counts_.cut_short += tree.at("next_token").integer(b, last % drafting_.nodes) >= 0 ? 1 : 0;
    }

    const Tensors committed = kernels_.commit.outputs(
        {.op = "commit",
         .params = {{"page_size", page_size_}},
         .inputs = {{"accept_index", path},
                    {"predict", verified.at("predict").reshaped({std::ssize(cache_loc)})},
                    {"cache_loc", indices(cache_loc)},
                    {"seq_lens", indices(lengths)},
                    {"stop_tokens", indices({kStop})},
                    {"tokens_left", indices(left)}}});
    const Case move{.op = "move_kv",
                    .inputs = {{"cache", cache_},
                               {"source_slots", committed.at("source_slots")},
                               {"kept_slots", committed.at("kept_slots")}}};
    cache_ = kernels_.move_kv.outputs(move).at("cache").clone();
    for (int64_t b = 0; b < batch; ++b) record(requests_[ids[b]], b, committed, cache_loc);
    next_ = DraftInput::after_commit(ids, path, committed, hidden);

    int64_t held = 0;
    for (const Request& request : requests_) held += ceil_div(std::ssize(request.slots), page_size_);
    EXPECT_EQ(pool_.free_pages(), kSlots / page_size_ - held);
  }

 private:
  static constexpr int64_t kSlots = 640;

  struct Request {
    Tokens plain;    // what plain greedy decoding makes of the prompt
    Tokens tokens;   // so far; the last is not in the cache yet
    Tokens slots;    // of the others
    Tokens history;  // what the draft model has read
  };

  TinyModel::State plain_state(const Request& request, int64_t position) const {
    return model_.hidden({request.plain.begin(), request.plain.begin() + position + 1});
  }

  // The draft model is the target with noise on its logits, and never sees the first token.
  DraftBeam draft(const DraftInput::Request& input) {
    Request& request = requests_[input.id];
    EXPECT_EQ(input.first_position, std::ssize(request.history));
    request.history.insert(request.history.end(), input.tokens.begin(), input.tokens.end());
    EXPECT_EQ(request.history, Tokens(request.tokens.begin() + 1, request.tokens.end()));
    for (int64_t i = 0; i < std::ssize(input.tokens); ++i) {
      const TinyModel::State state = plain_state(request, input.first_position + i);
      for (int64_t c = 0; c < kWidth; ++c) EXPECT_NEAR(input.hidden.real(i, c), state[c], TinyModel::kError);
    }
    return {drafting_.topk, drafting_.steps, [&](const DraftBeam& beam, int64_t parent) {
              Tokens tokens = request.history;
              for (int64_t id = parent; id >= 0; id = beam[id].parent)
                tokens.insert(tokens.begin() + std::ssize(request.history), beam[id].token);
              TinyModel::State logits = model_.hidden(tokens, 1);
              const KeyedRandom error = random_("draft")[input.id][std::ssize(tokens)][parent];
              for (int64_t c = 0; c < kWidth; ++c) logits[c] += 0.1 * error[c].normal();
              const Tokens order = TinyModel::best_first(logits);
              std::vector<DraftBeam::Candidate> children;
              for (int64_t k = 0; k < drafting_.topk; ++k)
                children.push_back({order[k], logits[order[k]] - logits[order[0]] - 0.05});
              return children;
            }};
  }

  // Writes the nodes' keys and values, and gives their hidden states [B·n,E].
  Tensor attend(const Tokens& ids, const Tokens& candidates, const Tokens& cache_loc, const Tensors& tree) {
    const int64_t count = std::ssize(candidates);
    const Tensor q = Tensor::zeros(DType::f16, {count, kWidth});
    for (int64_t t = 0; t < count; ++t) {
      const int64_t position = tree.at("positions").integer(t);
      q.select(0, t).copy_from(model_.query(candidates[t], position));
      cache_.select(0, cache_loc[t]).copy_from(model_.key_and_value(candidates[t], position));
    }
    const Tensor table = Tensor::full(DType::i32, {std::ssize(ids), TinyModel::kPositions}, -1);
    Tokens cu_seqlens_q{0}, seq_lens;
    for (int64_t b = 0; b < std::ssize(ids); ++b) {
      Tokens slots = requests_[ids[b]].slots;
      cu_seqlens_q.push_back((b + 1) * drafting_.nodes);
      slots.insert(slots.end(), cache_loc.begin() + cu_seqlens_q[b], cache_loc.begin() + cu_seqlens_q[b + 1]);
      seq_lens.push_back(std::ssize(slots));
      for (int64_t j = 0; j < seq_lens[b]; j += page_size_) {
        const int64_t page = slots[j] / page_size_;
        table.write(table.at(b, j / page_size_), static_cast<double>(page));
      }
    }
    const Tensor pages = cache_.reshaped({kSlots / page_size_, page_size_, 2, kWidth});
    const Case c{.op = "attention",
                 .params = {{"out_dtype", "f32"}},
                 .inputs = {{"q", q.reshaped({count, 1, kWidth})},
                            {"cu_seqlens_q", indices(cu_seqlens_q)},
                            {"k_cache", pages.slice(2, 0, 1).clone()},
                            {"v_cache", pages.slice(2, 1, 2).clone()},
                            {"block_table", table},
                            {"seq_lens", indices(seq_lens)},
                            {"custom_mask", tree.at("tree_mask")},
                            {"positions", tree.at("positions")}}};
    const Tensor out = kernels_.attention.outputs(c).at("out").reshaped({q.numel()});
    std::vector<double> values(out.numel());
    out.read_row(out.data, values.data());
    return tensor(DType::f32, q.shape, values);
  }

  void record(Request& request, int64_t b, const Tensors& committed, const Tokens& cache_loc) {
    const int64_t accepted = committed.at("accept_length").integer(b);
    counts_.accepted += accepted;
    for (int64_t i = 0; i <= accepted; ++i) {
      request.tokens.push_back(committed.at("tokens").integer(b, i));
      request.slots.push_back(committed.at("kept_slots").integer(b, i));
      counts_.moved += request.slots.back() != committed.at("source_slots").integer(b, i) ? 1 : 0;
    }
    EXPECT_EQ(committed.at("new_seq_lens").integer(b), std::ssize(request.slots));
    Tokens freed;
    for (int64_t i = 0; i < drafting_.nodes; ++i) {
      if (committed.at("free_mask").integer(b, i) != 0) freed.push_back(cache_loc[b * drafting_.nodes + i]);
    }
    release(freed);
    for (int64_t j = 0; j < std::ssize(request.slots); ++j) {
      EXPECT_EQ(
          first_difference(cache_.select(0, request.slots[j]), model_.key_and_value(request.tokens[j], j)),
          -1)
          << "the cache at position " << j;
    }
    if (committed.at("finished").integer(b) == 0) return;
    EXPECT_EQ(request.tokens, request.plain);
    release(std::exchange(request.slots, {}));
    ++counts_.finished;
  }

  void release(const Tokens& slots) {
    pool_.release(slots);  // which rejects a slot freed twice
    for (const int64_t slot : slots) cache_.select(0, slot).fill(kNaN);
  }

  Kernels& kernels_;
  const TinyModel& model_;
  Drafting drafting_;
  int64_t page_size_;
  KeyedRandom random_;
  reference::SlotPool pool_{kSlots / page_size_, page_size_};
  Tensor cache_ = Tensor::full(DType::f16, {kSlots, 2 * kWidth}, kNaN);
  std::vector<Request> requests_;
  DraftInput next_;
  Counts counts_;
};

TEST(LawsOfDraftTrees, TheWholeLoopEmitsWhatPlainGreedyDecodingEmits) {
  constexpr int64_t kRequests = 7;  // one joins at each of the first steps
  Kernels kernels;
  for (int64_t round = 0; round < cases(1); ++round) {
    const KeyedRandom random = KeyedRandom(seed())[round];
    const TinyModel model(random("model"));
    for (const int64_t page_size : {1, 4, 16}) {
      for (const Drafting drafting : {Drafting{1, 4, 5}, Drafting{3, 4, 12}}) {
        SCOPED_TRACE(fmt::format("ATTNCHECK_SEED={}, round {}, page {}, topk {}", seed(), round, page_size,
                                 drafting.topk));
        Engine engine(kernels, model, drafting, page_size, random[page_size][drafting.topk]);
        for (int64_t step = 0; step < kRequests || !engine.is_idle(); ++step) {
          if (step < kRequests) engine.admit();
          engine.step();
          ASSERT_FALSE(HasFailure()) << "at step " << step;
        }
        const Engine::Counts& counts = engine.counts();
        EXPECT_EQ(counts.finished, kRequests);
        EXPECT_GT(counts.accepted, 0);
        EXPECT_GT(counts.cut_short, 0);
        EXPECT_EQ(counts.moved > 0, page_size > 1 && drafting.topk > 1);
      }
    }
  }
}

// The generator's paths all ascend, as those of `build_tree`'s trees do, but the definition does not need it.
TEST(LawsOfDraftTrees, CommitFollowsAPathInAnyOrder) {
  const Tensors out =
      KernelUnderTest("commit").outputs({.op = "commit",
                                         .params = {{"page_size", int64_t{2}}},
                                         .inputs = {{"accept_index", rows_of({0, 3, 1, -1}, 1)},
                                                    {"predict", indices({7, 9, -1, 8, -1})},
                                                    {"cache_loc", indices({11, 4, 5, 20, 21})},
                                                    {"seq_lens", indices({5})}}});
  EXPECT_TRUE(close(out, {{"tokens", rows_of({7, 8, 9, -1}, 1)},
                          {"accept_length", indices({2})},
                          {"finished", Tensor::of(DType::u8, {0})},
                          {"new_seq_lens", indices({8})},
                          {"source_slots", rows_of({11, 20, 4, -1}, 1)},
                          {"kept_slots", rows_of({11, 4, 5, -1}, 1)},
                          {"free_mask", tensor(DType::u8, {1, 5}, {0, 0, 0, 1, 1})}}));
}

}  // namespace
}  // namespace attncheck::testing
