// Paged decode attention in CUDA, with the bug that docs/tutorial.md finds.
#include <attncheck/backend.h>
#include <cuda_fp16.h>

#include <cstdio>

namespace {

constexpr int kHeadDim = 64;  // also the threads in a block, and the keys in one step
constexpr int kPageSize = 16;

struct Arguments {
  const half* q;           // [requests, heads, kHeadDim]
  const half* k_cache;     // [pages, kPageSize, kv_heads, kHeadDim]
  const half* v_cache;     // likewise
  const int* block_table;  // [requests, table_width]
  const int* seq_lens;     // [requests]
  half* out;               // like q
  int table_width, heads, kv_heads;
  float scale;
};

// One block takes one request and head. In each step a thread scores one key, and then sums one channel of V.
__global__ void decode(Arguments a) {
  __shared__ float logits[kHeadDim];
  const int request = blockIdx.x, head = blockIdx.y, thread = threadIdx.x;
  const int length = a.seq_lens[request];
  const int row = (request * a.heads + head) * kHeadDim;
  const int kv_head = head / (a.heads / a.kv_heads);
  const auto at = [&](int key) {
    const int64_t page = a.block_table[request * a.table_width + key / kPageSize];
    return ((page * kPageSize + key % kPageSize) * a.kv_heads + kv_head) * kHeadDim;
  };

  float top = -INFINITY, total = 0, sum = 0;
  for (int first = 0; first < length; first += kHeadDim) {
    const int keys = min(kHeadDim, length - first);
    if (thread < keys) {
      const half* k = a.k_cache + at(first + thread);
      float dot = 0;
      for (int c = 0; c < kHeadDim; ++c) dot += __half2float(a.q[row + c]) * __half2float(k[c]);
      logits[thread] = dot * a.scale;
    }
    __syncthreads();

    float new_top = top;
    for (int i = 0; i < keys; ++i) new_top = fmaxf(new_top, logits[i]);
    total *= expf(top - new_top);
    sum *= expf(top - new_top);
    for (int i = 0; i < keys; ++i) {
      const float weight = expf(logits[i] - new_top);
      total += weight;
      sum += weight * __half2float(a.v_cache[at(first + i) + thread]);
    }
    top = new_top;
  }
  a.out[row + thread] = __float2half(sum / total);
}

const char* contract(const char* op) {
  if (strcmp(op, "attention") != 0) return nullptr;
  return R"({"supports": {
    "dtype": "f16", "kv_dtype": "f16", "out_dtype": "f16", "index_dtype": "i32",
    "form": "block_table", "layout": "NHD", "head_dim": 64, "head_dim_v": 64, "page_size": 16,
    "batch": {"min": 1}, "lq": 1, "lk": {"min": 1}, "strided": false, "padding": false,
    "window_left": false, "window_right": false, "softcap": false, "alibi": false, "sinks": false,
    "custom_mask": false, "positions": false, "num_splits": false, "omits": ["lse"]}})";
}

attncheck_status status_of(cudaError_t error, char* message) {
  if (error == cudaSuccess) return ATTNCHECK_OK;
  std::snprintf(message, ATTNCHECK_MESSAGE_SIZE, "%s", cudaGetErrorString(error));
  if (error == cudaErrorMemoryAllocation) return ATTNCHECK_UNSUPPORTED;
  return error == cudaErrorIllegalAddress ? ATTNCHECK_INVALID_ACCESS : ATTNCHECK_ERROR;
}

attncheck_status run(const attncheck_call* call, char* message) {
  const auto input = [&](const char* name) { return attncheck_find_tensor(call->inputs, name); };
  const Arguments arguments{static_cast<const half*>(input("q")->data),
                            static_cast<const half*>(input("k_cache")->data),
                            static_cast<const half*>(input("v_cache")->data),
                            static_cast<const int*>(input("block_table")->data),
                            static_cast<const int*>(input("seq_lens")->data),
                            static_cast<half*>(attncheck_find_tensor(call->outputs, "out")->data),
                            static_cast<int>(input("block_table")->shape[1]),
                            static_cast<int>(input("q")->shape[1]),
                            static_cast<int>(input("k_cache")->shape[2]),
                            static_cast<float>(attncheck_find_param(call->params, "scale")->real)};
  const dim3 grid(input("q")->shape[0], arguments.heads);
  decode<<<grid, kHeadDim, 0, static_cast<cudaStream_t>(call->stream)>>>(arguments);
  return status_of(cudaGetLastError(), message);
}

// The rest is the same for any CUDA kernel.
attncheck_backend describe() {
  attncheck_backend backend{sizeof backend, ATTNCHECK_ABI_VERSION, ATTNCHECK_CUDA};
  backend.contract = contract;
  backend.run = run;
  backend.open = [](const char* /*options*/, char* message) {
    return status_of(cudaSetDevice(0), message) == ATTNCHECK_OK ? ATTNCHECK_OK : ATTNCHECK_NO_DEVICE;
  };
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
