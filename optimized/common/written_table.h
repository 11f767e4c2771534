#pragma once

#include "optimized/common/call.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// An output of indices or flags, with up to three axes and any strides.
template <class T>
struct Written : Table<T> {
  using Table<T>::Table;
  Written(const Call& call, const char* name) : Table<T>(call.outputs.at(name)) {}

  GPU_DEVICE void put(int64_t value, int64_t i, int64_t j = 0, int64_t k = 0,
                      gpu::Site site = gpu::Site::current()) const {
    this->data.store(this->offset(i, j, k), static_cast<T>(value), site);
  }
};

}  // namespace attncheck::optimized
