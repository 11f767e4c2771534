"""Checks vLLM's and SGLang's Triton kernels in Triton's interpreter. ci/triton runs it."""

import os

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
