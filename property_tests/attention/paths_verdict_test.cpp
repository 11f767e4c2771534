// The verdicts of cascade, context parallelism and split plans, on right and on faulty models.
#include <cmath>
#include <numbers>

#include "core/attention/cascade_attention.h"
#include "core/error.h"
#include "harness/ops/attention/split_plan.h"
#include "property_tests/support/first_failure.h"
#include "reference/attention/dcp_attention.h"
#include "reference/attention/state.h"

namespace attncheck::testing {
namespace {

using reference::Head;
using reference::State;

enum class Slip : uint8_t {
  none,
  sink_in_every_pass,
  merges_base_2_lses,
  multiplies_empty_states,
  loses_last_old_key,  // of the prefix, or of the context
  local_positions,     // as if a rank's keys were the last before the queries
  lengths_rounded_down
};

// Some of a head's keys. place(j) is the key whose position key j takes, or -1 if it is not among them.
class Pass : public Head {
 public:
  Pass(std::shared_ptr<const Head> whole, std::function<int64_t(int64_t)> place, bool with_sink)
      : Head(*whole), whole_(std::move(whole)), place_(std::move(place)), with_sink_(with_sink) {}

  void query(int64_t row, double* values) const override { whole_->query(row, values); }
  void key(int64_t j, double* values) const override { whole_->key(j, values); }
  void value(int64_t j, double* values) const override { whole_->value(j, values); }
  KeyRange range(int64_t row) const override { return whole_->range(row); }
  void bias(int64_t row, int64_t first, std::span<double> biases) const override {
    for (int64_t n = 0; n < std::ssize(biases); ++n) {
      biases[n] = -kInfinity;
      if (const int64_t j = place_(first + n); j >= 0) whole_->bias(row, j, biases.subspan(n, 1));
    }
  }
  double bias_magnitude(int64_t /*row*/, int64_t /*j*/) const override { return 0; }
  double sink(int64_t row) const override { return with_sink_ ? whole_->sink(row) : -kInfinity; }
  int64_t output_row(int64_t row) const override { return whole_->output_row(row); }

 private:
  std::shared_ptr<const Head> whole_;
  std::function<int64_t(int64_t)> place_;
  bool with_sink_;
};

// Exact passes, whose states are stored, weighted and added up in the output's type, as engines do.
class Engine {
 public:
  Engine(const Call& call, Slip slip) : slip_(slip) {
    if (call.op == "dcp_attention") {
      dcp_ = DcpArgs::read(call.inputs, call.params);
      args_ = dcp_->whole();
    } else {
      const auto cascade = CascadeArgs::read(call.inputs, call.params);
      args_ = cascade.whole;
      prefix_ = cascade.common_prefix_len;
    }
    scalar_ = Tensor::zeros(args_.out_dtype, {1});
  }

  CallResult run(const Tensors& outputs) const {
    std::vector<State> old;
    for (int64_t rank = 0; rank < ranks(); ++rank) old.push_back(pass(rank));
    const State state = merge({dcp_ ? merge(old, true) : old[0], pass(ranks())}, false);
    CallResult call_result{{}, outputs};
    for (int64_t row = 0; row < state.lse.numel(); ++row) {
      const auto [token, head] = std::div(row, args_.heads());
      outputs.at("out").write_row(outputs.at("out").at(token, head), state.out_row(row));
      outputs.at("lse").write(outputs.at("lse").at(token, head), state.lse_row(row));
    }
    if (!dcp_) return call_result;
    const Tensor lengths = call_result.outputs["local_lens"] = reference::local_lens(*dcp_);
    for (int64_t b = 0; slip_ == Slip::lengths_rounded_down && b < args_.batch(); ++b)
      lengths.select(1, b).fill(lengths.real(ranks() - 1, b));
    return call_result;
  }

 private:
  int64_t ranks() const { return dcp_ ? dcp_->ranks() : 1; }

  double stored(double value) const {
    scalar_.write(scalar_.data, value);
    return scalar_.real(0);
  }

  // The pass past the last rank is that of the suffixes, or of the new tokens.
  int64_t place(int64_t rank, int64_t old_keys, int64_t j) const {
    if (j >= old_keys) return rank == ranks() ? j : -1;
    if (slip_ == Slip::loses_last_old_key && j == old_keys - 1) return -1;
    if (rank != (dcp_ ? j / dcp_->interleave % ranks() : 0)) return -1;
    return slip_ == Slip::local_positions ? old_keys - 1 - (old_keys - 1 - j) / ranks() : j;
  }

  State pass(int64_t rank) const {
    reference::Problem problem =
        reference::attention_problem(args_, {}, dcp_ ? reference::key_finder(*dcp_) : reference::KeyFinder());
    auto head = problem.parts.begin();
    for (const Request& request : requests_of(args_)) {
      const int64_t old_keys = dcp_ ? request.keys - request.queries : prefix_;
      for (int64_t n = 0; request.queries > 0 && n < args_.kv_heads(); ++n, ++head) {
        *head = std::make_shared<Pass>(
            *head, [=, this](int64_t j) { return place(rank, old_keys, j); },
            rank == ranks() || slip_ == Slip::sink_in_every_pass);
      }
    }
    State state = reference::attend(problem);
    for (double* value = state.out_row(0); value < state.out_row(state.lse.numel()); ++value)
      *value = stored(*value);
    return state;
  }

  State merge(const std::vector<State>& states, bool stores_each_step) const {
    const double unit = slip_ == Slip::merges_base_2_lses ? std::numbers::ln2 : 1;
    State sum = State::empty(args_.tokens(), args_.heads(), args_.head_dim_v());
    for (int64_t row = 0; row < sum.lse.numel(); ++row) {
      double top = -kInfinity;
      for (const State& state : states) top = std::max(top, state.lse_row(row));
      if (top == -kInfinity && slip_ != Slip::multiplies_empty_states) continue;
      double total = 0;
      for (const State& state : states) total += std::exp((state.lse_row(row) - top) / unit);
      sum.lse_row(row) = static_cast<float>(top + std::log(total) * unit);
      for (const State& state : states) {
        const double weight = std::exp((state.lse_row(row) - top) / unit) / total;
        for (int64_t c = 0; c < args_.head_dim_v(); ++c) {
          double& value = sum.out_row(row)[c];
          const double term = weight * state.out_row(row)[c];
          value = stores_each_step ? stored(value + stored(term)) : value + term;
        }
      }
    }
    return sum;
  }

  Slip slip_;
  std::optional<DcpArgs> dcp_;
  AttentionArgs args_;
  int64_t prefix_ = 0;
  Tensor scalar_;  // of the output's type
};

KernelFn engine(Slip slip) {
  return [slip](const Call& call) { return Engine(call, slip).run(call.outputs); };
}

CaseSource narrow_cases(const std::string& op, const std::string& arithmetic = "") {
  const std::string contract = fmt::format(
      R"({{"supports": {{"head_dim": {{"max": 16}}, "head_dim_v": {{"max": 16}}, "group": {{"max": 2}},
          "kv_heads": {{"max": 2}}, "lq": {{"max": 5}}, "batch": {{"max": 3}}}}, "arithmetic": {{{}}}}})",
      arithmetic);
  return source_of(op, {}, contract);
}

void expect_no_failure(const CaseSource& source, const KernelFn& kernel) {
  for_cases(source, 60, [&](const Case& c) {
    const Verdict verdict = CaseCheck(c, source.contract).run(kernel);
    EXPECT_TRUE(verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak) << verdict.detail;
  });
}

bool is_caught(const CaseSource& source, const KernelFn& kernel) {
  return first_failure(source, kernel, Seconds(0)).verdict.failed();
}

// With exact weights declared, nothing but the allowance for states covers the engine.
TEST(PathVerdict, StatesInTheOutputsTypePassUnlessTheContractSaysFp32) {
  for (const char* op : {"cascade_attention", "dcp_attention"}) {
    expect_no_failure(narrow_cases(op, R"("weights": "f32")"), engine(Slip::none));
    EXPECT_TRUE(is_caught(narrow_cases(op, R"("weights": "f32", "states": "f32")"), engine(Slip::none)))
        << op;
  }
}

TEST(PathVerdict, FaultsAreCaughtUnderTheDefaultContract) {
  for (const Slip slip : {Slip::sink_in_every_pass, Slip::merges_base_2_lses, Slip::loses_last_old_key}) {
    for (const char* op : {"cascade_attention", "dcp_attention"})
      EXPECT_TRUE(is_caught(narrow_cases(op), engine(slip))) << op << static_cast<int>(slip);
  }
  for (const Slip slip : {Slip::multiplies_empty_states, Slip::local_positions, Slip::lengths_rounded_down})
    EXPECT_TRUE(is_caught(narrow_cases("dcp_attention"), engine(slip))) << static_cast<int>(slip);
}

TEST(PathVerdict, FailuresShrinkInsideTheirPath) {
  const auto expect_smallest = [](const char* op, Slip slip, const Names& parts) {
    const std::string summary = first_failure(narrow_cases(op), engine(slip)).smallest_summary;
    for (const std::string& part : parts) EXPECT_NE(summary.find(part), std::string::npos) << summary;
  };
  expect_smallest("cascade_attention", Slip::sink_in_every_pass,
                  {"1 request: 1 query", "1 head of", "sinks"});
  expect_smallest("dcp_attention", Slip::lengths_rounded_down, {"1 request", "2 ranks; interleave 1"});
}

// Request 0 has two tiles, which see 9 and 10 keys. Request 1 has more queries than keys, so its first sees
// none.
Verdict judge_rows(const std::vector<int64_t>& offsets, std::vector<double> rows) {
  const auto args = SplitPlanArgs::read(
      {{"cu_seqlens_q", Tensor::of(DType::i32, {0, 3, 6})}, {"seq_lens", Tensor::of(DType::i32, {10, 1})}},
      {{"workers", int64_t{2}},
       {"q_tile", int64_t{2}},
       {"kv_granularity", int64_t{4}},
       {"max_splits", int64_t{2}},
       {"causal", true}});
  rows.resize(8 * kWorkColumns, -7);
  return judge_plan(args, Tensor::of(DType::i32, offsets), tensor(DType::i32, {8, kWorkColumns}, rows));
}

const std::vector<double> kRightRows{0, 0, 2, 8, 10,  //
                                     1, 2, 3, 0, 1,   //
                                     0, 2, 3, 0, 10,  //
                                     1, 0, 2, 0, 0,   //
                                     0, 0, 2, 0, 8};

TEST(PlanVerdict, AnyValidPlanPassesWithItsBalance) {
  const Verdict verdict = judge_rows({0, 1, 5}, kRightRows);
  EXPECT_EQ(verdict.outcome, Outcome::pass);
  EXPECT_TRUE(verdict.detail.starts_with("balance 1.742")) << verdict.detail;  // 27 of 31, on two workers

  std::vector<double> rows = kRightRows;
  rows.insert(rows.end(), {1, 0, 2, 0, 1, 0, 2, 3, 4, 4});  // keys that are not seen, and an empty part
  EXPECT_EQ(judge_rows({0, 0, 7}, rows).outcome, Outcome::pass);
}

TEST(PlanVerdict, EachRuleIsEnforced) {
  const auto expect_failure = [](const Verdict& verdict, const std::string& text) {
    EXPECT_TRUE(verdict.failed() && verdict.detail.find(text) != std::string::npos)
        << verdict.detail << "; " << text;
  };
  expect_failure(judge_rows({1, 1, 5}, kRightRows), "work_indptr[0] is 1, expected 0");
  expect_failure(judge_rows({0, 6, 5}, kRightRows), "work_indptr[2] is 5, expected from 6 to 8");
  expect_failure(judge_rows({0, 1, 9}, kRightRows), "work_indptr[2] is 9");
  expect_failure(judge_rows({0, 1, 6}, kRightRows), "work[5,0] is -7, expected a request");
  expect_failure(judge_rows({0, 1, 4}, kRightRows), "queries 0 to 1 of request 0: no part has keys 0 to 7");
  const std::vector<std::tuple<size_t, double, std::string>> changes{
      {1, 1, "work[0,1] is 1, expected a multiple of q_tile"},
      {12, 4, "work[2,2] is 4, expected 3, where the tile ends"},
      {3, 7, "work[0,3] is 7, expected a multiple of kv_granularity"},
      {4, 12, "work[0,4] is 12, expected at most 10"},
      {4, 4, "work[0,4] is 4, expected at least kv_begin"},
      {3, 4, "work[4] and work[0] both have key 4"},
      {4, 8, "no part has keys 8 to 8"},
      {15, 0, "they have 3 parts, but max_splits is 2"}};
  for (const auto& [index, value, text] : changes) {
    std::vector<double> rows = kRightRows;
    rows[index] = value;
    expect_failure(judge_rows({0, 1, 5}, rows), text);
  }
  std::vector<double> rows = kRightRows;
  rows.erase(rows.begin() + 15, rows.begin() + 20);
  expect_failure(judge_rows({0, 1, 4}, rows), "queries 0 to 1 of request 1: no row of work has them");
}

TEST(PlanVerdict, TheReferencePassesAndAStalePlanDoesNot) {
  const CaseSource source = source_of("split_plan");
  const auto reference = [&](const Call& call) { return CallResult{{}, reference_for(call)}; };
  expect_no_failure(source, reference);

  CallResult last;
  const auto cached_by_shape = [&](const Call& call) {
    const auto fits = [&](const char* name) {
      return last.outputs.at(name).shape == call.outputs.at(name).shape;
    };
    if (last.outputs.empty() || !fits("work") || !fits("work_indptr")) last = reference(call);
    return last;
  };
  EXPECT_TRUE(is_caught(source_of("split_plan", {"calls=after_other"}), cached_by_shape));
}

TEST(SplitPlan, BadInputIsNamed) {
  const auto refuses = [](int64_t tokens, int64_t keys, const Params& given, const std::string& text) {
    Params params = given;
    for (const char* name : {"workers", "q_tile", "kv_granularity"}) params.emplace(name, int64_t{1});
    const Case c{.op = "split_plan",
                 .params = params,
                 .inputs = {{"cu_seqlens_q", Tensor::of(DType::i64, {0, tokens})},
                            {"seq_lens", Tensor::of(DType::i64, {keys})}}};
    EXPECT_TRUE(rejects([&] { operation_named(c.op).outputs(c, {}); }, text));
  };
  const Params::value_type splits{"max_splits", int64_t{1000}};
  refuses(1, 1, {}, "'max_splits' is missing");
  refuses(1, 1, {splits, {"workers", int64_t{0}}}, "'workers' is 0, but must be from 1");
  refuses(1, -1, {splits}, "seq_lens[0] is -1");
  refuses(-1, 1, {splits}, "cu_seqlens_q decreases");
  refuses(int64_t{1} << 40, 1, {splits}, "cu_seqlens_q[1] is 1099511627776");
  refuses(1 << 20, 1, {splits}, "max_splits times the number of query tiles is 1048576000");
}

}  // namespace
}  // namespace attncheck::testing
