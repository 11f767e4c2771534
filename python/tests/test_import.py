"""`attncheck import` on FlashInfer's dumps. ci/engines also imports some that FlashInfer itself wrote."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from dumps import (
    DECODE,
    DIM,
    HEADS,
    KV_HEADS,
    LENGTHS,
    MLA,
    PAGE,
    PAGED,
    PAGES,
    RAGGED,
    Dump,
    attend,
    ints,
    keys_in,
    normal,
    tables,
)

import attncheck
from attncheck._native import home

PROGRAM = home() / "bin" / "attncheck"


def run(*arguments):
    return subprocess.run([PROGRAM, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def imported(status):
    done = run("import", "dump", "-o", "cases")
    assert done.returncode == status, done.stdout
    return done.stdout


def case_of(call, suffix=".safetensors"):
    return Path("cases", call.name + suffix)


def expect_all_to_pass(count):
    assert f"wrote {count} case" in imported(0)
    judged = run("judge", "cases")
    assert judged.returncode == 0, judged.stdout


@pytest.fixture
def dump():
    return Dump()


@pytest.fixture
def planned(dump):
    dump.init()
    dump.plan_decode()
    return dump


def test_a_decode_passes_and_keeps_only_the_pages_in_use(planned):
    cache = normal(PAGES, 2, PAGE, KV_HEADS, DIM)
    call = planned.run_decode(cache=cache)
    planned.call("rmsnorm", normal(2, 8))
    assert "passed over 1 call of rmsnorm" in imported(0)
    assert run("judge", "cases").returncode == 0
    case = attncheck.load(case_of(call), framework="numpy")
    assert np.array_equal(case.inputs["v_cache"], cache[[4, 9, 17, 31], 1])
    assert case.inputs["kv_indices"].tolist() == [3, 0, 2, 1, 0]
    assert case.contract["conventions"]["lse_base"] == "2"


def test_one_spoiled_element_fails_in_any_layer(planned):
    planned.run_decode()
    planned.run_decode(spoiled=True)
    imported(0)
    judged = run("judge", "cases")
    assert judged.returncode == 1 and "out[1,2,3]" in judged.stdout and "1 passed, 1 failed" in judged.stdout


def test_arguments_may_be_positional_named_or_left_out(dump):
    dump.init()
    dump.plan_decode("NONE", 5, 1.5, sm_scale=0.4, disable_split_kv=True, window_right=0, unknown=None)
    meaning = {"scale": 0.4, "window": 5, "softcap": 1.5}
    dump.run_decode(meaning=meaning, future=3)
    dump.run_decode(meaning={**meaning, "scale": 0.2}, k_scale=0.5)
    dump.run_decode(meaning={**meaning, "scale": 0.2}, k_scale=np.array([0.5], np.float32))
    expect_all_to_pass(3)


def test_each_run_gets_its_own_wrappers_latest_plan(dump):
    for wrapper in (1, 2):
        dump.init(wrapper=wrapper)
    dump.plan_decode(wrapper=1)
    dump.plan_decode(wrapper=2, lengths=(9, 5))
    dump.run_decode(wrapper=1)
    dump.plan_decode(wrapper=1, lengths=(12, 8))
    dump.run_decode(wrapper=2, lengths=(9, 5))
    dump.run_decode(wrapper=1, lengths=(12, 8))
    expect_all_to_pass(3)


def test_prefill_in_both_forms_and_layouts(dump):
    q, k, v = normal(5, HEADS, DIM), normal(PAGES, PAGE, KV_HEADS, DIM), normal(PAGES, PAGE, KV_HEADS, DIM)
    out, lse = attend(q, (3, 2), keys_in(k), keys_in(v), causal=True)
    dump.init(PAGED, "HND")
    dump.call(f"{PAGED}.plan", ints(0, 3, 5), *tables(), HEADS, KV_HEADS, DIM, PAGE, True)
    pair, natural = (k.swapaxes(1, 2), v.swapaxes(1, 2)), (lse * np.log(2)).astype(np.float32).T
    dump.call(f"{PAGED}.run", q, pair, result=(out, natural), lse_base="ln", lse_layout="HN")
    mask = np.concatenate([np.tri(n, m, m - n, bool).ravel() for n, m in zip((3, 2), LENGTHS, strict=True)])
    dump.call(f"{PAGED}.plan", ints(0, 3, 5), *tables(), HEADS, KV_HEADS, DIM, PAGE, custom_mask=mask)
    dump.call(f"{PAGED}.run", q, pair, result=out)

    dump.init(RAGGED, kv_layout="HND")
    dump.call(f"{RAGGED}.plan", ints(0, 3, 5), ints(0, 10, 17), HEADS, KV_HEADS, DIM, causal=True)
    rows = (np.concatenate(keys_in(x)).swapaxes(0, 1) for x in (k, v))
    dump.call(f"{RAGGED}.run", q, *rows, result=(out, lse))
    expect_all_to_pass(3)


def test_mla_with_its_tables_as_tensors_or_as_text(dump):
    q, cache = normal(3, HEADS, 24), normal(PAGES, PAGE, 24)
    keys = keys_in(cache[:, :, None])
    result = attend(q, (2, 1), keys, [k[..., :16] for k in keys], scale=0.3, causal=True)
    options = {"head_dim_ckv": 16, "head_dim_kpe": 8, "causal": True, "sm_scale": 0.3}
    dump.init(MLA)
    dump.call(f"{MLA}.plan", ints(0, 2, 3), *tables()[:2], ints(*LENGTHS), **options)
    dump.call(f"{MLA}.run", q[..., :16], q[..., 16:], cache[..., :16], cache[..., 16:], result=result)
    text = (
        "MLAPlanMetadata(qo_indptr=None, cum_seq_lens_q=tensor([0, 2, 3], device='cuda:0'), "
        "block_tables=tensor([[31,  4, 17],\n        [ 9,  4, -1]]), seq_lens=tensor([10,  7]), max_q_len=2)"
    )
    for printed in (text, text[:-20], text.replace(" 4, 17", "..., 17")):
        dump.call(f"{MLA}.plan", metadata={"type": "MLAPlanMetadata", "repr": printed}, **options)
        dump.call(f"{MLA}.run", query=q, kv_cache=cache, result=result)
    listing = imported(3)
    assert "wrote 2 cases" in listing and listing.count("pass its tables as arguments of their own") == 2
    assert run("judge", "cases").returncode == 0


def test_functions_without_a_plan(dump):
    q, k, v = normal(5, HEADS, DIM), normal(9, KV_HEADS, DIM), normal(9, KV_HEADS, DIM)
    out, lse = attend(q, (5,), [k], [v], causal=True)
    dump.call("single_prefill_with_kv_cache", q, k, v, True, result=(out, lse))
    dump.call(
        "single_decode_with_kv_cache",
        q[4],
        k.swapaxes(0, 1),
        v.swapaxes(0, 1),
        "HND",
        result=(out[4], lse[4]),
    )

    cache, latents = normal(PAGES, 2, PAGE, KV_HEADS, DIM), normal(PAGES, PAGE, 1, DIM)
    paging = ints([31, 4, 17], [9, 4, -1]), np.array(LENGTHS, np.uint32), 0.3
    paged, keys = (
        (cache.swapaxes(2, 3), np.zeros(8, np.int8), *paging),
        [keys_in(cache[:, i]) for i in (0, 1)],
    )
    result = attend(q[:4], (2, 2), *keys, scale=0.3, causal=True)
    dump.call("trtllm_batch_decode_with_kv_cache", q[:4], *paged, q_len_per_req=2, result=result)
    result = attend(q, (3, 2), *keys, scale=0.3, causal=True, window=4)
    dump.call(
        "trtllm_batch_context_with_kv_cache",
        q,
        *paged,
        cum_seq_lens_q=ints(0, 3, 5),
        window_left=4,
        result=result,
    )
    out, _ = attend(q[:4], (2, 2), keys_in(latents), keys_in(latents[..., :8]), scale=0.3, causal=True)
    arguments = q[:4].reshape(2, 2, HEADS, DIM), latents.swapaxes(1, 2), None, 8, *paging
    dump.call("trtllm_batch_decode_with_kv_cache_mla", *arguments, result=out.reshape(2, 2, HEADS, 8))
    expect_all_to_pass(5)


def _after_plan(*args, **kwargs):
    return lambda dump: (dump.plan_decode(*args, **kwargs), dump.run_decode())[1]


NOT_CONVERTED = {
    "no rotary step": _after_plan("ROPE_LLAMA"),
    "window_right is 2, which may change the result": _after_plan(window_right=2),
    "new_option is true": _after_plan(new_option=True),
    "seq_lens disagrees": _after_plan(seq_lens=ints(10, 8)),
    "q has 2 rows, but its plan or its tables have 4": _after_plan(q_len_per_req=2),
    "of its plan(): the call did not return": _after_plan(record={"execution_status": "inputs_saved"}),
    "future is 4": lambda dump: dump.run_decode(future=4),
    "kv_cache_sf is a tensor": lambda dump: dump.run_decode(kv_cache_sf=normal(2)),
    "extra argument 3 is 1.5": lambda dump: dump.run_decode(1.5),
    "only one number is converted": lambda dump: dump.run_decode(k_scale=normal(2)),
    "no plan() of its wrapper": lambda dump: dump.run_decode(wrapper=2),
    "fast_decode_plan() is not dumped": lambda dump: (dump.init(), dump.run_decode())[1],
    "CUDA graph": lambda dump: dump.run_decode(record={"graph_capture": True}),
    "did not return": lambda dump: dump.run_decode(record={"execution_status": "inputs_saved"}),
    "FLASHINFER_DUMP_SAFETENSORS=1": lambda dump: dump.run_decode(record={"tensor_format": "torch"}),
    "does not know this function": lambda dump: dump.call("xqa_batch_decode_with_kv_cache"),
    "names page 31, but the cache has 20": lambda dump: dump.call(
        f"{DECODE}.run", normal(2, HEADS, DIM), normal(20, 2, PAGE, KV_HEADS, DIM)
    ),
    "page_size is 4 and not 8": lambda dump: dump.call(
        f"{DECODE}.run", normal(2, HEADS, DIM), normal(PAGES, 2, 8, KV_HEADS, DIM)
    ),
    "not a valid case": lambda dump: dump.run_decode(
        cache=np.full((PAGES, 2, PAGE, KV_HEADS, DIM), np.nan, np.float16)
    ),
}


@pytest.mark.parametrize("reason", NOT_CONVERTED)
def test_what_is_not_converted_is_listed_with_its_reason(planned, reason):
    good, other = planned.run_decode(), NOT_CONVERTED[reason](planned)
    lines = imported(3).splitlines()
    assert lines[0] == f"not converted  {other.name}" and reason in lines[1]
    assert list(Path("cases").iterdir()) == [case_of(good)]


def _run_again(dump, **kwargs):
    cache = normal(PAGES, 2, PAGE, KV_HEADS, DIM)
    dump.run_decode(cache=cache)
    return dump.run_decode(cache=cache, **kwargs)


def _run_after_lost_plan(dump, **kwargs):
    shutil.rmtree(dump.plan_decode())
    call = dump.run_decode(**kwargs)
    dump.plan_decode()
    return call


def _run_after_removed_last_plan(dump, **kwargs):
    plan = dump.plan_decode()
    (dump.folder / "session.jsonl").write_text(f'{{"cut\n{json.dumps({"dump_dir": str(plan)})}\n')
    shutil.rmtree(plan)
    return dump.run_decode(**kwargs)


def _run_on_wrapper(**init):
    def make(dump, **kwargs):
        if init:
            dump.init(wrapper=2, **init)
        dump.plan_decode(wrapper=2)
        return dump.run_decode(wrapper=2, **kwargs)

    return make


DOUBTS = {
    "as forward() calls it": lambda dump, **kw: dump.run_decode(
        q_scale=None, k_scale=None, v_scale=None, **kw
    ),
    "run twice under one plan": _run_again,
    "a later plan() may be missing": _run_after_lost_plan,
    "plan() may be missing from the dump": _run_after_removed_last_plan,
    "wrapper for CUDA graphs": _run_on_wrapper(use_cuda_graph=True),
    "the backend 'cudnn'": _run_on_wrapper(backend="cudnn"),
    "lacks the wrapper's __init__": _run_on_wrapper(),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_call_that_may_have_had_other_arguments_raises_no_alarm(planned, doubt):
    planned.run_decode()
    call = DOUBTS[doubt](planned, lengths=(11, 8))
    assert doubt in imported(3)
    judged = run("judge", "cases")
    assert judged.returncode == 3 and f"unsure  {case_of(call, '.unsure')}" in judged.stdout
    assert run("judge", case_of(call, ".unsure")).returncode == 1


@pytest.mark.parametrize("doubt", DOUBTS)
def test_such_a_call_is_converted_if_its_output_fits_the_dump(planned, doubt):
    call = DOUBTS[doubt](planned)
    imported(0)
    assert run("judge", case_of(call)).returncode == 0


def _cut(name, size):
    return lambda call: os.truncate(call / name, size if size >= 0 else (call / name).stat().st_size + size)


def _replace(name, make):
    return lambda call: ((call / name).unlink(), make(call / name))


def _edit_record(**fields):
    def edit(call):
        record = json.loads((call / "metadata.jsonl").read_text().splitlines()[-1])
        (call / "metadata.jsonl").write_text(json.dumps(record | fields))

    return edit


DAMAGE = {
    "inputs.safetensors: tensor 'arg_2': truncated": _cut("inputs.safetensors", -100),
    "outputs.safetensors: truncated": _cut("outputs.safetensors", 5),
    "stray bytes": _cut("inputs.safetensors", 1 << 36),
    "metadata.jsonl is not valid JSON": _cut("metadata.jsonl", -40),
    "metadata.jsonl is empty": _cut("metadata.jsonl", 0),
    "past the limit of 4 MiB": _cut("metadata.jsonl", 1 << 36),
    "outputs.safetensors is missing": lambda call: (call / "outputs.safetensors").unlink(),
    "leads outside": _replace("inputs.safetensors", lambda path: path.symlink_to(Path("other").absolute())),
    "not a regular file": _replace("metadata.jsonl", os.mkfifo),
    "Git LFS pointer": _replace(
        "inputs.safetensors", lambda path: path.write_text("version https://git-lfs/v1")
    ),
    "not a signature: (\\x1b[2J": _edit_record(function_signature="(\x1b[2J"),
    "'arg_x' in its record names no argument": _edit_record(input_metadata={"arg_x": 1}),
    "self_id is": _edit_record(self_id="one"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_the_other_calls_are_converted(planned, cause):
    damaged, good = planned.run_decode(), planned.run_decode()
    shutil.copy(damaged / "inputs.safetensors", "other")
    DAMAGE[cause](damaged)
    listing = imported(2)
    assert f"attncheck: {damaged.name}" in listing and cause in listing
    assert list(Path("cases").iterdir()) == [case_of(good)]


def test_the_runs_of_a_damaged_plan_are_not_judged_by_an_older_one(planned):
    planned.run_decode()
    _cut("metadata.jsonl", -40)(planned.plan_decode(lengths=(11, 8)))
    planned.run_decode(lengths=(11, 8))
    assert "a later plan() may be missing" in imported(2)
    assert run("judge", "cases").returncode == 3


def test_a_folder_without_attention_is_no_success(dump):
    assert "No such file" in imported(2)
    dump.folder.mkdir()
    assert "holds neither" in imported(2)
    dump.call("rmsnorm", normal(2, 8))
    assert "no call of attention" in imported(3)


def test_importing_again_replaces_only_what_import_wrote(planned):
    first, second = case_of(planned.run_decode()), case_of(planned.run_decode())
    imported(0)
    before = second.read_bytes()
    imported(0)
    assert sorted(Path("cases").iterdir()) == [first, second] and second.read_bytes() == before

    case = attncheck.load(first, framework="numpy")
    with pytest.raises(ValueError, match="recorded output"):
        attncheck.save(first, **vars(case))
    for path in (first, second):
        path.unlink()
    attncheck.save(first, **vars(case))
    mine = first.read_bytes()
    assert "would overwrite" in imported(2)
    assert first.read_bytes() == mine and second.read_bytes() == before


def test_import_keeps_a_file_that_is_not_a_case(planned):
    path = case_of(planned.run_decode())
    path.parent.mkdir()
    path.write_text("notes")
    assert "which is not a case" in imported(2) and path.read_text() == "notes"


def test_importing_again_leaves_no_outdated_case_of_a_call(planned):
    call = DOUBTS["as forward() calls it"](planned)
    outputs = call / "outputs.safetensors"
    right = outputs.read_bytes()
    imported(0)
    outputs.write_bytes(right[:-2] + np.float16(9).tobytes())
    imported(3)
    assert list(Path("cases").iterdir()) == [case_of(call, ".unsure")]
    outputs.write_bytes(right)
    imported(0)
    assert list(Path("cases").iterdir()) == [case_of(call)]
    case_of(call, ".unsure").write_text("notes")
    imported(0)
    assert case_of(call, ".unsure").read_text() == "notes"


def test_a_huge_index_is_not_read(planned):
    planned.run_decode()
    with open(planned.folder / "session.jsonl", "wb") as index:
        index.truncate(1 << 36)
    expect_all_to_pass(1)


def test_a_cache_is_not_read_beyond_the_pages_in_use(planned):
    """The cache takes 64 GiB, nearly all of it a hole in the file."""
    call, pages = planned.run_decode(), 1 << 27
    data = (call / "inputs.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, page_bytes = json.loads(data[8:end]), 2 * PAGE * KV_HEADS * DIM * 2
    header["arg_2"]["shape"][0] = pages
    header["arg_2"]["data_offsets"][1] += (pages - PAGES) * page_bytes
    text = json.dumps(header).encode()
    with open(call / "inputs.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data[end:])
        file.truncate(file.tell() + (pages - PAGES) * page_bytes)
    expect_all_to_pass(1)
    assert case_of(call).stat().st_size < 10_000
