"""`attncheck import` on data sets in the format of flashinfer-bench."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from dumps import ints, normal, tables
from safetensors.numpy import save_file

import attncheck

SIZES = {"heads": 4, "kv_heads": 2, "dim": 16, "rope": 8, "page": 4}
PAGED = {"q": "tokens heads dim", "k_cache": "pages page kv_heads dim", "v_cache": "pages page kv_heads dim"}
RAGGED = {"q": "tokens heads dim", "k": "keys kv_heads dim", "v": "keys kv_heads dim"}
LATENT = {
    "q_nope": "tokens heads dim",
    "q_pe": "tokens heads rope",
    "ckv_cache": "pages page dim",
    "kpe_cache": "pages page rope",
}
CSR = dict(zip(("kv_indptr", "kv_indices", "kv_last_page_len"), tables(), strict=True))


def add(name, op_type, random, stored, path=None, uuid="u1", **axes):
    """Writes a definition and one workload. Its cache is far too large to fill."""
    axes = {"tokens": 2, "keys": 17, "pages": 2_000_000_000, **axes}
    inputs = {key: {"shape": shape.split(), "dtype": "float16"} for key, shape in random.items()}
    specs = {key: {"type": "random"} for key in random}
    for key, tensor in stored.items():
        own = {f"{key}_{axis}": size for axis, size in enumerate(tensor.shape)}
        axes |= own
        inputs[key] = {"shape": list(own), "dtype": tensor.dtype.name}
        specs[key] = {"type": "safetensors", "path": path or f"./blob/{name}.safetensors", "tensor_key": key}
    definition = {
        "name": name,
        "op_type": op_type,
        "axes": {key: {"type": "const", "value": size} for key, size in SIZES.items()}
        | {key: {"type": "var"} for key in axes},
        "inputs": inputs | {"sm_scale": {"shape": None, "dtype": "float32"}, "unused": {"optional": True}},
        "reference": "open('ran', 'w')",
    }
    workload = {"uuid": uuid, "axes": axes, "inputs": specs | {"sm_scale": {"type": "scalar", "value": 0.3}}}
    for folder in (f"definitions/{op_type}", f"workloads/{op_type}", "blob"):
        Path("trace", folder).mkdir(parents=True, exist_ok=True)
    Path(f"trace/definitions/{op_type}/{name}.json").write_text(json.dumps(definition))
    line = json.dumps({"definition": name, "solution": None, "workload": workload})
    Path(f"trace/workloads/{op_type}/{name}.jsonl").write_text(line)
    save_file(stored, f"trace/blob/{name}.safetensors")


def load(name):
    return attncheck.load(f"cases/{name}-u1.safetensors", framework="numpy")


def test_workloads_become_cases_that_replay(command):
    prefill, cache = {"qo_indptr": ints(0, 3, 5)}, normal(40, 4, 2, 16)
    add("decode", "gqa_paged", PAGED, {**CSR, "v_cache": cache})
    add("paged_prefill_causal", "gqa_paged", PAGED, CSR | prefill, tokens=5)
    add("ragged_prefill_causal", "gqa_ragged", RAGGED, {"kv_indptr": ints(0, 10, 17), **prefill}, tokens=5)
    add("mla", "mla_paged", LATENT, {name: CSR[name] for name in ("kv_indptr", "kv_indices")})
    add("sparse", "dsa_paged", LATENT, {"sparse_indices": ints([4001, 7, -1], [5, 4003, 402])})
    add("product", "gemm", {}, {})
    done = command("import", "trace", "-o", "cases")
    assert done.returncode == 0 and "passed over 1 call of gemm\nwrote 5 cases" in done.stdout, done.stdout

    decode = load("decode")
    assert np.array_equal(decode.inputs["v_cache"], cache[[4, 9, 17, 31]])
    assert decode.inputs["kv_last_page_len"].tolist() == [2, 3] and decode.params["scale"] == 0.3
    assert decode.inputs["k_cache"].shape[0] == 4 and 0.8 < decode.inputs["k_cache"].std() < 1.2
    assert not decode.params["causal"] and load("paged_prefill_causal").params["causal"]
    assert load("mla").inputs["kv_cache"].shape == (4, 4, 24)
    assert load("mla").inputs["kv_last_page_len"].tolist() == [4, 4]
    assert load("sparse").inputs["indices"].tolist() == [[9, 3, -1], [1, 11, 6]]
    replayed = command("replay", "cases", "--backend", "emu-cuda")
    assert replayed.returncode == 0 and "5 passed" in replayed.stdout, replayed.stdout

    before = {path: path.read_bytes() for path in Path("cases").iterdir()}
    assert command("import", "trace", "-o", "cases").returncode == 0
    assert {path: path.read_bytes() for path in Path("cases").iterdir()} == before
    assert not Path("ran").exists()


def test_what_cannot_be_converted_is_listed(command):
    add("a", "gqa_paged", {**PAGED, "sinks": "heads"}, CSR)
    add("b_prefill", "gqa_paged", PAGED, {**CSR, "qo_indptr": ints(0, 1, 2)})
    add("c_topk_indexer", "dsa_paged", {}, {})
    done = command("import", "trace", "-o", "cases")
    assert done.returncode == 3 and "wrote 0 cases to cases; 3 not converted" in done.stdout
    for reason in ("has the input 'sinks'", "does not say prefill_causal", "no one operation"):
        assert reason in done.stdout


def test_a_repeated_uuid_does_not_replace_a_case(command):
    add("a", "gqa_paged", PAGED, CSR)
    workloads = Path("trace/workloads/gqa_paged/a.jsonl")
    line = workloads.read_text()
    workloads.write_text(f"{line}\n{line.replace('0.3', '0.4')}")
    done = command("import", "trace", "-o", "cases")
    assert done.returncode == 3 and "same uuid\nwrote 1 case" in done.stdout, done.stdout
    assert load("a").params["scale"] == 0.3


def _write(path, text):
    return lambda: Path("trace", path).write_text(text)


DAMAGE = {
    "../outside.safetensors leads outside": lambda: add(
        "a", "gqa_paged", PAGED, CSR, "../outside.safetensors"
    ),
    "/outside.safetensors leads outside": lambda: add(
        "a", "gqa_paged", PAGED, CSR, os.path.abspath("outside.safetensors")
    ),
    "a.safetensors is a Git LFS pointer": _write(
        "blob/a.safetensors", "version https://git-lfs/v1\nsize 9\n"
    ),
    "a.safetensors is missing": lambda: os.remove("trace/blob/a.safetensors"),
    "but the definition and the workload make it": lambda: save_file(
        {**CSR, "kv_indices": ints(1)}, "trace/blob/a.safetensors"
    ),
    "past the limit of 4 GiB": lambda: add(
        "a", "gqa_paged", {**PAGED, "q": "tokens heads keys"}, CSR, keys=1 << 30
    ),
    "the definition is not valid JSON": _write("definitions/gqa_paged/a.json", '{"name": "a", "op'),
    "a.jsonl:2: the line is not valid JSON": _write("workloads/gqa_paged/a.jsonl", '\n{"definition": "a'),
    "the rest is not read": _write("workloads/gqa_paged/a.jsonl", "x\n" * 100_000),
    "line 1 is past the limit": lambda: os.truncate("trace/workloads/gqa_paged/a.jsonl", 1 << 36),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_the_other_workloads_are_converted(command, cause):
    add("a", "gqa_paged", PAGED, CSR)
    add("b", "gqa_paged", PAGED, CSR, uuid="../../up")
    save_file(CSR, "outside.safetensors")
    DAMAGE[cause]()
    done = command("import", "trace", "-o", "cases")
    assert done.returncode == 2 and cause in done.stdout, done.stdout
    assert os.listdir("cases") == ["b-.._.._up.safetensors"]
