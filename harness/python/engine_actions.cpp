#include "harness/python/engine_actions.h"

#include "core/attention/cascade_attention.h"
#include "core/indexer/indexer.h"
#include "core/indices.h"
#include "reference/speculative/engine_rules.h"

namespace attncheck::python {
namespace {

using reference::DraftInput;
using reference::SlotPool;
using Integers = std::vector<int64_t>;

// Slots return as a Python list. This is above real use, and keeps a mistaken count from filling the memory.
constexpr int64_t kSlotsInOneCall = int64_t{1} << 22;

// Python has checked that every integer fits in int64_t. This checks a range that the rule itself does not.
Integers naturals_from(const Json& request, const std::string& name, int64_t most) {
  Integers values = request.at(name);
  for (size_t i = 0; i < values.size(); ++i) expect_size(fmt::format("{}[{}]", name, i), values[i], 0, most);
  return values;
}

Tensors tensors_in(const Json& request) {
  return case_from({{"op", ""}, {"params", Json::object()}, {"inputs", request.at("tensors")}}).inputs;
}

DraftInput draft_from(const Json& requests) {
  DraftInput draft;
  for (const Json& request : requests) {
    const int64_t id = request.at("id");
    in_context(fmt::format("request {}", id), [&] {
      const int64_t first = json_integer(request.at("first_position"), "first_position", 0, INT32_MAX);
      const Integers tokens = naturals_from(request, "tokens", INT32_MAX);
      const Tensor hidden = tensors_in(request).at("hidden");
      expect_shape(hidden, {{"tokens", std::ssize(tokens)}, {"E"}});
      draft.requests.push_back({id, first, tokens, hidden});
    });
  }
  return DraftInput{}.merged(draft);  // which rejects a repeated id
}

Json draft_message(const DraftInput& draft, Owners& owners) {
  Json json = Json::array();
  for (const DraftInput::Request& request : draft.requests) {
    json.push_back({{"id", request.id},
                    {"first_position", request.first_position},
                    {"tokens", request.tokens},
                    {"tensors", to_message(Tensors{{"hidden", request.hidden}}, owners)}});
  }
  return json;
}

// DraftInput::after_commit trusts the outputs of `commit`, but these may come from the user's kernel.
void expect_committed(const Tensors& given) {
  const Params none;
  const Arguments in(
      given, none,
      {"accept_index", "hidden", "tokens", "accept_length", "new_seq_lens", "finished", "free_mask"}, {});
  const DTypes flag_types{DType::u8, DType::boolean, DType::i32, DType::i64};
  const Tensor tokens = in.tensor("tokens", kIndexTypes, {{"B"}, {"S+1"}});
  const Axis batch{"B", tokens.shape[0]};
  const Tensor accept_index = in.tensor("accept_index", kIndexTypes, {batch, {"S+1", tokens.shape[1]}});
  const Tensor accept_length = in.tensor("accept_length", kIndexTypes, {batch});
  const Tensor new_seq_lens = in.tensor("new_seq_lens", kIndexTypes, {batch});
  const Tensor finished = in.tensor("finished", flag_types, {batch});
  const int64_t nodes = in.tensor("free_mask", flag_types, {batch, {"n"}}).shape[1];
  for (int64_t b = 0; b < batch.size; ++b) {
    checked_entry(finished, "a flag", 0, 1, b);
    const int64_t emitted = 1 + checked_entry(accept_length, "a number of drafts", 0, tokens.shape[1] - 1, b);
    checked_entry(new_seq_lens, "a length with the emitted tokens", emitted, INT32_MAX, b);
    for (int64_t i = 0; i < emitted; ++i) {
      checked_entry(accept_index, "a node of its request", b * nodes, (b + 1) * nodes - 1, b, i);
      checked_entry(tokens, "a token", 0, INT32_MAX, b, i);
    }
  }
}

Json answer_use_cascade(const Json& request, Owners& /*owners*/) {
  return use_cascade({.common_prefix_len = request.at("common_prefix_len"),
                      .query_lens = naturals_from(request, "query_lens", limits::kTokens),
                      .heads = request.at("heads"),
                      .kv_heads = request.at("kv_heads"),
                      .multiprocessors = request.at("multiprocessors"),
                      .alibi = request.at("alibi"),
                      .sliding_window = request.at("sliding_window"),
                      .local_attention = request.at("local_attention"),
                      .context_parallel = request.at("context_parallel")});
}

Json answer_chunk_rows(const Json& request, Owners& /*owners*/) {
  return engine_chunk_rows(request.at("tokens"), request.at("keys"), request.at("free_bytes"),
                           request.at("total_bytes"));
}

Json answer_simulated_length(const Json& request, Owners& /*owners*/) {
  const auto method = enum_named<reference::Simulation>("method", request.at("method").get<std::string>(),
                                                        {"normal", "matching_mean"});
  std::mt19937_64 random(json_integer(request.at("seed"), "seed", 0, INT64_MAX));
  return reference::simulated_length(method, request.at("mean"), request.at("steps"), random);
}

Json answer_after_prefill(const Json& request, Owners& owners) {
  const Integers prompt = naturals_from(request, "prompt", INT32_MAX);
  const int64_t sampled = json_integer(request.at("sampled"), "sampled", 0, INT32_MAX);
  return draft_message(
      DraftInput::after_prefill(request.at("id"), prompt, sampled, tensors_in(request).at("hidden")), owners);
}

Json answer_after_commit(const Json& request, Owners& owners) {
  const Tensors given = tensors_in(request);
  expect_committed(given);
  return draft_message(
      DraftInput::after_commit(request.at("ids"), given.at("accept_index"), given, given.at("hidden")),
      owners);
}

Json answer_filtered(const Json& request, Owners& owners) {
  return draft_message(draft_from(request.at("requests")).filtered(request.at("ids")), owners);
}

Json answer_merged(const Json& request, Owners& owners) {
  return draft_message(draft_from(request.at("requests")).merged(draft_from(request.at("later"))), owners);
}

const std::map<std::string, Json (*)(const Json&, Owners&)> kEngineRules{
    {"use_cascade", answer_use_cascade},
    {"chunk_rows", answer_chunk_rows},
    {"simulated_length", answer_simulated_length},
    {"after_prefill", answer_after_prefill},
    {"after_commit", answer_after_commit},
    {"filtered", answer_filtered},
    {"merged", answer_merged}};

}  // namespace

Json apply_engine_rule(const Json& request, Owners& owners) {
  return kEngineRules.at(request.at("rule").get<std::string>())(request, owners);
}

Json open_slot_pool(const Json& request, Owners& owners) {
  owners = {std::make_shared<SlotPool>(request.at("pages"), request.at("page_size"))};
  return {};
}

Json ask_slot_pool(const Json& request, const Owners& owners) {
  SlotPool& pool = *static_cast<SlotPool*>(owners.at(0).get());
  const std::string rule = request.at("rule");
  if (rule == "allocate") {
    const Integers seq_lens = request.at("seq_lens");
    const int64_t most = kSlotsInOneCall / std::max<int64_t>(1, std::ssize(seq_lens));
    return pool.allocate(seq_lens, request.at("last_slots"),
                         json_integer(request.at("count"), "count", 0, most));
  }
  if (rule == "release") pool.release(request.at("slots"));
  return pool.free_pages();
}

}  // namespace attncheck::python
