"""Writes dumps in FlashInfer's format, whose results come from NumPy."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DECODE, PAGED = "BatchDecodeWithPagedKVCacheWrapper", "BatchPrefillWithPagedKVCacheWrapper"
RAGGED, MLA = "BatchPrefillWithRaggedKVCacheWrapper", "BatchMLAPagedAttentionWrapper"
_INIT = "(self, float_workspace_buffer, kv_layout: str = 'NHD', use_cuda_graph=False, backend='auto')"
_RUN = "(self, q, paged_kv_cache: Union[Tensor, Tuple[Tensor, Tensor]], *args, k_scale=None, future: int = 3)"
_SIZES = "num_qo_heads, num_kv_heads, head_dim_qk"
_TRTLLM = "(query, kv_cache, workspace_buffer, {}block_tables, seq_lens, bmm1_scale=1.0)"
SIGNATURES = {
    **{f"{name}.__init__": _INIT for name in (DECODE, PAGED, RAGGED)},
    f"{DECODE}.plan": "(self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, "
    "page_size, *deprecated_positional_args: Any, **kwargs: Any) -> None",
    f"{PAGED}.plan": "(self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, "
    f"{_SIZES}, page_size, causal: bool = False)",
    f"{RAGGED}.plan": f"(self, qo_indptr, kv_indptr, {_SIZES}, causal=False)",
    f"{DECODE}.run": _RUN,
    f"{PAGED}.run": _RUN,
    f"{RAGGED}.run": "(self, q, k, v, *args)",
    f"{MLA}.__init__": "(self, float_workspace_buffer)",
    f"{MLA}.plan": "(self, qo_indptr=None, kv_indptr=None, kv_indices=None, kv_len_arr=None, **options)",
    f"{MLA}.run": "(self, q_nope=None, q_pe=None, ckv_cache=None, kpe_cache=None)",
    "single_decode_with_kv_cache": "(q, k, v, kv_layout='NHD')",
    "single_prefill_with_kv_cache": "(q, k, v, causal=False)",
    "trtllm_batch_decode_with_kv_cache": _TRTLLM.format(""),
    "trtllm_batch_context_with_kv_cache": _TRTLLM.format(""),
    "trtllm_batch_decode_with_kv_cache_mla": _TRTLLM.format("kv_lora_rank, "),
}
HEADS, KV_HEADS, DIM, PAGE, PAGES = 4, 2, 16, 4, 50
PAGE_LISTS, LENGTHS = ([31, 4, 17], [9, 4]), (10, 7)
RANDOM = np.random.default_rng(1)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16)


def ints(*values):
    return np.array(values, np.int32)


def tables(lengths=LENGTHS):
    return ints(0, 3, 5), ints(*PAGE_LISTS[0], *PAGE_LISTS[1]), ints(lengths[0] - 8, lengths[1] - 4)


def keys_in(cache, lengths=LENGTHS):
    """Each request's rows of an NHD cache."""
    return [np.concatenate(cache[pages])[:length] for pages, length in zip(PAGE_LISTS, lengths, strict=True)]


def attend(q, queries, ks, vs, scale=DIM**-0.5, causal=False, window=-1, softcap=0):
    """The output, and the LSE in base 2."""
    outs, lses = [], []
    for rows, k, v in zip(np.split(q, np.cumsum(queries)[:-1]), ks, vs, strict=True):
        k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        logits = scale * np.einsum("thd,nhd->htn", rows, k)
        logits = softcap * np.tanh(logits / softcap) if softcap else logits
        behind = np.arange(len(k) - len(rows), len(k))[:, None] - np.arange(len(k))
        weights = np.exp(logits) * ((behind >= 0) | (not causal)) * ((behind <= window) | (window < 0))
        outs.append(np.einsum("htn,nhd->thd", weights / weights.sum(-1, keepdims=True), v))
        lses.append(np.log2(weights.sum(-1)).T)
    return np.concatenate(outs).astype(np.float16), np.concatenate(lses).astype(np.float32)


class Dump:
    def __init__(self, folder="dump"):
        self.folder, self.clock, self.numbers = Path(folder), 0, {}

    def call(self, function, *args, result=None, wrapper=1, record=None, **kwargs):
        """Returns the call's folder. `record` replaces fields of its record."""
        self.clock += 1
        self.numbers[function] = number = self.numbers.get(function, 0) + 1
        time = f"20250101_{self.clock // 1000:06d}_{self.clock % 1000:03d}"
        folder = self.folder / f"{time}_pid7_{function}_call{number:04d}"
        folder.mkdir(parents=True)
        args = ({"type": "Wrapper", "repr": "<a wrapper>"}, *args) if "." in function else args
        named = {f"arg_{i}": x for i, x in enumerate(args)} | {f"kwarg_{k}": x for k, x in kwargs.items()}
        inputs = {key: x for key, x in named.items() if isinstance(x, np.ndarray)}
        others = {key: x for key, x in named.items() if key not in inputs}
        for key, pair in [(key, x) for key, x in others.items() if isinstance(x, tuple)]:
            inputs |= {f"{key}__{i}": x for i, x in enumerate(pair)}
            items = [{"type": "torch.Tensor", "tensor_key": f"{key}__{i}"} for i in range(len(pair))]
            others[key] = {"type": "tuple", "length": len(pair), "items": items}
        outputs = {} if result is None else {"result": result}
        if isinstance(result, tuple):
            outputs = {f"result_{i}": x for i, x in enumerate(result)}
        for name, tensors in (("inputs", inputs), ("outputs", outputs)):
            if tensors:
                save_file({key: x.copy() for key, x in tensors.items()}, folder / f"{name}.safetensors")
        last = {
            "function_signature": SIGNATURES.get(function, "(x)"),
            "input_metadata": others,
            "tensor_info": {"input_tensor_keys": list(inputs), "output_tensor_keys": list(outputs)},
            "tensor_format": "safetensors",
            "execution_status": "completed",
            "graph_capture": False,
            **({"self_id": wrapper} if "." in function else {}),
            **(record or {}),
        }
        lines = (json.dumps({**last, "execution_status": "inputs_saved"}), json.dumps(last))
        (folder / "metadata.jsonl").write_text("\n".join(lines) + "\n")
        return folder

    def init(self, name=DECODE, *args, **kwargs):
        return self.call(f"{name}.__init__", np.zeros(8, np.int8), *args, **kwargs)

    def plan_decode(self, *args, lengths=LENGTHS, **kwargs):
        return self.call(f"{DECODE}.plan", *tables(lengths), HEADS, KV_HEADS, DIM, PAGE, *args, **kwargs)

    def run_decode(self, *args, cache=None, lengths=LENGTHS, meaning=None, spoiled=False, **kwargs):
        """`meaning` and `lengths` say what the kernel computed, whatever the plan says."""
        q = normal(2, HEADS, DIM)
        cache = normal(PAGES, 2, PAGE, KV_HEADS, DIM) if cache is None else cache
        out, lse = attend(q, (1, 1), *(keys_in(cache[:, i], lengths) for i in (0, 1)), **(meaning or {}))
        out[1, 2, 3] += 0.25 * spoiled
        return self.call(f"{DECODE}.run", q, cache, *args, result=(out, lse), **kwargs)
