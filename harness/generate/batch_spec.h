// What the index builders and the bookkeeping of draft trees share: a batch of requests, exact outputs, and
// so no bound to derive.
#pragma once

#include "core/keyed_random.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"
#include "harness/judge/element_verdict.h"

namespace attncheck {

struct BatchSpec {
  struct Member {
    int64_t id = 0;
    int64_t length = 0;

    bool operator==(const Member&) const = default;
  };

  // What a request costs, in numbers, and where its length has edges.
  struct Lengths {
    const char* setting = "lk";
    int64_t per_token = 1;
    int64_t per_request = 0;
    int64_t page_size = 1;
    int64_t longest = INT64_MAX;
  };

  uint64_t seed = 0;
  std::vector<Member> requests;
  DType index_dtype = DType::i32;
  bool mixed_indices = false;
  PlacementSpec placement;

  bool operator==(const BatchSpec&) const = default;

  static BatchSpec draw(Draw& d, const DrawContext& context);
  void draw_lengths(Draw& d, const DrawContext& context, const Lengths& lengths);
  int64_t room(const DrawContext& context) const;        // the numbers that one request can afford
  void expect_fits(Draw& d, int64_t per_request) const;  // rules out a case that no machine should build
  std::vector<BatchSpec> shrinks() const;

  int64_t size() const { return std::ssize(requests); }
  int64_t longest() const;
  KeyedRandom random(int64_t b) const { return KeyedRandom(seed)[requests[b].id]; }
  Tensor seq_lens() const;

  // An input that holds poison throughout.
  Tensor unused(const std::string& name, DType dtype, const Shape& shape, const Contract& contract) const;

  // Takes a case whose indices are all i32, and gives it their types and its placement.
  Case finish(Case c, std::vector<Names> far, const Contract& contract) const;
};

// 0 ... count - 1 in a random order.
std::vector<int64_t> random_order(int64_t count, KeyedRandom random);

int64_t draw_page_size(Draw& d);

// The rows that an operation only copies.
struct CopiedRowsSpec {
  DType dtype = DType::bf16;
  int64_t width = 1;

  bool operator==(const CopiedRowsSpec&) const = default;

  static Settings settings(Settings more);
  static CopiedRowsSpec draw(Draw& d, int64_t widest);
  std::vector<CopiedRowsSpec> shrinks() const;
  void fill(const Tensor& rows, int64_t row, KeyedRandom random) const;
};

// Adds the settings of BatchSpec. Where no tensor is ever large, far offsets go only to those who ask.
Contract::Schema batch_schema(Settings settings, Names inputs, bool has_large_tensors);

// A signature's start: the traits `batch` and `setting`, and a summary that gives the lengths.
CaseInfo batch_info(const Tensor& lengths, const char* setting = "lk");

// Adds the traits of the index tensors' types.
void add_index_types(CaseInfo& info, const Tensors& inputs);

// Spec has a generator's four functions, and: the type Args; describe(args), a CaseInfo but for its outputs
// and index types; solve(args); and, if parts of the outputs are not judged, judged(args, outputs).
template <class Spec>
Operation exact_operation(const char* name, const Contract::Schema& schema) {
  static constexpr auto kRead = [](const Case& c) { return Spec::Args::read(c.inputs, c.params); };
  static constexpr auto kJudged = []([[maybe_unused]] const Case& c, const Contract&,
                                     const Tensors& outputs) {
    if constexpr (requires { &Spec::judged; }) {
      return Spec::judged(kRead(c), outputs);
    } else {
      return outputs;
    }
  };
  return {.name = name,
          .schema = schema,
          .outputs = [](const Case& c, const Contract&) { return kRead(c).outputs(); },
          .validate =
              [](const Case& c, const Contract&) {
                const auto args = kRead(c);
                args.check_values();
                CaseInfo info = Spec::describe(args);
                info.outputs = args.outputs();
                add_index_types(info, c.inputs);
                return info;
              },
          .reference = [](const Case& c) { return Spec::solve(kRead(c)); },
          .judge =
              [](const Case& c, const Contract& contract, const Tensors& actual) {
                return judge_exact(Spec::solve(kRead(c)), kJudged(c, contract, actual));
              },
          .generator = generator_of<Spec>,
          .defined_outputs = kJudged};
}

}  // namespace attncheck
