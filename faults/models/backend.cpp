// One model of the catalogue behind the C interface. catalogue.h gives the options.
#include "attncheck/backend.h"

#include <map>

#include "core/c_call.h"
#include "faults/catalogue.h"
#include "faults/models/kernels.h"

namespace attncheck::faults {
namespace {

struct Kernel {
  void (*run)(const Call&);
  int64_t (*workspace_bytes)(const Call&) = nullptr;
};

const std::map<std::string, Kernel> kKernels{{"attention", {attention, split_workspace}},
                                             {"cascade_attention", {cascade_attention}},
                                             {"merge_states", {merge_states}},
                                             {"mla_decode", {mla_decode, split_workspace}},
                                             {"mla_prefill", {mla_prefill}},
                                             {"sparse_mla", {sparse_mla}},
                                             {"write_kv_cache", {write_kv_cache}},
                                             {"write_mla_cache", {write_mla_cache}},
                                             {"compress_kv", {compress_kv}},
                                             {"block_scores", {block_scores}},
                                             {"quantize", {quantize}},
                                             {"write_index_cache", {write_index_cache}},
                                             {"index_logits", {index_logits}},
                                             {"topk", {topk}},
                                             {"indexer", {indexer, indexer_workspace}},
                                             {"target_probs", {target_probs}},
                                             {"verify_greedy", {verify_greedy}},
                                             {"verify_sampling", {verify_sampling}},
                                             {"verify_chain", {verify_chain}}};

Model model;
bool clears_workspace = false;

Call model_call(const attncheck_call& given) { return call_of<Call>(given, model.fault, model.options); }

attncheck_status open(const char* options, char* message) {
  return guarded(message, [text = std::string_view(options)] {
    const size_t plus = text.find('+');
    model = model_named(text.substr(0, plus));
    clears_workspace = plus != std::string_view::npos;
    if (clears_workspace)
      model = variant_of(model, enum_named<Variant>("variant", text.substr(plus + 1), kVariantNames));
  });
}

const char* contract(const char* op) { return op == model.op ? model.contract.c_str() : nullptr; }

attncheck_status workspace_size(const attncheck_call* call, size_t* bytes, char* message) {
  return guarded(message, [&] {
    const Kernel& kernel = kKernels.at(call->op);
    *bytes = kernel.workspace_bytes == nullptr ? 0 : kernel.workspace_bytes(model_call(*call));
  });
}

attncheck_status run(const attncheck_call* given, char* message) {
  return guarded(message, [&] {
    const Call call = model_call(*given);
    if (clears_workspace) call.workspace.fill(0);
    kKernels.at(given->op).run(call);
  });
}

}  // namespace
}  // namespace attncheck::faults

const attncheck_backend* attncheck_get_backend() {
  namespace faults = attncheck::faults;
  static const attncheck_backend api{sizeof api,       ATTNCHECK_ABI_VERSION,  ATTNCHECK_CPU, faults::open,
                                     faults::contract, faults::workspace_size, faults::run};
  return &api;
}
