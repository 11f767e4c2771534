// merge_states of two states. The backend's option names a fault to plant: `faulty.so:overread`.
#include <attncheck/backend.h>

#include <cstdio>
#include <string>

namespace {

std::string fault;

// Grid: row. A thread takes a channel.
__global__ void merge(const float* outs, const float* lses, float* out, float* lse, float factor) {
  const float top = fmaxf(lses[blockIdx.x], lses[gridDim.x + blockIdx.x]);
  const float a = expf(lses[blockIdx.x] - top);
  const float b = expf(lses[gridDim.x + blockIdx.x] - top);
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  out[at] = factor * (a * outs[at] + b * outs[gridDim.x * blockDim.x + at]) / (a + b);
  if (threadIdx.x == 0) lse[blockIdx.x] = top + logf(a + b);
}

__global__ void touch(const volatile float* address) {
  static_cast<void>(*address + 0);  // line of touch
}

template <bool kOther>
__global__ void race(float* unused) {
  __shared__ int word;
  if (threadIdx.x == 0) word = 0;
  __syncthreads();
  if (threadIdx.x == 0 && !kOther) word = 1;  // line of the first race's write
  if (threadIdx.x == 0 && kOther) word = 2;   // line of the second race's write
  if (threadIdx.x == 32) *unused = word;      // line of the races' read
}

__global__ void spin(const volatile float* address) {
  while (*address != 12345.678F) {
  }
}

__global__ void race_then_spin(float* unused, const volatile float* address) {
  __shared__ int word;
  if (threadIdx.x == 0) word = 0;
  __syncthreads();
  if (threadIdx.x == 0) word = 1;
  if (threadIdx.x == 32) *unused = word;
  while (*address != 12345.678F) {
  }
}

__global__ void unsupported(unsigned long long texture, float* out) { *out = tex1Dfetch<float>(texture, 0); }

attncheck_status status_of(cudaError_t error, char* message) {
  std::snprintf(message, ATTNCHECK_MESSAGE_SIZE, "%s", cudaGetErrorString(error));
  return error == cudaSuccess ? ATTNCHECK_OK : ATTNCHECK_ERROR;
}

attncheck_status run(const attncheck_call* call, char* message) {
  const auto data = [](const attncheck_tensor* const* list, const char* name) {
    return static_cast<float*>(attncheck_find_tensor(list, name)->data);
  };
  const int64_t* shape = attncheck_find_tensor(call->outputs, "out")->shape;
  const int rows = shape[0] * shape[1];
  float* lses = data(call->inputs, "lses");
  float* lse = data(call->outputs, "lse");
  float* own = nullptr;
  cudaMalloc(&own, 8);

  if (fault == "overread") touch<<<1, 1>>>(lses + 2 * rows);
  if (fault == "workspace") touch<<<1, 1>>>(static_cast<float*>(call->workspace) + 4);
  if (fault == "own") touch<<<1, 1>>>(own + 2);
  if (fault == "memset") cudaMemsetAsync(lse, 0, 4 * rows + 1);
  if (fault == "shared") touch<<<1, 1, 50 << 10>>>(lses);
  if (fault.find("race") == 0) race<false><<<1, 64>>>(own);
  if (fault == "races") race<true><<<1, 64>>>(own);
  if (fault == "spin") spin<<<1, 1>>>(lses);
  if (fault == "spin-after-race") race_then_spin<<<1, 64>>>(own, lses);
  if (fault == "unsupported" && rows % 4 == 1) unsupported<<<1, 1>>>(0, own);
  touch<<<1, 1>>>(static_cast<float*>(call->workspace) + 3);
  touch<<<1, 1>>>(own + 1);
  merge<<<rows, shape[2]>>>(data(call->inputs, "outs"), lses, data(call->outputs, "out"), lse,
                            fault == "race-and-wrong" ? 1.01F : 1);
  cudaFree(own);
  return status_of(cudaGetLastError(), message);
}

attncheck_backend describe() {
  attncheck_backend backend{sizeof backend, ATTNCHECK_ABI_VERSION, ATTNCHECK_CUDA};
  backend.open = [](const char* options, char* message) {
    fault = options;
    return status_of(cudaSetDevice(0), message) == ATTNCHECK_OK ? ATTNCHECK_OK : ATTNCHECK_NO_DEVICE;
  };
  backend.contract = [](const char* op) -> const char* {
    if (strcmp(op, "merge_states") != 0) return nullptr;
    return R"({"supports": {"dtype": "f32", "states": 2, "empty_states": false, "tokens": {"min": 1, "max": 9},
                            "head_dim_v": {"max": 64}, "strided": false, "far_offsets": false}})";
  };
  backend.workspace_size = [](const attncheck_call*, size_t* bytes, char*) {
    *bytes = 16;
    return ATTNCHECK_OK;
  };
  backend.run = run;
  backend.synchronize = [](char* message) { return status_of(cudaDeviceSynchronize(), message); };
  backend.allocate = [](size_t bytes, void** memory, char* message) {
    return status_of(cudaMalloc(memory, bytes), message);
  };
  backend.release = [](void* memory) { cudaFree(memory); };
  backend.upload = backend.download = [](void* to, const void* from, size_t bytes, char* message) {
    return status_of(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), message);
  };
  return backend;
}

}  // namespace

const attncheck_backend* attncheck_get_backend() {
  static const attncheck_backend backend = describe();
  return &backend;
}
