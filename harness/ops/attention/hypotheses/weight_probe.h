// The output of a softmax is linear in V. So if V is 1 in one channel for a stored key, and 0 for the others,
// that channel of the output is the weight which the kernel gave that key.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"
#include "reference/attention/head.h"

namespace attncheck {

// Where an operation keeps its values.
struct ValueStore {
  struct Place {
    size_t tensor = 0;
    int64_t page = -1;  // of a list's entry that names no key
    int64_t offset = 0;
  };

  reference::Problem problem;
  std::vector<Tensor> tensors;               // views of the case's inputs, each [pages,P,Hk,Dv]
  std::vector<std::vector<Place>> requests;  // the place of each key
  int64_t page_size = 1;
  bool is_apart = false;  // from K, so that a probe leaves the scores as they are
};

// The case has its own copies of the inputs, which this may change further.
using StoreOf = std::function<ValueStore(const Case&)>;

// What a row may weigh: one of its request's keys, or some stored values that are none of those.
struct KeyGroup {
  enum class Kind : uint8_t { own, other_head, other_request, unused };

  Kind kind;
  int64_t index;  // of the key, the KV head or the request
};

struct ProbedRow {
  int64_t index = 0;  // within the head
  int64_t head = 0;   // of the query
  std::string name;
  std::vector<double> weights;  // by group
  double lse = 0;               // natural, or NaN if the kernel has none
};

// The rows that share a request and a KV head with the worst row, which comes first.
struct Weighing {
  ValueStore store;
  const reference::Head* head = nullptr;
  int64_t kv_head = 0;
  std::vector<KeyGroup> groups;
  std::vector<int64_t> group_of_key;  // -1 where there is no key. A list may name one key twice
  std::vector<ProbedRow> rows;
};

// Runs the kernel on the failing case with q times `q_factor`, and with nothing else in the logits.
// Nothing if that takes too many calls, or if the kernel mixes up the channels.
std::optional<Weighing> weigh_keys(HypothesisTester& tester, const StoreOf& store_of, double q_factor);

// States what those weights show.
void probe_keys(HypothesisTester& tester, const StoreOf& store_of);

}  // namespace attncheck
