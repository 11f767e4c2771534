"""Saves one call of PyTorch's attention as a case file, for `attncheck judge dump.safetensors`."""

import json

import torch
from safetensors.torch import save_file


def main() -> None:
    tokens, heads, kv_heads, head_dim = 200, 8, 2, 64
    q = torch.randn(tokens, heads, head_dim, dtype=torch.bfloat16)
    k = torch.randn(tokens, kv_heads, head_dim, dtype=torch.bfloat16)
    v = torch.randn(tokens, kv_heads, head_dim, dtype=torch.bfloat16)

    # PyTorch wants [batch, heads, tokens, head_dim]; attncheck wants [tokens, heads, head_dim].
    batched = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)

    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": torch.tensor([0, tokens]),
        "cu_seqlens_k": torch.tensor([0, tokens]),
        "actual.out": out[0].transpose(0, 1).contiguous(),
    }
    metadata = {"op": "attention", "params": json.dumps({"causal": True})}
    save_file(tensors, "dump.safetensors", metadata=metadata)


if __name__ == "__main__":
    main()
