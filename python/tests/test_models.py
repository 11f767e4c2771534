"""--model: the cases have the sizes and features of a Hugging Face configuration."""

import json
import math
from pathlib import Path
from typing import Any

import pytest
from served import (
    CONTRACT,
    LATENT,
    LLAMA,
    WINDOWED,
    attend,
    config_file,
    generate,
    lengths_of,
    refusal,
    run,
)

import attncheck

RAGGED = ("--set", "form=ragged")


def layer_of(case: Any) -> dict[str, Any]:
    """What a case of attention has, apart from the features that are off."""
    q, k, v = (case.inputs[name] for name in "qkv")
    found = {"heads": q.shape[1], "kv_heads": k.shape[1], "head_dim": q.shape[2]}
    usual = {"causal": True, "window_left": -1, "window_right": -1, "softcap": 0}
    found |= {name: case.params[name] for name in usual if case.params[name] != usual[name]}
    found |= {name: True for name in ("sinks", "alibi_slopes") if name in case.inputs}
    if v.shape[2] != q.shape[2]:
        found["head_dim_v"] = v.shape[2]
    if not math.isclose(case.params["scale"], q.shape[2] ** -0.5):
        found["scale"] = round(case.params["scale"], 9)
    return found


GQA = {"heads": 8, "kv_heads": 2, "head_dim": 8}
MHA = {"heads": 4, "kv_heads": 4, "head_dim": 16}
OLD = {"n_head": 4, "n_embd": 64, "n_layer": 2}
QWEN = LLAMA | {"model_type": "qwen2", "sliding_window": 20, "max_window_layers": 3}
GEMMA = LLAMA | {"head_dim": 8, "sliding_window": 20, "query_pre_attn_scalar": 16}
YARN_SCALE = (1 + 0.1 * math.log(40)) ** 2 / math.sqrt(32)

MODELS: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {
    "plain": (LLAMA, [GQA]),
    "nested": ({"model_type": "llava", "text_config": LLAMA | {"head_dim": 24}}, [GQA | {"head_dim": 24}]),
    "listed windows": (WINDOWED, [GQA | {"window_left": 299}, GQA]),
    "one window": (LLAMA | {"model_type": "mistral", "sliding_window": 9}, [GQA | {"window_left": 8}]),
    "null window": (LLAMA | {"model_type": "mistral", "sliding_window": None}, [GQA]),
    "unused window": (QWEN | {"use_sliding_window": False}, [GQA]),
    "late windows": (QWEN | {"use_sliding_window": True}, [GQA, GQA | {"window_left": 19}]),
    "no layer so late": (QWEN | {"use_sliding_window": True, "max_window_layers": 4}, [GQA]),
    "softcap": (
        GEMMA | {"model_type": "gemma2"},
        [GQA | {"window_left": 19, "scale": 0.25, "softcap": 50}, GQA | {"scale": 0.25, "softcap": 50}],
    ),
    "pattern": (
        GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 4},
        [GQA | {"window_left": 19, "scale": 0.25}, GQA | {"scale": 0.25}],
    ),
    "sizes by layer": (
        WINDOWED | {"model_type": "gemma4_text", "head_dim": 8, "per_layer_config": {"03": {"head_dim": 16}}},
        [GQA | {"window_left": 299, "scale": 1}, GQA | {"scale": 1}, GQA | {"head_dim": 16, "scale": 1}],
    ),
    "sinks": (
        WINDOWED | {"model_type": "gpt_oss", "head_dim": 8},
        [GQA | {"window_left": 299, "sinks": True}, GQA | {"sinks": True}],
    ),
    "multiplier": (
        LLAMA | {"model_type": "granite", "attention_multiplier": 0.125},
        [GQA | {"scale": 0.125}],
    ),
    "old names": (OLD | {"model_type": "gpt2"}, [MHA]),
    "scale by layer": (
        OLD | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
        [MHA, MHA | {"scale": 0.125}],
    ),
    "multi-query": (
        OLD | {"model_type": "falcon", "multi_query": True, "num_kv_heads": 4},
        [MHA | {"kv_heads": 1}],
    ),
    "new falcon": (
        OLD
        | {"model_type": "falcon", "multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2},
        [MHA | {"kv_heads": 2}],
    ),
    "alibi": (OLD | {"model_type": "bloom"}, [MHA | {"alibi_slopes": True}]),
    "encoder": (LLAMA | {"model_type": "bert"}, [GQA | {"causal": False}]),
    "two-sided window": (
        LLAMA | {"model_type": "modernbert", "local_attention": 128},
        [GQA | {"causal": False}, GQA | {"causal": False, "window_left": 64, "window_right": 64}],
    ),
    "interleaved windows": (
        LLAMA | {"model_type": "mistral", "sliding_window": 9, "interleaved_sliding_window": [None, 9]},
        [GQA, GQA | {"window_left": 8}],
    ),
    "groups, and more heads in a window": (
        WINDOWED
        | {"num_key_value_heads": None, "num_attention_groups": 2, "head_dim": 8}
        | {"attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 12}},
        [GQA | {"heads": 12, "window_left": 299}, GQA],
    ),
    "blocks": (
        LLAMA
        | {"num_hidden_layers": 3, "num_key_value_heads": None}
        | {"block_configs": [{"attention": {"n_heads_in_group": n, "no_op": not n}} for n in (4, None, 8)]},
        [GQA, GQA | {"kv_heads": 1}],
    ),
    "alibi by size": (OLD | {"model_type": "baichuan"}, [MHA | {"alibi_slopes": True}]),
    "latent by default": (
        {"language_config": OLD | {"model_type": "deepseek_v2"}},
        [MHA | {"head_dim": 192, "head_dim_v": 128}],
    ),
    "latent sizes of 0": (
        OLD | {"model_type": "deepseek_v2", "qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0},
        [MHA],
    ),
    "values by default": (
        OLD | {"model_type": "minicpm3", "kv_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8},
        [MHA | {"head_dim": 32, "head_dim_v": 16}],
    ),
    "latent": (
        LATENT,
        [{"heads": 4, "kv_heads": 4, "head_dim": 32, "head_dim_v": 16, "scale": round(YARN_SCALE, 9)}],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_cases_take_the_kinds_of_layer_in_turn(name: str) -> None:
    fields, kinds = MODELS[name]
    cases, text = generate("attention", 3 * len(kinds), "--model", config_file(fields), *RAGGED)
    layers = [layer_of(case) for case in cases]
    assert layers[: len(kinds)] == kinds
    assert [layers.count(kind) for kind in kinds] == [3] * len(kinds)
    assert text.count("pinned in attention") == len(kinds) and "assumed" not in text


@pytest.mark.parametrize(("tp", "heads", "kv_heads"), [(2, 4, 1), (4, 2, 1), (8, 1, 1)])
def test_ranks_divide_the_heads_and_copy_the_last_kv_head(tp: int, heads: int, kv_heads: int) -> None:
    cases, _ = generate("attention", 1, "--model", config_file(LLAMA), "--tp", tp, *RAGGED)
    assert layer_of(cases[0]) == GQA | {"heads": heads, "kv_heads": kv_heads}


def test_ranks_that_do_not_divide_the_heads_are_refused() -> None:
    model = config_file(LLAMA | {"num_attention_heads": 12, "num_key_value_heads": 4})
    assert "--tp 5 does not divide its 12 heads" in refusal("attention", "--model", model, "--tp", 5)
    assert "--tp 6 neither divides its 4 KV heads" in refusal("attention", "--model", model, "--tp", 6)


@pytest.mark.parametrize("op", ["mla_decode", "mla_prefill", "sparse_mla"])
def test_latent_attention_has_the_entries_and_the_scale_of_the_model(op: str) -> None:
    cases, _ = generate(op, 4, "--model", config_file(LATENT), "--tp", 2)
    for case in cases:
        q = case.inputs["q" if "q" in case.inputs else "q_nope"]
        assert (q.shape[1], case.params["latent_dim"], case.inputs["kv_cache"].shape[2]) == (2, 48, 56)
        assert case.params["scale"] == pytest.approx(YARN_SCALE)
        assert op != "sparse_mla" or case.inputs["indices"].shape[1] == 20


def test_every_rank_has_the_whole_indexer() -> None:
    cases, _ = generate("indexer", 4, "--model", config_file(LATENT), "--tp", 2)
    for case in cases:
        assert sorted(case.inputs["wq"].shape) == [24, 3 * 32]
        assert (case.inputs["hidden"].shape[1], case.params["k"]) == (72, 20)


def test_without_a_latent_query_the_indexer_reads_the_hidden_state() -> None:
    _, text = generate("index_project", 1, "--model", config_file(LATENT | {"q_lora_rank": None}))
    assert "hidden_dim=72 latent_dim=72" in text


def test_a_run_covers_the_operations_that_the_model_uses() -> None:
    model = config_file(WINDOWED)
    status, text = run(
        "run", "--backend", "emu-cuda", "--model", model, "--cases", 4, "--json", "report.json"
    )
    assert status == 0, text
    assert "write_kv_cache: 4 passed" in text and "vocab=301" in text
    assert "left out mla_decode, " in text and "mla_decode: " not in text
    missed = "NOT checked in cascade_attention: for layers 0, 2, the operation has no window_left"
    assert missed in json.loads(Path("report.json").read_text())["notes"]
    assert "no layer that this operation serves" in refusal("mla_decode", "--model", model)
    assert "--model pins nothing in kv_indices" in refusal("kv_indices", "--model", model)


def test_every_shard_has_every_kind() -> None:
    model = config_file(WINDOWED | {"per_layer_config": {"3": {"head_dim": 16}, "2": {"head_dim": 24}}})
    small = ("--set", "lq=1", "--set", "lk=2", "--set", "batch=1")
    cases, _ = generate("attention", 200, "--model", model, *RAGGED, *small)
    kinds = [str(layer_of(case)) for case in cases]
    for shards in range(1, 9):
        assert [len(set(kinds[shard::shards])) for shard in range(shards)] == [4] * shards


def test_a_window_that_is_one_key_too_wide_is_caught() -> None:
    def too_wide(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        window = params["window_left"]
        return attend(inputs, params | {"window_left": window + (window >= 0)})

    model = config_file(WINDOWED | {"sliding_window": 4096})
    options: dict[str, Any] = {"contract": CONTRACT, "framework": "numpy", "model": model, "cases": 30}
    assert attncheck.check("attention", attend, **options).counts["pass"] == 30
    report = attncheck.check("attention", too_wide, shrink_time=0, **options)
    assert len(report.failures) >= 2, report


def test_many_requests_are_longer_than_the_window() -> None:
    model = config_file(LLAMA | {"model_type": "mistral", "sliding_window": 2000})
    cases, _ = generate("attention", 40, "--model", model, *RAGGED)
    assert sum(any(keys > 2000 for _, keys in lengths_of(case)) for case in cases) >= 8
    assert "NOT checked: the window's edge" in generate("attention", 1, "--model", model, "--set", "lk=99")[1]


def test_set_wins_over_the_model() -> None:
    settings = ("--set", "window_left=5", "--set", "head_dim_v=16")
    cases, text = generate("attention", 2, "--model", config_file(WINDOWED), *RAGGED, *settings)
    assert [layer_of(case) for case in cases] == [GQA | {"window_left": 5, "head_dim_v": 16}] * 2
    assert "--set replaces the model's window_left=299" in text


def test_a_layer_that_the_contract_rules_out_is_named() -> None:
    Path("contract.json").write_text('{"supports": {"window_left": false}}')
    options = ("--contract", "contract.json", *RAGGED, "--model")
    cases, text = generate("attention", 4, *options, config_file(WINDOWED))
    assert [layer_of(case) for case in cases] == [GQA] * 4
    assert "NOT checked in attention: for layers 0, 2, the contract rules out window_left=299" in text
    only_windows = config_file(WINDOWED | {"layer_types": ["sliding_attention"] * 4})
    assert "the contract rules out window_left=299" in refusal("attention", *options, only_windows)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (
            LLAMA | {"layer_types": ["full_attention", "indexed_attention"]},
            "an indexer that attncheck does not know",
        ),
        (LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1}, "recurrence, in layers 0, 2"),
        (LLAMA | {"layer_types": ["full_attention", "novel"]}, "NOT checked: the layer type 'novel'"),
        ({"text_config": LLAMA, "vision_config": {"depth": 2}}, "NOT checked: 'vision_config'"),
        (LLAMA | {"block_configs": [{"sliding_window": 9}]}, "NOT checked: 'block_configs'"),
        (LLAMA | {"model_type": "step5"}, "NOT checked: its sparse attention"),
        (LLAMA | {"model_type": "novel\x1b"}, r"assumed: attncheck does not know the model type 'novel\x1b'"),
    ],
)
def test_what_cannot_be_expressed_is_named(fields: dict[str, Any], said: str) -> None:
    assert said in generate("merge_states", 1, "--model", config_file(fields))[1]


def test_a_folder_with_a_file_as_python_and_windows_write_it() -> None:
    fields = LLAMA | {"time_step_limit": [-math.inf, math.inf, math.nan], "note": 'NaN " Infinity'}
    Path("config.json").write_text(json.dumps(fields, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert layer_of(generate("attention", 1, "--model", ".", *RAGGED)[0][0]) == GQA


def test_a_name_on_the_hub_is_not_taken_for_a_file() -> None:
    assert "download its config.json" in refusal("attention", "--model", "meta-llama/Llama-3.1-8B")


DAMAGED = {
    "not valid JSON": json.dumps(LLAMA)[:-9],
    "must be a JSON object": "[1]",
    "expected a Hugging Face model's config.json": "{}",
    "nests deeper": '{"a":' * 100_000,
    "past the limit of 4 MiB": " " * (5 << 20),
    "lacks 'hidden_size'": '{"model_type": "qwen2", "num_attention_heads": 4}',
    "lacks 'layer_types'": json.dumps(LLAMA | {"model_type": "granite_swa"}),
    "num_attention_heads is 0": json.dumps(LLAMA | {"num_attention_heads": 0}),
    "num_hidden_layers is 1000000000": json.dumps(LLAMA | {"num_hidden_layers": 10**9}),
    'attention_multiplier is "NaN"': json.dumps(LLAMA | {"attention_multiplier": math.nan}),
    "8 heads cannot share 3 KV heads": json.dumps(LLAMA | {"num_key_value_heads": 3}),
    "no attention that attncheck can express": '{"model_type": "mamba", "num_hidden_layers": 2}',
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_configuration_is_refused_with_the_cause(cause: str) -> None:
    Path("config.json").write_text(DAMAGED[cause])
    text = refusal("attention", "--model", "config.json")
    assert cause in text and "config.json" in text
