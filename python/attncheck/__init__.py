"""Checks LLM-inference kernels against a float64 reference, within derived error bounds."""

from attncheck import engine
from attncheck._cases import Case, assert_correct, backend, load, reference, sampling_bias, save
from attncheck._check import Failure, Report, check, replay
from attncheck._contracts import contract
from attncheck._dense import assert_flash_attn, assert_sdpa
from attncheck._kernel import kernel
from attncheck._native import Undecided, Unsupported
from attncheck._recorder import record

__all__ = [
    "Case",
    "Failure",
    "Report",
    "Undecided",
    "Unsupported",
    "assert_correct",
    "assert_flash_attn",
    "assert_sdpa",
    "backend",
    "check",
    "contract",
    "engine",
    "kernel",
    "load",
    "record",
    "reference",
    "replay",
    "sampling_bias",
    "save",
]
