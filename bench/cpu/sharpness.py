"""sharpness.py [SEED]: prints the smallest error in an output's scale that one dump shows, as a table."""

import bisect
import sys
from typing import Any

import torch

import attncheck

KEYS = (512, 8192, 32768, 131072)
ERRORS = [2 ** (step / 4) / 256 for step in range(33)]  # from 0.4% to 100%
HOPPER_FP8 = {"weight_scale": 256, "accumulator_bits": 14, "accumulator_block": 32}
ROWS: list[tuple[str, torch.dtype, dict[str, Any]]] = [
    ("bf16", torch.bfloat16, {}),
    ("fp16", torch.float16, {}),
    ("bf16, with bf16 `partials`", torch.bfloat16, {"partials": "input"}),
    ("bf16, with a rounded `query`", torch.bfloat16, {"query": "input"}),
    ("fp16, with an fp16 `value_accumulator`", torch.float16, {"value_accumulator": "f16"}),
    ("FP8", torch.float8_e4m3fn, {}),
    ("FP8, with Hopper's 14-bit accumulator", torch.float8_e4m3fn, HOPPER_FP8),
]


def smallest_caught(keys: int, dtype: torch.dtype, arithmetic: dict[str, Any]) -> str:
    q, k, v = (torch.randn(shape).to(dtype) for shape in ((1, 8, 128), (keys, 1, 128), (keys, 1, 128)))
    bounds = {"cu_seqlens_q": torch.tensor([0, 1]), "cu_seqlens_k": torch.tensor([0, keys])}
    inputs = {"q": q, "k": k, "v": v, **bounds}
    exact = attncheck.reference("attention", inputs, {})["out"]

    def judge(error: float) -> None:
        out = (exact * (1 + error)).to(torch.float16 if dtype == torch.float16 else torch.bfloat16)
        attncheck.assert_correct("attention", inputs, {}, {"out": out}, contract={"arithmetic": arithmetic})

    def is_caught(error: float) -> bool:
        try:
            judge(error)
        except AssertionError as failure:
            return not isinstance(failure, attncheck.Undecided)
        return False

    try:
        judge(0)
    except attncheck.Undecided:
        return "undecided"
    least = bisect.bisect_left(ERRORS, True, key=is_caught)
    if least == len(ERRORS):
        return "over 100%"
    return f"{ERRORS[least]:.1%}" if ERRORS[least] < 0.1 else f"{ERRORS[least]:.0%}"


def main() -> None:
    torch.manual_seed(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
    print("| keys |", " | ".join(f"{keys:,}" for keys in KEYS), "|")
    print("|---" * (1 + len(KEYS)) + "|")
    for name, dtype, arithmetic in ROWS:
        cells = [smallest_caught(keys, dtype, arithmetic) for keys in KEYS]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
