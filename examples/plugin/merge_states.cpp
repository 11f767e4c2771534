// A whole plug-in: the merge of two attention states, in fp32 on the host.
#include <attncheck/backend.h>

#include <algorithm>
#include <cmath>

namespace {

template <class... Index>
float& at(const attncheck_tensor* tensor, Index... index) {
  const int64_t* stride = tensor->strides;
  int64_t offset = 0;
  ((offset += index * *stride++), ...);
  return static_cast<float*>(tensor->data)[offset];
}

const char* contract(const char* op) {
  if (strcmp(op, "merge_states") != 0) return nullptr;
  return R"({"supports": {"dtype": "f32", "states": 2, "empty_states": false}})";
}

attncheck_status run(const attncheck_call* call, char* /*message*/) {
  const attncheck_tensor* outs = attncheck_find_tensor(call->inputs, "outs");
  const attncheck_tensor* lses = attncheck_find_tensor(call->inputs, "lses");
  const attncheck_tensor* out = attncheck_find_tensor(call->outputs, "out");
  const attncheck_tensor* lse = attncheck_find_tensor(call->outputs, "lse");
  for (int64_t t = 0; t < out->shape[0]; ++t) {
    for (int64_t h = 0; h < out->shape[1]; ++h) {
      const float top = std::max(at(lses, 0, t, h), at(lses, 1, t, h));
      const float a = std::exp(at(lses, 0, t, h) - top);
      const float b = std::exp(at(lses, 1, t, h) - top);
      at(lse, t, h) = top + std::log(a + b);
      for (int64_t c = 0; c < out->shape[2]; ++c)
        at(out, t, h, c) = (a * at(outs, 0, t, h, c) + b * at(outs, 1, t, h, c)) / (a + b);
    }
  }
  return ATTNCHECK_OK;
}

}  // namespace

const attncheck_backend* attncheck_get_backend() {
  static const attncheck_backend backend{.size = sizeof backend,
                                         .abi_version = ATTNCHECK_ABI_VERSION,
                                         .device = ATTNCHECK_CPU,
                                         .contract = contract,
                                         .run = run};
  return &backend;
}
