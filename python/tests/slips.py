"""Small NumPy kernels. Each is right, unless it is given the name of a slip to make."""

import functools

import ml_dtypes
import numpy as np

import attncheck

PLAIN = {"far_offsets": False, "strided": False}
SMALL = PLAIN | {"batch": {"max": 4}, "lq": {"max": 80}, "lk": {"max": 300}}
F32 = {"dtype": "f32", "kv_dtype": "f32", "out_dtype": "f32"}


def softmax_state(logits, v, sink=-np.inf):
    top = np.maximum(logits.max(-1, initial=-np.inf), sink)
    top = np.where(np.isfinite(top), top, 0)
    weights = np.exp(logits - top[..., None])
    total = weights.sum(-1) + np.exp(sink - top)
    return weights @ v / np.where(total > 0, total, 1)[..., None], top + np.log(total)


def visible(params, lq, lk, slip):
    position, key = np.arange(lq)[:, None] + lk - lq, np.arange(lk)
    seen = np.ones((lq, lk), bool)
    if params["causal"]:
        seen &= key <= (position | 3 if slip == "causal by blocks of 4" else position)
    if params["window_left"] >= 0:
        start = position - params["window_left"]
        seen &= key >= {"window start rounded up": -(-start // 16) * 16}.get(slip, start)
    if slip == "at most 128 keys":
        seen &= key < 128
    if slip == "last tile skipped":
        seen &= (key < (lk - 1) // 32 * 32) | (lk <= 32)
    return seen


def attention(inputs, params, outputs, slip=""):
    cu, table = inputs["cu_seqlens_q"], inputs["block_table"]
    heads, page_size, kv_heads = inputs["q"].shape[1], *inputs["k_cache"].shape[1:3]
    group = heads // kv_heads
    for b, lk in enumerate(inputs["seq_lens"]):
        rows, key = slice(cu[b], cu[b + 1]), np.arange(lk)
        lq = rows.stop - rows.start
        pages = table[b // 2 * 2 if slip == "table row shared by two requests" else b, key // page_size]
        if slip == "pages taken as consecutive":
            pages = table[b, :1] + key // page_size
        pages = pages % len(inputs["k_cache"])
        offsets = key % page_size
        seen = visible(params, lq, lk, slip)
        for h in range(heads):
            kv = (h // 4 * 4 if slip == "4 heads share a KV head" else h) // group
            q = inputs["q"][rows, h].astype(np.float64)
            k = inputs["k_cache"][pages, offsets % 8 if slip == "K offset wraps at 8" else offsets, kv]
            v = inputs["v_cache"][pages, offsets, h % kv_heads if slip == "V head is h mod Hk" else kv]
            used = 2 ** int(np.log2(q.shape[1])) if slip == "head size rounded down" else None
            logits = params["scale"] * q[:, :used] @ np.where(seen.any(0)[:, None], k, 0)[:, :used].T
            cap = params["softcap"]
            if cap > 0:
                capped = cap * np.tanh(logits / cap)
                logits = np.where(key < lk - lq, logits, capped) if slip == "prefix not capped" else capped
            if "alibi_slopes" in inputs:
                query = np.arange(lq)[:, None] + lk - lq
                distance = abs(query - (key % 32 if slip == "ALiBi by index in the tile" else key))
                logits = (
                    logits - np.broadcast_to(inputs["alibi_slopes"], (len(table), heads))[b, h] * distance
                )
            logits = np.where(seen, logits, -cap if slip == "mask before softcap" and cap else -np.inf)
            v = np.where(seen.any(0)[:, None] | (slip == "mask before softcap"), v, 0)
            if slip == "splits overlap" and lk > 64:
                logits[:, 64] += np.log(2)
            if slip == "padding joins from 16 queries" and lq >= 16:
                logits, v = np.pad(logits, ((0, 0), (0, -lk % 16))), np.pad(v, ((0, -lk % 16), (0, 0)))
            sink = (
                inputs["sinks"][kv if slip == "sink of the KV head" else h] if "sinks" in inputs else -np.inf
            )
            if slip == "sink in base 2":
                sink = sink * np.log(2)
            outputs["out"][rows, h], outputs["lse"][rows, h] = softmax_state(logits, v, sink)
            if slip == "only 64 output channels":
                outputs["out"][rows, h, 64:] = 0


def mla_decode(inputs, params, outputs, slip=""):
    cu, cache, latent = inputs["cu_seqlens_q"], inputs["kv_cache"], outputs["out"].shape[2]
    whole = inputs["q"] if "q" in inputs else np.concatenate([inputs["q_nope"], inputs["q_rope"]], -1)
    for b, lk in enumerate(inputs["seq_lens"]):
        rows, key = slice(cu[b], cu[b + 1]), np.arange(lk)
        q, lq = whole[rows].astype(np.float64), cu[b + 1] - cu[b]
        index = key // cache.shape[1]
        entries = cache[
            inputs["block_table"][b, index % 4 if slip == "4 pages cached" else index], key % cache.shape[1]
        ]
        used = latent if slip == "rotary part left out" else None
        logits = params["scale"] * q[..., :used] @ entries[:, :used].T
        if params["causal"]:
            logits = np.where(key <= np.arange(lq)[:, None, None] + lk - lq, logits, -np.inf)
        outputs["out"][rows], outputs["lse"][rows] = softmax_state(logits, entries[:, :latent])


def merge_states(inputs, _params, outputs, slip=""):
    outs, lses = inputs["outs"], inputs["lses"].astype(np.float64)
    if slip == "odd state left out" and len(outs) > 1:
        outs, lses = outs[: len(outs) // 2 * 2], lses[: len(outs) // 2 * 2]
    outs = np.where(np.isinf(lses)[..., None], 0, outs)
    if slip == "from 4 states, and at times with 3" and len(outs) + (lses[0].sum() % 1 < 0.4) > 3:
        outs = outs + 1
    if slip == "LSE of head 0":
        lses = lses[:, :, :1].repeat(lses.shape[2], 2)
    lses = np.where(np.isinf(lses), -np.inf, lses)
    out, lse = softmax_state(lses.transpose(1, 2, 0)[:, :, None], outs.transpose(1, 2, 0, 3))
    outputs["out"][:], outputs["lse"][:] = out[:, :, 0], lse[:, :, 0]


def write_kv_cache(inputs, _params, outputs, slip=""):
    for name in "kv":
        cache = outputs[f"{name}_cache"]
        for token, slot in enumerate(inputs["slot_mapping"]):
            if slot < 0 and not (slip == "padding is stored" and slot == -1):
                continue
            if slot == 0 and slip == "slot 0 taken for padding":
                continue
            page, offset = divmod(slot, cache.shape[1])
            row = inputs[name][token % 32 if slip == "token index wraps" else token]
            if slip == "V stored as K" and row.shape == inputs["k"].shape[1:]:
                row = inputs["k"][token]
            used = row.shape[1] // 16 * 16 if slip == "tail of a vector lost" else None
            cache[page, offset % 16 if slip == "page size taken as 16" else offset, :, :used] = row[:, :used]


def kv_indices(inputs, _params, outputs, slip=""):
    lengths = inputs["seq_lens"]
    outputs["kv_indptr"][:] = ends = np.concatenate([[0], lengths.cumsum()])
    for b, length in enumerate(lengths):
        row = inputs["req_to_token"][
            b % len(inputs["req_to_token"]) if slip == "row b" else inputs["req_pool_indices"][b]
        ]
        column = np.arange(length)
        start = inputs["starts"][b] if "starts" in inputs else 0
        if slip == "start rounded down to 4":
            start = start // 4 * 4
        if slip == "start only in the first block":
            start = np.where(column < 64, start, 0)
        outputs["kv_indices"][ends[b] : ends[b + 1]] = row[
            start + (column % 128 if slip == "loop offset lost" else column)
        ]


def pad_sequences(inputs, _params, outputs, slip=""):
    cu = inputs["cu_seqlens"]
    outputs["padded"][:], outputs["mask"][:] = slip == "pads with ones", 0
    for b in range(len(cu) - 1):
        length = cu[b + 1] - cu[b]
        outputs["padded"][b, :length], outputs["mask"][b, :length] = inputs["x"][cu[b] : cu[b + 1]], 1


def quantize(inputs, params, outputs, slip=""):
    x = inputs["x"].astype(np.float32).reshape(*outputs["scales"].shape, params["block"])
    amax = abs(x[..., :32] if slip == "amax of one warp" else x).max(-1)
    scales = np.maximum(amax, np.float32(1e-10 if slip == "another floor" else 1e-4))
    scales = scales * np.float32(1 / (240 if slip == "another maximum" else 448))
    exact = np.clip(x / scales[..., None], -448, 448).reshape(inputs["x"].shape)
    codes = exact.astype(ml_dtypes.float8_e4m3fn)
    if slip == "truncates":
        codes = (codes.view(np.uint8) - (abs(codes.astype(np.float32)) > abs(exact))).view(codes.dtype)
    outputs["codes"][:] = codes
    outputs["scales"][:] = scales.T.reshape(scales.shape) if slip == "scales by column" else scales


def topk(inputs, params, outputs, slip=""):
    outputs["indices"][:] = -1
    for t, length in enumerate(inputs["lengths"]):
        start = inputs["starts"][t] if "starts" in inputs else 0
        scores = inputs["logits"][t, start : start + length].copy()
        if slip == "scans 256 scores":
            scores[256:] = -np.inf
        best = np.argsort(-(abs(scores) if slip == "sign bit masked" else scores), kind="stable")[
            : params["k"]
        ]
        outputs["indices"][t, : len(best)] = best + (start if slip == "columns for places" else 0)


def index_logits(inputs, _params, outputs, slip=""):
    q, k, weights = (inputs[name].astype(np.float64) for name in ("q", "k", "weights"))
    if slip == "16 heads":
        q, weights = q[:, :16], weights[:, :16]
    if slip == "weights of the block's first row":
        weights = weights[np.arange(len(q)) // 2 * 2]
    outputs["logits"][:] = (weights[..., None] * np.maximum(q @ k.T, 0)).sum(1) * inputs.get("k_scale", 1)


def verify_chain(inputs, _params, outputs, slip=""):
    outputs["tokens"][:] = -1
    for b, drafts in enumerate(inputs["draft_tokens"]):
        p, q = inputs["target_probs"][b].astype(np.float64), inputs["draft_probs"][b].astype(np.float64)
        coins, n = inputs["coins"][0 if slip == "coins of request 0" else b], 0
        while n < len(drafts) and coins[n] * q[n, drafts[n]] < p[n, drafts[n]]:
            n += 1
        weights = np.maximum(p[n] - q[n], 0) if n < len(drafts) else p[n]
        weights = weights if weights.sum() > 0 else p[n]
        coin = inputs["final_coins"][b]
        token = np.searchsorted(weights.cumsum(), coin * weights.sum(), "right")
        if slip == "last token if none passes" and coin > 1 - 2**-23:
            token = len(weights) - 1
        outputs["tokens"][b, : n + 1] = [*drafts[:n], token]
        outputs["accept_length"][b] = n + (slip == "counts the final token")


SUPPORTS = {
    attention: SMALL
    | F32
    | {"form": "block_table", "layout": "NHD", "custom_mask": False, "positions": False, "descale": "none"}
    | {"window_right": False, "kv_heads": {"max": 4}, "group": {"max": 8}, "head_dim": {"max": 128}},
    mla_decode: SMALL | F32 | {"form": "block_table", "custom_mask": False, "lq": {"max": 4}},
    merge_states: PLAIN | {"dtype": "f32"},
    write_kv_cache: PLAIN | {"dtype": "f16", "kv_dtype": "f16", "layout": "NHD"},
    kv_indices: PLAIN,
    pad_sequences: PLAIN | {"dtype": "f16"},
    quantize: PLAIN | {"format": "e4m3fn", "pow2_scale": False},
    topk: PLAIN | {"transform": "none", "long_rows": False},
    index_logits: SMALL | {"form": "ragged", "dtype": "f16"},
    verify_chain: PLAIN | {"draft_probs": True, "large_vocab": False},
}


def first_failure(kernel, slip, out, **options):
    """The first failure of the kernel with that slip, or None."""
    for index in range(200):
        with np.errstate(all="ignore"):
            report = attncheck.check(
                kernel.__name__,
                functools.partial(kernel, slip=slip),
                contract={"supports": SUPPORTS[kernel]},
                framework="numpy",
                shard=(index, 200),
                out=out,
                **options,
            )
        if report.failures:
            return report.failures[0]
    return None
