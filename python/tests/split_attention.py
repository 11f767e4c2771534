"""Flash attention with split keys, in NumPy. Every variant is right, but each rounds in its own way."""

import ml_dtypes
import numpy as np

import attncheck

CONTRACT = attncheck.contract(
    "plain-attention",
    supports={
        "dtype": ["bf16"],
        "kv_dtype": ["bf16"],
        "causal": False,
        "far_offsets": False,
        "batch": {"min": 1, "max": 2},
        "lq": {"min": 1, "max": 4},
        "lk": {"min": 1, "max": 300},
        "head_dim": [32, 64],
        "kv_heads": {"max": 2},
        "group": {"max": 4},
    },
    arithmetic={"partials": "bf16", "merges": 1},
)
SPLIT = 128


def to_bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def state_of(logits, v, tile, order):
    top = np.full(logits.shape[:2], -np.inf, np.float32)
    total = np.zeros_like(top)
    out = np.zeros((*top.shape, v.shape[-1]), np.float32)
    for start in order(range(0, logits.shape[-1], tile)):
        part = logits[..., start : start + tile]
        new_top = np.maximum(top, part.max(-1))
        weights, shrink = np.exp(part - new_top[..., None]), np.exp(top - new_top)
        total = total * shrink + weights.sum(-1)
        out = out * shrink[..., None] + np.einsum("thn,nhd->thd", to_bf16(weights), v[start : start + tile])
        top = new_top
    return out / total[..., None], top, total


def attention(tile=64, partials=lambda out: out, order=list, scale=1):
    def attend(inputs, params, outputs):
        group = inputs["q"].shape[1] // inputs["k"].shape[1]
        cu_q, cu_k = inputs["cu_seqlens_q"], inputs["cu_seqlens_k"]
        for b in range(len(cu_q) - 1):
            rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
            k, v = (inputs[name][keys].astype(np.float32).repeat(group, 1) for name in "kv")
            logits = np.einsum("thd,nhd->thn", inputs["q"][rows].astype(np.float32), k)
            logits *= np.float32(params["scale"] * (scale if len(k) > SPLIT else 1))
            starts = range(0, len(k), SPLIT)
            states = [state_of(logits[..., s : s + SPLIT], v[s : s + SPLIT], tile, order) for s in starts]
            outs, tops, totals = map(np.stack, zip(*states, strict=True))
            weights = (totals * np.exp(tops - tops.max(0)))[..., None]
            outs = partials(outs) if len(states) > 1 else outs
            outputs["out"][rows] = (weights * outs).sum(0) / weights.sum(0)

    return attncheck.kernel("attention", contract=CONTRACT, framework="numpy")(attend)


usual = attention()
retuned = attention(tile=32)
bf16_partials = attention(partials=to_bf16)
unrepeatable = attention(tile=16, order=np.random.default_rng().permutation)
wrong = attention(scale=1.5)
