// A C++ backend's side of the C interface: what it is passed, as views, and its exceptions, as a status.
#pragma once

#include <cstdio>
#include <exception>
#include <string>

#include "attncheck/backend.h"
#include "core/device_error.h"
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

// `Call` is a struct of inputs, outputs, params and workspace, and then of the backend's own fields.
template <class Call, class... Own>
Call call_of(const attncheck_call& given, const Own&... own) {
  return {tensors_of(given.inputs), tensors_of(given.outputs), params_of(given.params), workspace_of(given),
          own...};
}

inline void set_message(char* message, const std::string& text) {
  std::snprintf(message, ATTNCHECK_MESSAGE_SIZE, "%s", text.c_str());
}

// Runs `action`. If it throws, `message` gets the exception's text, and the status follows from its type.
template <class Action>
attncheck_status guarded(char* message, Action action) {
  const auto failed = [&](const std::exception& error, attncheck_status status) {
    set_message(message, error.what());
    return status;
  };
  try {
    action();
    return ATTNCHECK_OK;
  } catch (const gpu::NoDevice& error) {
    return failed(error, ATTNCHECK_NO_DEVICE);
  } catch (const gpu::Unsupported& error) {
    return failed(error, ATTNCHECK_UNSUPPORTED);
  } catch (const gpu::InvalidAccess& error) {
    return failed(error, ATTNCHECK_INVALID_ACCESS);
  } catch (const std::exception& error) {
    return failed(error, ATTNCHECK_ERROR);
  }
}

}  // namespace attncheck
