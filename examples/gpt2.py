"""Holds PyTorch's attention to attncheck's bound on the real q, k and v of every layer of GPT-2.

Real activations have what random ones lack: a first token that takes most of the weight, and channels that
are many times larger than the rest. This needs torch and transformers, and downloads the model.
"""

import inspect
import textwrap

import torch
from transformers import AutoModel, AutoTokenizer

import attncheck

MODEL = "openai-community/gpt2"
TOKENS = 512


def activations() -> list[torch.Tensor]:
    """For each layer, q, k and v as [3, tokens, heads, head_dim]."""
    model = AutoModel.from_pretrained(MODEL)
    text = " ".join(inspect.cleandoc(f.__doc__ or "") for f in (textwrap.TextWrapper, textwrap.dedent))
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    layers: list[torch.Tensor] = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _module, _inputs, qkv: layers.append(qkv[0]))
    with torch.no_grad():
        model(ids)
    return [qkv.unflatten(1, (3, model.config.n_head, -1)).transpose(0, 1) for qkv in layers]


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
    batched = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*batched, is_causal=True, scale=scale)
    return out[0].transpose(0, 1)


def main() -> None:
    layers = activations()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        noticed = 0
        for qkv in layers:
            q, k, v = qkv.to(dtype)
            inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": [0, len(q)], "cu_seqlens_k": [0, len(k)]}
            scale = q.shape[-1] ** -0.5
            attncheck.assert_correct("attention", inputs, {"causal": True}, {"out": attend(q, k, v, scale)})
            try:  # a bound that passed everything would raise no false alarm either
                attncheck.assert_correct("attention", inputs, {"causal": True}, attend(q, k, v, 1.01 * scale))
            except AssertionError as error:
                noticed += not isinstance(error, attncheck.Undecided)
        print(
            f"{dtype}: {len(layers)} layers of {len(q)} tokens are right; a scale 1% off fails in {noticed}"
        )


if __name__ == "__main__":
    main()
