/* Converts between attncheck_tensor and DLPack's DLTensor. Nothing is copied: the result points to the same
 * elements, shape and strides. Include your framework's copy of dlpack.h first, if it has one. */
#ifndef ATTNCHECK_DLPACK_H
#define ATTNCHECK_DLPACK_H

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include "attncheck/backend.h"

/* The codes are numbers because DLPack names bool only from 0.8, and FP8 from 1.1. */
static inline DLDataType attncheck_dlpack_dtype(attncheck_dtype dtype) {
  static const DLDataType types[] = {{2, 64, 1}, {2, 32, 1}, {2, 16, 1}, {4, 16, 1}, {10, 8, 1}, {11, 8, 1},
                                     {12, 8, 1}, {0, 32, 1}, {0, 64, 1}, {1, 8, 1},  {6, 8, 1},  {0, 8, 1}};
  return types[dtype];
}

static inline DLTensor attncheck_to_dlpack(const attncheck_tensor* tensor) {
  DLTensor result;
  result.data = tensor->data;
  result.device.device_type = (DLDeviceType)tensor->device;
  result.device.device_id = tensor->device_index;
  result.ndim = tensor->rank;
  result.dtype = attncheck_dlpack_dtype(tensor->dtype);
  result.shape = (int64_t*)tensor->shape;
  result.strides = (int64_t*)tensor->strides;
  result.byte_offset = 0;
  return result;
}

/* `strides` has room for `given->ndim` numbers, and must last as long as `tensor`: a DLTensor may have none.
 * A type or device that attncheck lacks is ATTNCHECK_UNSUPPORTED. */
static inline attncheck_status attncheck_from_dlpack(const DLTensor* given, const char* name,
                                                     int64_t* strides, attncheck_tensor* tensor) {
  const int device = (int)given->device.device_type;
  int dtype = ATTNCHECK_I8;
  int64_t compact = 1;
  for (; dtype >= 0; --dtype) {
    const DLDataType type = attncheck_dlpack_dtype((attncheck_dtype)dtype);
    if (type.code == given->dtype.code && type.bits == given->dtype.bits && given->dtype.lanes == 1) break;
  }
  if (dtype < 0 || (device != ATTNCHECK_CPU && device != ATTNCHECK_CUDA && device != ATTNCHECK_ROCM))
    return ATTNCHECK_UNSUPPORTED;
  for (int axis = given->ndim - 1; axis >= 0; --axis) {
    strides[axis] = given->strides ? given->strides[axis] : compact;
    compact *= given->shape[axis];
  }
  tensor->size = sizeof *tensor;
  tensor->name = name;
  tensor->data = (char*)given->data + given->byte_offset;
  tensor->dtype = (attncheck_dtype)dtype;
  tensor->device = (attncheck_device)device;
  tensor->device_index = given->device.device_id;
  tensor->rank = given->ndim;
  tensor->shape = given->shape;
  tensor->strides = strides;
  return ATTNCHECK_OK;
}

#endif
