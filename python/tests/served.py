"""What the tests of --model and --shapes share."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import attncheck
from attncheck._native import home

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 301,
}
WINDOWED = LLAMA | {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 300}
LATENT = {
    "model_type": "deepseek_v32",
    "hidden_size": 72,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "kv_lora_rank": 48,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "index_n_heads": 3,
    "index_head_dim": 32,
    "index_topk": 20,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0},
}


def config_file(fields: dict[str, Any]) -> Path:
    Path("config.json").write_text(json.dumps(fields))
    return Path("config.json")


def run(*arguments: object) -> tuple[int, str]:
    """Runs the command without starting Python again."""
    done = subprocess.run(
        [home() / "bin" / "attncheck", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def generate(op: str, count: int, *options: object) -> tuple[list[Any], str]:
    """The cases that `gen` writes, in their order, and what it prints."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        status, text = run("gen", "--op", op, "--cases", count, "-o", folder, *options)
        assert status == 0, text
        files = sorted(Path(folder).iterdir(), key=lambda path: int(path.stem.rpartition("-")[2]))
        return [attncheck.load(path, framework="numpy") for path in files], text


def refusal(op: str, *options: object) -> str:
    status, text = run("gen", "--op", op, "--cases", 1, "-o", "cases", *options)
    assert status == 2, text
    return text


def lengths_of(case: Any) -> tuple[tuple[int, int], ...]:
    """Each request's queries and keys."""
    inputs = case.inputs
    keys = inputs["seq_lens"] if "seq_lens" in inputs else np.diff(inputs["cu_seqlens_k"])
    return tuple(zip(np.diff(inputs["cu_seqlens_q"]).tolist(), keys.tolist(), strict=True))


def attend(inputs: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """A right kernel, which a test can spoil by changing its parameters."""
    out = attncheck.reference("attention", inputs, params)["out"]
    return {"out": np.asarray(out, np.float32)}


CONTRACT = {
    "supports": {
        "dtype": "f32",
        "kv_dtype": "f32",
        "out_dtype": "f32",
        "form": "ragged",
        "far_offsets": False,
        "omits": ["lse"],
    }
}
