"""--model on models that choose, compress or chunk their keys."""

import pytest
from served import LATENT, LLAMA, config_file, generate, lengths_of, refusal

V4 = LLAMA | {
    "model_type": "deepseek_v4",
    "num_key_value_heads": 1,
    "head_dim": 512,
    "sliding_window": 24,
    "compress_ratios": [0, 4, 128, 4],
    "index_n_heads": 3,
    "index_head_dim": 128,
    "index_topk": 40,
}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
QWEN4 = LLAMA | INDEXED | {"model_type": "qwen4_text", "head_dim": 16, "indexer_budget": 24}
QWEN4 |= {"indexer_n_heads": 3, "indexer_head_dim": 32, "indexer_compress_ratio": 4}
M3 = LLAMA | {
    "model_type": "minimax_m3_vl_text",
    "sparse_attention_config": {
        "sparse_attention_freq": [1, 1, 1, 1],
        "sparse_block_size": 16,
        "sparse_topk_blocks": 3,
        "sparse_index_dim": 32,
        "sparse_init_block": 1,
        "sparse_local_block": 2,
    },
}
GLM = LATENT | INDEXED | {"model_type": "glm5_next_text", "index_kpool": 4}


def cases_of(op, fields, count, *more):
    """Under our kernels' contract, which turns the forms on."""
    return generate(op, count, "--model", config_file(fields), "--backend", "emu-cuda", *more)[0]


def test_v4_lists_its_window_and_then_its_compressed_entries():
    window, indexed, heavy = cases_of("sparse_mla", V4, 3)
    for case in (window, indexed, heavy):
        assert (case.inputs["q"].shape[1:], case.inputs["indices"].shape[1]) == ((8, 512), 24)
        assert case.params["latent_dim"] == 512 and "sinks" in case.inputs
    assert "extra_cache" not in window.inputs and "extra_cache" in heavy.inputs
    assert indexed.inputs["extra_indices"].shape[1] == 40
    for op in ("attention", "mla_prefill", "indexer"):
        assert "no layer that this operation serves" in refusal(op, "--model", config_file(V4))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            V4,
            [
                (4, 1024, 64, "scores score_bias norm_weight"),
                (4, 256, 64, "scores score_bias norm_weight"),
                (128, 512, 64, "scores score_bias norm_weight"),
            ],
        ),
        (
            V4 | {"model_type": "deepseek_v41", "compress_ratios": [0, 2]},
            [(2, 512, 64, "scores norm_weight")],
        ),
        (GLM, [(4, 32, 0, "scores score_bias")]),
        (QWEN4, [(4, 32, 0, "")]),
    ],
)
def test_each_compressor_has_its_ratio_and_its_steps(fields, expected):
    def steps_of(case):
        given = " ".join(name for name in ("scores", "score_bias", "norm_weight") if name in case.inputs)
        rotated = case.inputs["cos_sin"].shape[1] if "cos_sin" in case.inputs else 0
        return case.params["ratio"], case.inputs["x"].shape[1], rotated, given

    assert [steps_of(case) for case in cases_of("compress_kv", fields, len(expected))] == expected


def test_a_budget_of_tokens_is_chosen_in_groups():
    assert cases_of("topk", QWEN4, 1)[0].params.items() >= {"k": 6, "expand": 4}.items()
    assert cases_of("attention", QWEN4, 1)[0].inputs["chosen"].shape[1:] == (1, 27)
    assert cases_of("sparse_mla", GLM, 1)[0].inputs["indices"].shape[1] == 23
    paged, ragged = cases_of("index_logits", QWEN4, 2)
    assert paged.params["ratio"] == 4 and "weights" not in paged.inputs and "ks" in ragged.inputs
    uneven = config_file(QWEN4 | {"indexer_budget": 25})
    assert "cannot choose 25 tokens in groups of 4" in refusal("topk", "--model", uneven)


def test_blocks_are_scored_and_chosen_for_each_kv_head():
    (scores,), (attention,) = (cases_of(op, M3, 1) for op in ("block_scores", "attention"))
    assert scores.inputs["q"].shape[1:] == (2, 32)
    assert scores.params.items() >= {"block": 16, "first_blocks": 1, "local_blocks": 2}.items()
    assert (attention.inputs["chosen"].shape[1:], attention.params["chosen_block"]) == ((2, 3), 16)


def test_many_requests_are_longer_than_a_chunk():
    cases = cases_of(
        "attention",
        LLAMA | {"model_type": "llama4_text", "attention_chunk_size": 2000},
        40,
        "--set",
        "form=ragged",
    )
    chunked = [case for case in cases if case.params.get("chunk") == 2000]
    assert len(chunked) == 20
    assert sum(any(keys > 2000 for _, keys in lengths_of(case)) for case in chunked) >= 4


def test_a_chunk_that_is_given_as_a_window_looks_back():
    fields = LLAMA | {"model_type": "gemma3_text", "sliding_window": 20, "layer_types": ["chunked_attention"]}
    params = cases_of("attention", fields, 1)[0].params
    assert (params["chunk"], params["chunks_back"], params["window_left"]) == (20, 1, -1)


def test_a_layer_is_checked_with_an_image_and_without():
    text, image = cases_of("attention", {"model_type": "paligemma", "text_config": LLAMA}, 2)
    assert "spans" in image.inputs and "spans" not in text.inputs


def test_a_form_that_the_contract_does_not_name_is_not_sent():
    said = refusal("attention", "--model", config_file(M3))
    assert "rules out chosen=true; it is off unless 'supports' names it" in said


def test_relative_positions_are_a_bias_for_each_head():
    assert cases_of("attention", LLAMA | {"model_type": "t5"}, 1)[0].inputs["bias"].shape[0] == 8
