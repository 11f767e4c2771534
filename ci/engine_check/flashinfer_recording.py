"""A program that calls FlashInfer as its users do, on the emulated GPU. test_real_dumps.py runs it.

FlashInfer reads FLASHINFER_LOGLEVEL as it is imported, so this runs in a process of its own.
"""

from __future__ import annotations

import sys
from typing import Any

import flashinfer
import torch

from attncheck._emulation import emulated
from attncheck.adapters._flashinfer_jit import emulated_jit

_HEADS, _KV_HEADS, _DIM, _PAGE, _PAGES = 4, 2, 128, 4, 40
_BF16 = {"q_data_type": torch.bfloat16}


def _normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape).to(dtype)


def _ints(*values: int) -> Any:
    return torch.tensor(values, dtype=torch.int32)


def _workspace() -> Any:
    return torch.zeros(16 << 20, dtype=torch.uint8)


def _tables() -> list[Any]:
    """Requests of 10 and 7 keys."""
    return [_ints(0, 3, 5), _ints(31, 4, 17, 9, 22), _ints(2, 3)]


def _cache() -> Any:
    return _normal(_PAGES, 2, _PAGE, _KV_HEADS, _DIM)


def _decoder(layout: str = "NHD") -> Any:
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), layout, backend="fa2")


def decode() -> None:
    wrapper, q = _decoder(), _normal(2, _HEADS, _DIM)
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, _DIM, _PAGE, **_BF16)
    wrapper.run(q, _cache())
    wrapper.run(q, _cache(), return_lse=True)
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, _DIM, _PAGE, "NONE", 5, 2.0, torch.bfloat16, sm_scale=0.2)
    wrapper.run(paged_kv_cache=_cache(), q=q, return_lse=True)
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, _DIM, _PAGE, pos_encoding_mode="ALIBI", **_BF16)
    wrapper.run(q, _cache(), return_lse=True, q_scale=0.7, v_scale=1.3)

    wrapper, fp8 = _decoder("HND"), torch.float8_e4m3fn
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, 64, _PAGE, kv_data_type=fp8)
    pair = tuple(_normal(_PAGES, _KV_HEADS, _PAGE, 64, dtype=fp8) for _ in "kv")
    wrapper.run(_normal(2, _HEADS, 64, dtype=torch.float16), pair, k_scale=0.8, v_scale=0.3)


def paged_prefill() -> None:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
    sizes, q = (_HEADS, _KV_HEADS, _DIM, _PAGE), _normal(7, _HEADS, _DIM)
    wrapper.plan(_ints(0, 4, 7), *_tables(), *sizes, causal=True, **_BF16)
    wrapper.run(q, _cache(), return_lse=True)
    wrapper.run(q, _cache(), return_lse=True, lse_base="ln", lse_layout="HN")
    wrapper.plan(_ints(0, 4, 7), *_tables(), *sizes, custom_mask=torch.rand(4 * 10 + 3 * 7) < 0.7, **_BF16)
    wrapper.run(q, _cache())


def _ragged_tensors() -> list[Any]:
    return [_normal(7, _HEADS, _DIM), _normal(17, _KV_HEADS, _DIM), _normal(17, _KV_HEADS, _DIM)]


def ragged_prefill() -> None:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa2")
    wrapper.plan(_ints(0, 4, 7), _ints(0, 10, 17), _HEADS, _KV_HEADS, _DIM, causal=True, **_BF16)
    wrapper.run(*_ragged_tensors(), out=_normal(7, _HEADS, _DIM), return_lse=True)


def mla() -> None:
    wrapper: Any = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa2")
    tables = [_ints(0, 2, 3), *_tables()[:2], _ints(10, 7)]
    sizes = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": _PAGE}
    options = {"causal": True, "sm_scale": 192**-0.5, **_BF16, "kv_data_type": torch.bfloat16}
    wrapper.plan(*tables, *sizes.values(), *options.values())
    parts = [_normal(*shape, width) for shape in ((3, 16), (_PAGES, _PAGE)) for width in (512, 64)]
    wrapper.run(*parts, return_lse=True, return_lse_base_on_e=True)
    wrapper.plan(metadata=flashinfer.mla.MLAPlanMetadata.csr(*tables), **sizes, **options, lse_mode="base2")
    wrapper.run(query=_normal(3, 16, 576), kv_cache=_normal(_PAGES, _PAGE, 576), return_lse=True)


def unrecorded() -> None:
    """Right results of calls whose settings FlashInfer does not dump: through forward(), as SGLang makes
    them, and after fast_decode_plan()."""
    wrapper, q, cache = _decoder(), _normal(2, _HEADS, _DIM), _cache()
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, _DIM, _PAGE, **_BF16)
    wrapper.forward(q, cache, sm_scale=0.2)
    wrapper.plan(*_tables(), _HEADS, _KV_HEADS, _DIM, _PAGE, **_BF16)
    wrapper.run(q, cache)
    indptr, indices, last = _tables()
    flashinfer.decode.fast_decode_plan(
        wrapper, indptr, indices, last + 1, _HEADS, _KV_HEADS, _DIM, _PAGE, **_BF16
    )
    wrapper.run(q, cache)

    ragged: Any = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa2")
    ragged.plan(_ints(0, 4, 7), _ints(0, 10, 17), _HEADS, _KV_HEADS, _DIM, **_BF16)
    ragged.forward(*_ragged_tensors(), causal=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with emulated("sm_80"), emulated_jit():
        for name in sys.argv[1:]:
            globals()[name]()
