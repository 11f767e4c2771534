"""--shapes: the cases have the lengths of a file's batches."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from served import CONTRACT, LATENT, WINDOWED, attend, config_file, generate, lengths_of, refusal, run

import attncheck

Batch = tuple[tuple[int, int], ...]

BATCHES: list[Batch] = [((1, 1024), (1, 77)), ((17, 300),)]
CLEAN = "step,q_len,kv_len\n0,1,1024\n0,1,77\n1,17,300\n"


def shapes_file(text: str) -> Path:
    Path("shapes").write_bytes(text.encode())
    return Path("shapes")


def lines_of(batches: list[Batch]) -> Path:
    return shapes_file("".join(json.dumps(batch) + "\n" for batch in batches))


EXPORTS = {
    "clean": CLEAN,
    "excel": '\ufeffsep=;\r\nLoad test;;\r\n"Step";"Query length";"KV length";Note\r\n'
    '0;1;1024;"a;""b""\nc"\r\n'
    ";;;\r\n0;1;77;\r\n1;17;300;\r\nTotal;19;1401;\r\n",
    "pandas": ",batch,kv_len,q_len,ms\n0,0.0,1024.0,1.0,.5\n1,0.0,77.0,1.0,\n2,1.0,300.0,17.0,NaN",
    "tabs, sorted by length": "iteration\tlq\tlk\n5\t1\t1024\n9\t17\t300\n\n5\t1\t77\n",
    "numbered": "#,step,q,k,a,b,c\n#\n1,0,1,1024\n2,0,1,77\n3,1,17,300\n",
    "no header": "0,1,1024\n0,1,77\n1,17,300\n",
    "savetxt": "# step queries keys\n0e+00 1e+00 1.024e+03\n0e+00 1e+00 7.7e+01\n1e+00 1.7e+01 3e+02\n",
    "joined files": "step,q,k\n#1,1,1024\n#1,1,77\nstep,q,k\n#2,17,300\n",
    "markdown": "| step | q | k |\n|---|---:|---:|\n| 0 | 1 | 1024 |\n| 0 | 1 | 77 |\n| 1 | 17 | 300 |\n",
    "cached keys": "step,extend_len,prefix_len\n0,1,1023\n0,1,76\n1,17,283\n",
    "context beside keys": "step,q_len,context_len,seq_len\n0,1,1023,1024\n0,1,76,77\n1,17,283,300\n",
    "lists": 'query_lens,seq_lens\n"[1, 1]","[1024, 77]"\n[17],[300]\n',
    "printed tensors": "query_start_loc,seq_lens\ntensor([0, 1, 2]),tensor([1024, 77], device='cuda:0')\n"
    "tensor([0, 17]),tensor([300])\n",
    "subtotals": "step,q,k\n0,1,1024\n0,1,77\n0 Total,2,1101\n1,17,300\nGrand Total,19,1401\n",
    "ranks": "rank,step,q,k\n0,5,1,1024\n1,5,17,300\n0,5,1,77\n",
    "numbered columns": ",0,1\n0,1,1024\n0,1,77\n1,17,300\n",
    "json columns": '{"step": [0, 0, 1], "q_len": [1, 1, 17], "kv_len": [1024, 77, 300], "tags": []}',
    "json lists": '{"q_lens": 1, "kv_lens": [1024, "77"], "ms": NaN}\n\n{"kv_lens": [300.0], "q_lens": [17]}',
    "json rows": '# a log\n{"step":0,"q":1,"k":1024}\r\n{"step":0,"q":1,"k":77}\r\n{"step":1,"q":17,"k":300}',
    "json pairs": "[[1, 1024], [1, 77]]\n[]\n[[17, 300]]\n",
    "json requests": '{"requests": [{"q": 1, "k": 1024}, {"q": 1, "k": 77}]}\n{"requests": [[17, 300]]}\n',
    "one json list": json.dumps(BATCHES, indent=2),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_batches_of_a_clean_file(name: str) -> None:
    cases, text = generate("split_plan", 2, "--shapes", shapes_file(EXPORTS[name]))
    assert sorted(map(lengths_of, cases)) == BATCHES
    assert "cases 0 to 1 cover 2 of 2 batches" in text


def test_a_row_without_a_label_is_a_batch_of_one_request_or_of_its_size() -> None:
    cases, _ = generate("split_plan", 2, "--shapes", shapes_file("1,9\n2,8\n"))
    assert sorted(map(lengths_of, cases)) == [((1, 9),), ((2, 8),)]
    cases, _ = generate("split_plan", 1, "--shapes", shapes_file("batch_size,q_len,kv_len\n3,1,9\n"))
    assert lengths_of(cases[0]) == ((1, 9),) * 3


def test_a_step_that_comes_back_and_a_total_without_a_heading_are_named() -> None:
    _, text = generate("split_plan", 1, "--shapes", shapes_file("step,q,k\n0,1,5\n1,1,6\n0,1,7\n"))
    assert "line 4 joins an earlier batch" in text
    with pytest.raises(ValueError, match="line 5: is the sum of the rows above it"):
        attncheck.check("attention", attend, shapes=shapes_file("q,k\n1,5\n1,6\n2,7\n4,18\n"))


def test_rows_of_lists_are_batches_even_if_batch_is_their_size() -> None:
    cases, _ = generate("split_plan", 2, "--shapes", shapes_file("batch,q,k\n1,[1],[9]\n1,[2],[8]\n"))
    assert sorted(map(lengths_of, cases)) == [((1, 9),), ((2, 8),)]


def test_the_run_names_what_may_have_been_misread() -> None:
    _, text = generate("split_plan", 1, "--shapes", shapes_file("B,q,k\n8,1,9\n8,9,1\n"))
    assert "ignored: 'B'" in text
    assert "more queries than keys in 1 request, the first in the batch of line 3" in text


UNCLEAR = {
    "line 1: 'context_len' may or may not count the queries": "q_len,context_len\n1,5\n",
    "line 3: 'k' is '1,024', which may be one number or a list": 'q,k\n1,5\n1,"1,024"\n',
    "line 3: has 3 cells, but line 1 has 2": "q,k\n1,5\n1,1,024\n",
    "line 2: 'k' is 1.024, where the point": "q;k\n1;1.024\n",
    "line 2: 'k' is '512,0', which may be": "q;k\n1;512,0\n",
    "may be a batch's number or its size": "batch,q,k\n1,1,9\n8,1,9\n32,1,9\n",
    "line 2: the batch's size is given as 32, but it has 1 request": "step,batch_size,q,k\n0,32,1,9\n",
    "the keys may come first": "512,1\n77,1\n",
    "line 1: none of these gives the keys: prompt, output": "prompt,output\n512,20\n",
    "line 1: none of these gives the queries": "step,seq_len\n0,5\n",
    "'kv_len' and 'seq_len' name the same lengths": "q,kv_len,seq_len\n1,5,6\n",
    "line 1: 'queries' is 'n/a'": "n/a,5\n1,6\n",
    "line 2: 'q' is '#REF!'": "q,k\n#REF!,5\n1,6\n",
    "line 2: 'k' is '-5'": "q,k\n1,-5\n",
    "line 2: 'k' is '2.5'": "q,k\n1,2.5\n",
    "line 2: 'k' is '1e30'": "q,k\n1,1e30\n",
    "line 3: 'k' is empty": "q,k\n1,5\n1",
    "line 3: 'step' is empty": "step,q,k\n0,1,5\n,1,6\n",
    "line 3: a quote is never closed": 'q,k\n1,5\n"[1, 1',
    "line 1: one list has 3 lengths, and another 2": '{"q": [1, 1, 1], "k": [5, 6]}',
    "line 2: the JSON that starts here is cut short": '{"q": 1, "k": 5}\n{"q": 1, "k',
    "line 1: nests deeper": "[" * 100_000,
    "line 3: 'step' is 'Summe', but earlier batches have numbers": "step;q;k\n0;1;5\nSumme;1;5\n",
    "for each of the 2 requests or their sum": '{"num_scheduled_tokens": 18, "seq_lens": [30, 40]}',
    "write orient='records'": '{"q": {"0": 1}, "k": {"0": 5}}',
    "'k' has 1 entries, but the list of batches has 2": '{"step": [0, 1], "q": 1, "k": [5]}',
    "has no requests": "q,k\n",
    "is not text": "PK\3\4\0\0",
    "at most 4e9 numbers": "batch_size,q,k\n1000,1,60000000\n",
}


@pytest.mark.parametrize("cause", UNCLEAR)
def test_an_unclear_or_damaged_file_is_refused_with_the_cause(cause: str) -> None:
    assert cause in refusal("dcp_attention", "--shapes", shapes_file(UNCLEAR[cause]))


def test_an_oversized_file_is_refused_unread() -> None:
    with shapes_file(CLEAN).open("ab") as file:
        file.truncate(1 << 30)
    assert "past the limit of 256 MiB" in refusal("attention", "--shapes", "shapes")


@pytest.mark.parametrize(
    ("op", "form"),
    [
        ("attention", "ragged"),
        ("cascade_attention", ""),
        ("mla_decode", "block_table"),
        ("mla_prefill", "block_table"),
        ("index_logits", "paged"),
        ("indexer", "paged"),
    ],
)
def test_each_operation_takes_the_lengths_with_a_model(op: str, form: str) -> None:
    model = config_file(WINDOWED if "attention" in op else LATENT)
    settings = ("--set", f"form={form}") if form else ()
    cases, _ = generate(op, 6, "--shapes", shapes_file(CLEAN), "--model", model, *settings)
    assert sorted(map(lengths_of, cases)) == sorted(BATCHES * 3)


def test_lengths_past_the_budget_stay_whole_and_keep_several_heads() -> None:
    batch = ((1500, 20_000), (1, 9000))
    cases, _ = generate(
        "attention", 6, "--shapes", lines_of([batch]), "--set", "form=ragged", "--set", "head_dim=8"
    )
    assert {lengths_of(case) for case in cases} == {batch}
    assert any(case.inputs["q"].shape[1] > case.inputs["k"].shape[1] > 1 for case in cases)


def test_a_long_file_is_sampled_evenly_and_by_the_seed() -> None:
    path = lines_of([((1, keys),) for keys in range(1, 10_001)])
    samples = []
    for seed in (1, 2):
        cases, text = generate("kv_indices", 100, "--shapes", path, "--seed", seed)
        samples.append({int(case.inputs["seq_lens"][0]) for case in cases})
        assert "cover 100 of 10000 batches, drawn at random" in text and len(samples[-1]) == 100
        assert np.histogram(list(samples[-1]), 4, (1, 10_001))[0].min() >= 10
    assert len(samples[0] & samples[1]) < 10


def test_batches_that_do_not_fit_are_counted() -> None:
    path = shapes_file(CLEAN)
    cases, text = generate("attention", 3, "--shapes", path, "--set", "lq=1", "--set", "form=ragged")
    assert {lengths_of(case) for case in cases} == {BATCHES[0]}
    assert "cover 1 of 2 batches" in text
    assert "NOT checked: 1 batch, the first on line 4: the contract or --set limits 'lq'" in text
    assert "no batch of --shapes fits" in refusal("attention", "--shapes", path, "--set", "lq=2")
    assert "--shapes does not apply to topk" in refusal("topk", "--shapes", path)


def test_a_run_says_which_operations_it_leaves_out() -> None:
    path = lines_of([((1, 40), (3, 20))])
    status, text = run("run", "--backend", "emu-cuda", "--shapes", path, "--cases", 2)
    assert status == 0, text
    assert text.count(": 2 passed") == 10 and "left out merge_states, sparse_mla, " in text


def test_a_failure_shrinks_below_the_files_lengths() -> None:
    def wrong_past_100_keys(inputs: dict[str, Any], params: dict[str, Any]) -> Any:
        is_long = np.diff(inputs["cu_seqlens_k"]).max() > 100
        return {"out": attend(inputs, params)["out"] + np.float32(is_long)}

    options: dict[str, Any] = {"contract": CONTRACT, "framework": "numpy", "cases": 1, "shrink_time": 60}
    report = attncheck.check("attention", wrong_past_100_keys, shapes=lines_of(BATCHES[:1]), **options)
    assert lengths_of(attncheck.load(report.failures[0].path, framework="numpy")) == ((1, 101),)
