"""SGLang's Triton and CUDA kernels, from the installed package. Written for SGLang 1.0."""

from __future__ import annotations

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.attention.merge_state import merge_state_triton
from sglang.kernels.ops.quantization import act_quant_triton
from sglang.kernels.ops.speculative import reject_sampling, sampling, tree

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors, caches_of

__all__ = [
    "act_quant",
    "block_sampling",
    "build_tree",
    "chain_sampling",
    "decode_attention",
    "extend_attention",
    "merge_state",
    "tree_sampling",
    "verify_tree_greedy",
]


def _filled(value: float, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cuda")


_SLOTS = attncheck.contract(
    _engines.TRITON_ATTENTION,
    supports={
        "form": "csr",
        "page_size": 1,  # the kernels take a list of slots, whatever SGLang's pages are
        "omits": [],
        **dict.fromkeys(["unequal_head_dims", "softcap", "sinks"], "any"),
    },
)
_DECODE = attncheck.contract(
    _SLOTS, supports={"lq": 1, "num_splits": "any"}, conventions={"sink_in_lse": False}
)


@attncheck.kernel("attention", contract=_DECODE, framework="torch", device="cuda")
def decode_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    q, out, splits = inputs["q"], outputs["out"], params["num_splits"] or 8
    batch, heads, head_dim_v = out.shape
    lse = _filled(torch.nan, torch.float32, batch, heads)  # the kernel takes no stride between its heads
    decode_attention_fwd(
        q,
        *(cache[:, 0] for cache in caches_of(inputs, params)),
        out,
        kv_indptr=inputs["kv_indptr"],
        kv_indices=inputs["kv_indices"].long(),  # as SGLang's own are
        attn_logits=_filled(torch.nan, torch.float32, batch, heads, splits, head_dim_v),
        attn_lse=_filled(torch.nan, torch.float32, batch, heads, splits),
        num_kv_splits=_filled(splits, torch.int32, batch),
        max_kv_splits=splits,
        sm_scale=params["scale"],
        k_scale=1.0,
        v_scale=1.0,
        logit_cap=params["softcap"],
        sinks=inputs.get("sinks"),
        lse_out=lse,
    )
    outputs["lse"].copy_(lse)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


_EXTEND = attncheck.contract(
    _SLOTS,
    supports={
        "window_left": "any",
        "custom_mask": "any",
        "poisoned_keys": "none",  # a weight of 0 still multiplies V behind the window
    },
)


@attncheck.kernel("attention", contract=_EXTEND, framework="torch", device="cuda")
def extend_attention(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """It takes a request's prefix from the cache, and its last Lq keys and values apart."""
    causal = params["causal"] and "custom_mask" not in inputs
    if params["window_left"] == 0:
        raise attncheck.Unsupported("the kernel reads a window of 0 as none")
    if not causal:
        _engines.expect_no_right_window(inputs, params)
    _engines.expect_32_bit_offsets(inputs["q"], outputs["out"])
    k, v = (cache[:, 0] for cache in caches_of(inputs, params))
    lq, lk, ends = inputs["cu_seqlens_q"].diff(), inputs["kv_indptr"].diff(), inputs["kv_indptr"][1:]
    slots = inputs["kv_indices"][: int(ends[-1])].long()
    is_new = torch.arange(len(slots), device="cuda") >= (ends - lq).repeat_interleave(lk)
    extend_attention_fwd(
        inputs["q"],
        k[slots[is_new]],
        v[slots[is_new]],
        outputs["out"],
        k,
        v,
        qo_indptr=inputs["cu_seqlens_q"],
        kv_indptr=_offsets(lk - lq).int(),
        kv_indices=slots[~is_new],
        custom_mask=inputs.get("custom_mask"),
        is_causal=causal,
        mask_indptr=_offsets(lq.long() * lk),
        max_len_extend=int(lq.max()),
        k_scale=1.0,
        v_scale=1.0,
        sm_scale=params["scale"],
        logit_cap=params["softcap"],
        skip_prefix_custom_mask=False,
        sliding_window_size=params["window_left"],
        sinks=inputs.get("sinks"),
        window_kv_offsets=torch.zeros_like(lq),
        lse_extend=outputs["lse"],
    )


@attncheck.kernel("merge_states", contract=_engines.MERGE_OF_TWO, framework="torch", device="cuda")
def merge_state(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    outs, lses = inputs["outs"], inputs["lses"]
    merge_state_triton(outs[0], lses[0], outs[1], lses[1], outputs["out"], outputs["lse"])


_QUANTIZE = {
    "supports": {"format": "e4m3fn", "block": [32, 64, 128], "strided": False},
    "arithmetic": {"scaling": "reciprocal"},  # as Triton's division does
}


@attncheck.kernel("quantize", contract=_QUANTIZE, framework="torch", device="cuda")
def act_quant(inputs: Tensors, params: Params) -> Tensors:
    _engines.expect_type_on_card(torch.float8_e4m3fn)
    scale_format = "ue8m0" if params["pow2_scale"] else None
    codes, scales = act_quant_triton.act_quant(inputs["x"], params["block"], scale_format)
    return {"codes": codes, "scales": scales}


_TREES = attncheck.contract(supports={"index_dtype": "i64", "strided": False, "far_offsets": False})
_BUILD = attncheck.contract(_TREES, supports={"nodes": {"max": 1024}})
_MASK_MODES = {"full": 0, "tree": 1, "bits": 2}


@attncheck.kernel("build_tree", contract=_BUILD, framework="torch", device="cuda")
def build_tree(inputs: Tensors, params: Params, outputs: Tensors) -> Tensors:
    """The outputs are filled first, as SGLang's caller fills them."""
    parents, selected, topk = inputs["parent_list"], inputs["selected_index"], params["topk"]
    batch, nodes, mask = len(selected), selected.shape[1] + 1, outputs["tree_mask"]
    if params["mask_format"] != "bits":
        mask.fill_(1)
    elif nodes <= 32:  # a row has 1, 2 or 4 bytes
        mask = _filled(0, torch.uint8, batch, nodes, 1 << (mask.shape[2] - 1).bit_length())
    else:
        raise attncheck.Unsupported("the kernel packs the masks of up to 32 nodes")
    links = {
        name: _filled(-1, torch.int64, batch, nodes)
        for name in ("retrieve_index", "next_token", "next_sibling")
    }
    positions = _filled(-1, torch.int64, batch * nodes)
    steps = max(parents.shape[1] - 1, 0) // topk + 1
    sizes = topk, steps, nodes, _MASK_MODES[params["mask_format"]]
    tree.build_tree_kernel_efficient(
        parents, selected, inputs["seq_lens"], mask.view(-1), positions, *links.values(), *sizes
    )
    if params["mask_format"] == "bits":
        outputs["tree_mask"].copy_(mask[:, :, : (nodes + 7) // 8])
    return {"positions": positions, **links}


def _tree_arguments(inputs: Tensors, outputs: Tensors) -> list[Tensor]:
    """What the verifying kernels all begin with. They expect an `accept_index` full of -1."""
    results = [outputs["predict"], outputs["accept_index"].fill_(-1), outputs["accept_length"]]
    return results + [inputs[name] for name in ("candidates", "retrieve_index", "next_token", "next_sibling")]


@attncheck.kernel("verify_greedy", contract=_TREES, framework="torch", device="cuda")
def verify_tree_greedy(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    """As in SGLang, torch takes the argmax. The kernel reads it through `retrieve_index`."""
    best = _engines.scores_of(inputs).argmax(-1)
    target_predict = torch.empty_like(best)
    target_predict.view(-1)[inputs["retrieve_index"]] = best
    tree.verify_tree_greedy(*_tree_arguments(inputs, outputs), target_predict)


@attncheck.kernel("verify_sampling", contract=_TREES, framework="torch", device="cuda")
def tree_sampling(inputs: Tensors, params: Params, outputs: Tensors) -> None:
    if params["threshold_single"] == 0:
        raise attncheck.Unsupported("the kernel accepts no draft of probability 0, whatever the threshold")
    sampling.tree_speculative_sampling_target_only(
        *_tree_arguments(inputs, outputs),
        inputs["coins"],
        inputs["final_coins"],
        inputs["target_probs"],
        draft_probs=torch.zeros_like(inputs["target_probs"]),
        threshold_single=params["threshold_single"],
        threshold_acc=params["threshold_acc"],
    )


def _verify_chain(inputs: Tensors, **options: bool) -> Tensors:
    """The kernel takes the chain as a tree whose root is not read."""
    candidates = torch.nn.functional.pad(inputs["draft_tokens"].long(), (1, 0))
    tokens = _filled(-1, torch.int32, *candidates.shape)
    accept_length = _filled(-1, torch.int32, len(candidates))
    reject_sampling.chain_speculative_sampling_triton(
        predicts=tokens.view(-1),
        accept_index=torch.full_like(tokens, -1),
        accept_token_num=accept_length,
        candidates=candidates,
        retrive_index=torch.arange(tokens.numel(), device="cuda").view_as(tokens),
        retrive_next_token=None,
        retrive_next_sibling=None,
        uniform_samples=inputs["coins"],
        uniform_samples_for_final_sampling=inputs["final_coins"],
        target_probs=inputs["target_probs"],
        draft_probs=inputs["draft_probs"],
        threshold_single=1.0,
        threshold_acc=1.0,
        deterministic=True,
        **options,
    )
    return {"tokens": tokens, "accept_length": accept_length}


_CHAIN = attncheck.contract(supports={"draft_probs": True, "far_offsets": False})
_BLOCK = attncheck.contract(_CHAIN, supports={"rule": "block", "impossible_drafts": "any"})


@attncheck.kernel("verify_chain", contract=_CHAIN, framework="torch", device="cuda")
def chain_sampling(inputs: Tensors, params: Params) -> Tensors:
    return _verify_chain(inputs)


@attncheck.kernel("verify_chain", contract=_BLOCK, framework="torch", device="cuda")
def block_sampling(inputs: Tensors, params: Params) -> Tensors:
    """From 128 requests on it runs one kernel, and below that three, which split each row."""
    return _verify_chain(inputs, block_verification=True)
