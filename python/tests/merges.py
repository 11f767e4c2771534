"""merge_states in NumPy: a right kernel, and some with a fault that needs three tokens."""

import os
import signal

import numpy as np

import attncheck

CONTRACT = {"supports": {"dtype": "f32", "states": {"max": 4}, "head_dim_v": {"max": 32}}}
marked = attncheck.kernel("merge_states", contract=CONTRACT, framework="numpy")


def bare(inputs, params):
    empty = np.isinf(inputs["lses"])
    lses = np.where(empty, -np.inf, inputs["lses"].astype(np.float64))
    lse = np.logaddexp.reduce(lses)
    weights = np.exp(lses - np.where(empty.all(0), 0, lse))
    out = (weights[..., None] * np.where(empty[..., None], 0, inputs["outs"])).sum(0)
    return {"out": out.astype(np.float32), "lse": lse.astype(np.float32)}


@marked
def right(inputs, params, outputs):
    for name, value in bare(inputs, params).items():
        outputs[name][...] = value


@marked
def one_bit_off(inputs, params, outputs):
    right(inputs, params, outputs)
    first = outputs["out"][:1, 0, 0]
    first.view(np.int32)[first != 0] ^= 1


@marked
def wrong(inputs, params, outputs):
    right(inputs, params, outputs)
    outputs["out"][2:] += 0.01


@marked
def raises(inputs, params):
    if inputs["outs"].shape[1] > 2:
        raise KeyError("planted")
    return bare(inputs, params)


@marked
def dies(inputs, params):
    if inputs["outs"].shape[1] > 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return bare(inputs, params)


@marked
def segfaults(inputs, params):
    os.kill(os.getpid(), signal.SIGSEGV)


@marked
def out_of_bounds_in_words(inputs, params):
    raise ValueError("width is out of bounds")
