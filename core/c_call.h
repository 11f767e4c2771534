// What a backend is passed through the C interface, as views.
#pragma once

#include "attncheck/backend.h"
#include "core/tensor.h"
#include "core/value.h"

namespace attncheck {

inline Tensors tensors_of(const attncheck_tensor* const* list) {
  Tensors tensors;
  for (; *list != nullptr; ++list) {
    const attncheck_tensor& t = **list;
    tensors[t.name] = {static_cast<DType>(t.dtype),
                       Shape(t.shape, t.shape + t.rank),
                       Shape(t.strides, t.strides + t.rank),
                       static_cast<std::byte*>(t.data),
                       {},
                       t.name};
  }
  return tensors;
}

inline Params params_of(const attncheck_param* const* list) {
  Params params;
  for (; *list != nullptr; ++list) {
    const attncheck_param& param = **list;
    switch (param.type) {
      case ATTNCHECK_FLAG: params[param.name] = param.integer != 0; break;
      case ATTNCHECK_INTEGER: params[param.name] = param.integer; break;
      case ATTNCHECK_REAL: params[param.name] = param.real; break;
      default: params[param.name] = std::string(param.text);
    }
  }
  return params;
}

inline Tensor workspace_of(const attncheck_call& call) {
  return {DType::u8, {static_cast<int64_t>(call.workspace_bytes)},
          {1},       static_cast<std::byte*>(call.workspace),
          {},        "workspace"};
}

}  // namespace attncheck
