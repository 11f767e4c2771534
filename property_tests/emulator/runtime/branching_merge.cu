// merge_states of two states, with code that only some cases reach. The backend's option names a fault.
#include <attncheck/backend.h>

#include <string>

namespace {

std::string fault;
int calls = 0;

__device__ float weight(float lse, float top) {
  return expf(lse - top);  // line of the helper
}

// Grid: row. A thread takes a channel.
template <bool kNarrow>
__global__ void merge(const float* outs, const float* lses, float* out, float* lse, float factor) {
  if (blockDim.x > 48)  // line of the test of the width
    __syncthreads();    // line of a wide row
  const float top = fmaxf(lses[blockIdx.x], lses[gridDim.x + blockIdx.x]);
  const float a = weight(lses[blockIdx.x], top);  // line of the helper's call
  const float b = weight(lses[gridDim.x + blockIdx.x], top);
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (kNarrow) __syncthreads();  // line of the other instance
  out[at] = factor * (a * outs[at] + b * outs[gridDim.x * blockDim.x + at]) / (a + b);
  if (threadIdx.x == 0)                   // line of the first thread
    lse[blockIdx.x] = top + logf(a + b);  // line of a logarithm
}

attncheck_status status_of(cudaError_t error) {
  return error == cudaSuccess ? ATTNCHECK_OK : ATTNCHECK_ERROR;
}

attncheck_status run(const attncheck_call* call, char* /*message*/) {
  const auto data = [](const attncheck_tensor* const* list, const char* name) {
    return static_cast<float*>(attncheck_find_tensor(list, name)->data);
  };
  const int64_t* shape = attncheck_find_tensor(call->outputs, "out")->shape;
  const bool is_narrow = shape[2] < 16 || (fault == "later-calls-are-narrow" && calls > 0);
  const bool is_wrong = fault == "wrong-from-32" ? calls >= 32 : !fault.empty();
  ++calls;
  const auto kernel = is_narrow ? merge<true> : merge<false>;
  kernel<<<shape[0] * shape[1], shape[2]>>>(data(call->inputs, "outs"), data(call->inputs, "lses"),
                                            data(call->outputs, "out"), data(call->outputs, "lse"),
                                            is_wrong ? 1.5F : 1);
  return status_of(cudaGetLastError());
}

attncheck_backend describe() {
  attncheck_backend backend{sizeof backend, ATTNCHECK_ABI_VERSION, ATTNCHECK_CUDA};
  backend.open = [](const char* options, char*) {
    fault = options;
    return ATTNCHECK_OK;
  };
  backend.contract = [](const char* op) -> const char* {
    if (strcmp(op, "merge_states") != 0) return nullptr;
    return R"({"supports": {"dtype": "f32", "states": 2, "empty_states": false, "tokens": {"min": 1, "max": 9},
                            "head_dim_v": {"max": 64}, "strided": false, "far_offsets": false, "calls": "once"}})";
  };
  backend.run = run;
  backend.synchronize = [](char*) { return status_of(cudaDeviceSynchronize()); };
  backend.allocate = [](size_t bytes, void** memory, char*) { return status_of(cudaMalloc(memory, bytes)); };
  backend.release = [](void* memory) { cudaFree(memory); };
  backend.upload = backend.download = [](void* to, const void* from, size_t bytes, char*) {
    return status_of(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  };
  return backend;
}

}  // namespace

const attncheck_backend* attncheck_get_backend() {
  static const attncheck_backend backend = describe();
  return &backend;
}
