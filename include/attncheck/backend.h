/* The interface through which attncheck loads every backend, its own included. See docs/guide/backends.md.
 *
 * A backend is a shared library that exports attncheck_get_backend. Every struct begins with its size and
 * only ever grows at its end, so either side can tell which fields the other knows. */
#ifndef ATTNCHECK_BACKEND_H
#define ATTNCHECK_BACKEND_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNCHECK_ABI_VERSION 1
#define ATTNCHECK_MESSAGE_SIZE 1024 /* bytes in every `message` buffer, the final NUL included */

typedef enum attncheck_status {
  ATTNCHECK_OK = 0,
  ATTNCHECK_ERROR = 1,         /* the case fails */
  ATTNCHECK_UNSUPPORTED = 2,   /* the case is skipped */
  ATTNCHECK_NO_DEVICE = 3,     /* from open */
  ATTNCHECK_INVALID_ACCESS = 4 /* the case fails: the kernel touched memory outside its tensors */
} attncheck_status;

typedef enum attncheck_dtype {
  ATTNCHECK_F64 = 0,
  ATTNCHECK_F32 = 1,
  ATTNCHECK_F16 = 2,
  ATTNCHECK_BF16 = 3,
  ATTNCHECK_E4M3FN = 4,
  ATTNCHECK_E4M3FNUZ = 5,
  ATTNCHECK_E5M2 = 6,
  ATTNCHECK_I32 = 7,
  ATTNCHECK_I64 = 8,
  ATTNCHECK_U8 = 9,
  ATTNCHECK_BOOL = 10,
  ATTNCHECK_I8 = 11
} attncheck_dtype;

/* The values are DLPack's. */
typedef enum attncheck_device { ATTNCHECK_CPU = 1, ATTNCHECK_CUDA = 2, ATTNCHECK_ROCM = 10 } attncheck_device;

typedef struct attncheck_tensor {
  size_t size;
  const char* name;
  void* data; /* the first element, in the backend's memory */
  attncheck_dtype dtype;
  attncheck_device device;
  int32_t device_index;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* in elements */
} attncheck_tensor;

typedef enum attncheck_param_type {
  ATTNCHECK_FLAG = 0,
  ATTNCHECK_INTEGER = 1,
  ATTNCHECK_REAL = 2,
  ATTNCHECK_TEXT = 3
} attncheck_param_type;

typedef struct attncheck_param {
  size_t size;
  const char* name;
  attncheck_param_type type;
  int64_t integer; /* a flag or an integer */
  double real;
  const char* text;
} attncheck_param;

typedef struct attncheck_call {
  size_t size;
  const char* op;
  const attncheck_tensor* const* inputs;  /* each list ends with NULL */
  const attncheck_tensor* const* outputs; /* one that has an input's name is that input, updated in place */
  const attncheck_param* const* params;   /* every default is filled in */
  void* workspace;                        /* dirty; aligned to 256 bytes */
  size_t workspace_bytes;
  void* stream;           /* a cudaStream_t or hipStream_t; NULL is the default stream */
  uint64_t schedule_seed; /* fixed by the case, for a backend that randomizes its order of work */
} attncheck_call;

/* Only `contract` and `run` are required. A function that fails says why in `message`. */
typedef struct attncheck_backend {
  size_t size;
  uint32_t abi_version;
  attncheck_device device;

  /* Called first. `options` is what follows the colon in --backend NAME:OPTIONS, or "". On success,
   * `message` may describe the device. */
  attncheck_status (*open)(const char* options, char* message);

  /* The operation's contract as JSON ("{}" is the default one), or NULL if the backend lacks it. */
  const char* (*contract)(const char* op);

  attncheck_status (*workspace_size)(const attncheck_call* call, size_t* bytes, char* message);

  /* May return before the work is done, if there is a `synchronize`. */
  attncheck_status (*run)(const attncheck_call* call, char* message);

  /* Required unless `device` is ATTNCHECK_CPU. Out of memory is ATTNCHECK_UNSUPPORTED.
   * `synchronize` waits for all of the backend's work, and is called before and after each `run`. `upload`
   * and `download` must be done with the host's memory when they return. */
  attncheck_status (*synchronize)(char* message);
  attncheck_status (*allocate)(size_t bytes, void** memory, char* message);
  void (*release)(void* memory);
  attncheck_status (*upload)(void* device, const void* host, size_t bytes, char* message);
  attncheck_status (*download)(void* host, const void* device, size_t bytes, char* message);
} attncheck_backend;

__attribute__((visibility("default"))) const attncheck_backend* attncheck_get_backend(void);

/* Look-ups by name. They return NULL for what the call does not have. */
static inline const attncheck_tensor* attncheck_find_tensor(const attncheck_tensor* const* list,
                                                            const char* name) {
  while (*list && strcmp((*list)->name, name) != 0) ++list;
  return *list;
}

static inline const attncheck_param* attncheck_find_param(const attncheck_param* const* list,
                                                          const char* name) {
  while (*list && strcmp((*list)->name, name) != 0) ++list;
  return *list;
}

#ifdef __cplusplus
}
#endif

#endif
