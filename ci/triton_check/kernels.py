"""The adapters for the interpreter: on the types that it gets right, at sizes that it can afford."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import attncheck
from triton_check import interpreter, stand_ins

stand_ins.install()
_vllm, _sglang = (import_module(f"attncheck.adapters.{name}") for name in ("vllm", "sglang"))
interpreter.mend()
interpreter.hasten()
RIGHT = interpreter.self_test()

_TYPES = [name for name in ("f32", "f16", "bf16") if RIGHT[name]]
_SMALL = {
    "kv_dtype": _TYPES,
    "batch": {"min": 1, "max": 2},
    "kv_heads": {"max": 2},
    "group": {"max": 17},
    "lk": {"min": 1, "max": 130},
}
_FEW_SPLITS = {"num_splits": {"max": 4}}


def _narrowed(adapter: Any, **supports: Any) -> Any:
    contract = attncheck.contract(adapter.contract, supports={"dtype": _TYPES, **supports})
    return attncheck.kernel(adapter.op, contract=contract, framework="torch")(adapter.function)


vllm_unified = _narrowed(
    _vllm.unified_attention,
    **_SMALL,
    lq={"min": 1, "max": 12},
    far_offsets="any" if RIGHT["int64 arguments"] else False,  # its strides are declared so
)
vllm_decode = _narrowed(_vllm.decode_attention, **_SMALL, **_FEW_SPLITS)
vllm_merge = _narrowed(_vllm.merge_attn_states, tokens={"min": 1, "max": 12})
sglang_decode = _narrowed(_sglang.decode_attention, **_SMALL, **_FEW_SPLITS)
sglang_extend = _narrowed(_sglang.extend_attention, **_SMALL | {"group": {"max": 3}})
sglang_act_quant = _narrowed(_sglang.act_quant)
