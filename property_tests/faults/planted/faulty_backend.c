/* A backend in plain C: merge_states in fp32 on the host. It is right, unless its option names a fault.
 * With the option "other-conventions" it is right too, with LSEs in base 2 and heads first. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "attncheck/backend.h"

static char fault[64];

static int planted(const char* name) { return strcmp(fault, name) == 0; }

static attncheck_status open_backend(const char* options, char* message) {
  snprintf(fault, sizeof fault, "%s", options);
  snprintf(message, ATTNCHECK_MESSAGE_SIZE, "a test's backend");
  return planted("no-device") ? ATTNCHECK_NO_DEVICE : ATTNCHECK_OK;
}

static const char* contract(const char* op) {
  if (strcmp(op, "merge_states") != 0) return NULL;
  if (planted("other-conventions")) {
    return "{\"supports\": {\"dtype\": \"f32\"}, \"conventions\": {\"lse_base\": 2, \"lse_layout\": \"HT\"}}";
  }
  return "{\"supports\": {\"dtype\": \"f32\"}, \"promises\": {\"repeatable\": true}}";
}

/* Element (i, j, k, l); indices past the tensor's rank are 0. */
static float* at(const attncheck_tensor* tensor, int64_t i, int64_t j, int64_t k, int64_t l) {
  const int64_t index[4] = {i, j, k, l};
  int64_t offset = 0;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    offset = planted("ignores-strides") ? offset * tensor->shape[axis] + index[axis]
                                        : offset + index[axis] * tensor->strides[axis];
  }
  return (float*)tensor->data + (planted("wraps-offsets") ? offset & INT32_MAX : offset);
}

static void merge_row(const attncheck_call* call, int64_t t, int64_t h) {
  const attncheck_tensor* outs = attncheck_find_tensor(call->inputs, "outs");
  const attncheck_tensor* lses = attncheck_find_tensor(call->inputs, "lses");
  const int other = planted("other-conventions");
  const double unit = other ? log(2) : 1;
  const int64_t i = other ? h : t; /* the indices of the row's LSEs */
  const int64_t j = other ? t : h;
  double top = -INFINITY;
  double total = 0;
  for (int64_t s = 0; s < outs->shape[0]; ++s) {
    if (isfinite(*at(lses, s, i, j, 0))) top = fmax(top, *at(lses, s, i, j, 0));
  }
  for (int64_t c = 0; c < outs->shape[3]; ++c) {
    double sum = 0;
    total = 0;
    for (int64_t s = 0; s < outs->shape[0]; ++s) {
      const double weight = isfinite(*at(lses, s, i, j, 0)) ? exp(unit * (*at(lses, s, i, j, 0) - top)) : 0;
      total += weight;
      if (weight > 0 || planted("multiplies-empty-states")) sum += weight * *at(outs, s, t, h, c);
    }
    if (total == 0 && planted("skips-empty-rows")) return;
    *at(attncheck_find_tensor(call->outputs, "out"), t, h, c, 0) = total == 0 ? 0 : (float)(sum / total);
  }
  *at(attncheck_find_tensor(call->outputs, "lse"), i, j, 0, 0) = (float)(top + log(total) / unit);
}

static attncheck_status run(const attncheck_call* call, char* message) {
  static int calls;
  const attncheck_tensor* outs = attncheck_find_tensor(call->inputs, "outs");
  const attncheck_tensor* out = attncheck_find_tensor(call->outputs, "out");
  const int64_t tokens = out->shape[0];
  for (int64_t row = 0; row < tokens * out->shape[1]; ++row)
    merge_row(call, row / out->shape[1], row % out->shape[1]);
  snprintf(message, ATTNCHECK_MESSAGE_SIZE, "<not> \"today\" & \x1b[2J");
  if (planted("unsupported")) return ATTNCHECK_UNSUPPORTED;
  if (tokens < 3) return ATTNCHECK_OK;

  /* These need three tokens, so that some cases pass and shrinking has somewhere to stop. */
  if (planted("crash")) raise(SIGKILL);
  if (planted("exit")) _exit(0);
  while (planted("hang")) pause();
  if (planted("overrun")) at(out, tokens - 1, out->shape[1] - 1, out->shape[2] - 1, 0)[1] = 0;
  if (planted("underrun")) at(out, 0, 0, 0, 0)[-1] = 0;
  if (planted("overruns-workspace")) *(char*)call->workspace = 0;
  if (planted("writes-input")) *at(outs, 0, 0, 0, 0) = 1234;
  if (planted("unrepeatable") && ++calls % 2 == 0) *at(out, 0, 0, 0, 0) *= 1 + 0x1p-23F;
  return planted("error") ? ATTNCHECK_ERROR : ATTNCHECK_OK;
}

const attncheck_backend* attncheck_get_backend(void) {
  static const attncheck_backend backend = {.size = sizeof backend,
                                            .abi_version = ATTNCHECK_ABI_VERSION,
                                            .device = ATTNCHECK_CPU,
                                            .open = open_backend,
                                            .contract = contract,
                                            .run = run};
  return &backend;
}
