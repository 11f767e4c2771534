"""attncheck/dlpack.h against torch's own DLPack."""

import ctypes
import subprocess
from pathlib import Path

import torch

SOURCE = """
#include <ATen/dlpack.h>
#include <attncheck/dlpack.h>

/* There and back, in place. Returns attncheck's type, or -1. */
int round_trip(DLTensor* given) {
  static int64_t strides[8];
  attncheck_tensor tensor;
  if (attncheck_from_dlpack(given, "x", strides, &tensor) != ATTNCHECK_OK) return -1;
  *given = attncheck_to_dlpack(&tensor);
  return tensor.dtype;
}
"""
TYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 int32 int64 uint8 bool int8"
)


def test_tensors_survive_a_round_trip():
    includes = [f"-I{Path(torch.__file__).parent}/include", f"-I{Path(__file__).parents[2]}/include"]
    for language in ("c++", "c"):
        flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-x", language, "-", "-o", "trip.so"]
        subprocess.run(["cc", *includes, *flags], input=SOURCE, text=True, check=True)
    round_trip = ctypes.CDLL("./trip.so").round_trip
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for code, name in [*enumerate(TYPES.split()), (-1, "int16")]:
        given = torch.zeros(4, 6, dtype=getattr(torch, name))[1:, ::2].T
        capsule = torch.utils.dlpack.to_dlpack(given)
        assert round_trip(ctypes.c_void_p(pointer_in(capsule, b"dltensor"))) == code
        back = torch.from_dlpack(capsule)
        assert (back.dtype, back.shape, back.stride()) == (given.dtype, given.shape, given.stride())
        assert back.data_ptr() == given.data_ptr()
