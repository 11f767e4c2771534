import copy
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import attncheck

SDPA = torch.nn.functional.scaled_dot_product_attention


def sdpa_inputs(q, k, v, is_causal=False, scale=None):
    rows = {name: x[0].transpose(0, 1) for name, x in zip("qkv", (q, k, v), strict=True)}
    return {**rows, "cu_seqlens_q": [0, q.shape[2]], "cu_seqlens_k": [0, k.shape[2]]}, {"causal": is_causal}


def sdpa_outputs(result, *args, **kwargs):
    return result[0].transpose(0, 1)


def record_sdpa(**options):
    return attncheck.record("attention", sdpa_inputs, sdpa_outputs, **options)


def qkv():
    return torch.randn(3, 1, 2, 5, 8).unbind()


def expect_right(path):
    case = attncheck.load(path)
    attncheck.assert_correct(case.op, case.inputs, case.params, case.actual, contract=case.contract)
    return case


def test_it_saves_the_first_calls_and_then_steps_aside(command):
    recorder, mapped = record_sdpa(limit=2, skip=1, every=2), []
    attend = recorder(SDPA)
    calls = [qkv() for _ in range(6)]
    for arguments in calls:
        assert torch.equal(attend(*arguments, is_causal=True), SDPA(*arguments, is_causal=True))
    assert recorder.done and sorted(recorder.paths) == sorted(Path("recorded").absolute().iterdir())
    for path, index in zip(recorder.paths, (1, 3), strict=True):
        assert f"call{index + 1:04d}" in path.name
        assert torch.equal(attncheck.load(path).inputs["q"], calls[index][0][0].transpose(0, 1))
    assert command("judge", "recorded").returncode == 0

    finished = attncheck.record("attention", mapped.append, limit=0)
    assert finished(abs)(-1) == 1 and not mapped


def test_it_saves_only_the_calls_that_fail(command, caplog):
    recorder = record_sdpa(only_failures=True, limit=1)
    attend = recorder(SDPA)
    for scale in (None, None, 0.5, 0.5):
        attend(*qkv(), scale=scale)
    assert recorder.counts == {"pass": 2, "fail": 1} and "call0003" in recorder.paths[0].name
    assert "call0003 failed" in caplog.text and str(recorder.paths[0]) in caplog.text
    judged = command("judge", "recorded")
    assert judged.returncode == 1 and "FAIL" in judged.stdout


@pytest.mark.parametrize("only_failures", [False, True])
def test_a_function_with_sdpas_signature_needs_no_mapping(command, only_failures):
    def attend(query, key, value, **options):
        return query.copy_(SDPA(query, key, value, **options) * (1.1 if options.get("scale") else 1))

    recorder = attncheck.record("sdpa", only_failures=only_failures)
    for options in ({"is_causal": True}, {"attn_mask": torch.randn(3, 1, 5, 7)}, {"scale": 0.3}):
        k, v = torch.randn(2, 3, 2, 7, 8)
        recorder(attend)(torch.randn(3, 4, 5, 8), k, value=v, enable_gqa=True, **options)
    assert not recorder.errors and len(recorder.paths) == (1 if only_failures else 3)
    judged = command("judge", "recorded").stdout
    assert judged.count("FAIL") == 1 and (only_failures or "2 passed" in judged)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_function_is_judged_on_what_autocast_gave_it(dtype):
    recorder = attncheck.record("sdpa", only_failures=True)
    q, k, v = torch.randn(3, 2, 4, 30, 16).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        recorder(SDPA)(q, k, v.bfloat16(), attn_mask=50 + torch.randn(30, 30), scale=0.3)
    assert not recorder.errors and recorder.counts == {"pass": 1}


def test_inputs_are_copied_before_the_call_overwrites_them():
    recorder = record_sdpa()
    q, k, v = qkv()
    assert recorder(lambda q, k, v: q.copy_(SDPA(q, k, v)))(q, k, v) is q
    expect_right(recorder.paths[0])


def test_a_call_that_raises_is_saved_for_replay_and_still_raises():
    def broken(q, k, v):
        raise KeyError("the kernel's own")

    recorder = record_sdpa(only_failures=True)
    with pytest.raises(KeyError, match="own"):
        recorder(broken)(*qkv())
    assert recorder.counts == {"raised": 1} and not attncheck.load(recorder.paths[0]).actual


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("only_failures", [False, True])
@pytest.mark.parametrize(
    "arguments, cause",
    [
        (("attention", lambda *qkv: 1 / 0), "ZeroDivisionError"),
        (("attention", lambda *qkv: qkv), "a dict of inputs"),
        (("attention", sdpa_inputs), "out has shape"),
        (("atention", sdpa_inputs, sdpa_outputs), "did you mean 'attention'"),
    ],
)
def test_its_own_trouble_is_reported_and_leaves_the_model_alone(caplog, arguments, cause, only_failures):
    recorder = attncheck.record(*arguments, only_failures=only_failures)
    attend, tensors = recorder(SDPA), qkv()
    for _ in range(12):
        assert torch.equal(attend(*tensors), SDPA(*tensors))
    assert len(recorder.errors) == 10 and cause in recorder.errors[0] and cause in caplog.text
    assert "recording has stopped" in caplog.text and not recorder.paths and not recorder.counts


def test_a_file_that_cannot_be_written_does_not_use_up_the_limit():
    Path("recorded").touch()
    recorder = record_sdpa(limit=1)
    attend = recorder(SDPA)
    attend(*qkv())
    Path("recorded").unlink()
    attend(*qkv())
    assert "cannot write" in recorder.errors[0] and len(recorder.paths) == 1


def test_a_call_in_a_cuda_graph_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    recorder = record_sdpa()
    recorder(SDPA)(*qkv())
    assert recorder.counts == {"captured": 1} and not recorder.paths and "CUDA graph" in caplog.text


def test_methods_gradients_and_copies_of_the_model_keep_working():
    recorder = attncheck.record("attention", lambda self, *qkv: sdpa_inputs(*qkv), sdpa_outputs)

    class Layer(torch.nn.Module):
        @recorder
        def forward(self, q, k, v):
            return SDPA(q, k, v)

    layer, (q, k, v) = Layer(), qkv()
    layer.attend = recorder(layer.forward)
    q, state = q.clone().requires_grad_(), torch.get_rng_state()
    copy.deepcopy(layer)(q, k, v).sum().backward()
    assert q.grad is not None and torch.equal(state, torch.get_rng_state())
    expect_right(recorder.paths[0])


def _merge(inputs, params):
    return {"out": inputs["outs"][0], "lse": inputs["lses"][0]}


def _call_often(merge):
    for _ in range(10):
        merge({"outs": np.ones((1, 2, 2, 8), np.float32), "lses": np.ones((1, 2, 2), np.float32)}, {})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_share_the_limit_and_processes_share_the_folder():
    recorder = attncheck.record("merge_states", limit=7)
    merge = recorder(_merge)
    processes = [
        multiprocessing.get_context("fork").Process(target=_call_often, args=[merge]) for _ in range(2)
    ]
    workers = [*processes, *(threading.Thread(target=_call_often, args=[merge]) for _ in range(4))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(recorder.paths) == 7 and not recorder.errors
    _call_often(attncheck.record("merge_states", limit=7)(_merge))
    assert len(list(Path("recorded").iterdir())) == 4 * 7


@pytest.mark.parametrize(
    "op",
    [
        *("attention", "cascade_attention", "dcp_attention", "mla_decode", "mla_prefill", "sparse_mla"),
        *("block_scores", "compress_kv"),
        *("index_logits", "write_kv_cache", "write_mla_cache", "write_index_cache", "move_kv"),
    ],
)
def test_generated_cases_keep_their_verdict_when_their_caches_are_cut_down(op):
    recorder = attncheck.record(op, only_failures=True)
    report = attncheck.check(op, recorder(attncheck.backend("emu-cuda", op)), cases=8)
    assert not report.failures and not recorder.errors and not recorder.paths
    assert recorder.counts["pass"] >= report.counts["pass"] > 0


def test_only_the_pages_in_use_are_saved():
    cache = torch.randn(100, 4, 1, 8)
    inputs = {"q": torch.randn(2, 1, 8), "k_cache": cache, "v_cache": -cache, "cu_seqlens_q": [0, 1, 2]}
    inputs |= {"block_table": torch.tensor([[70, 3, 55], [9, 1000, -1]]), "seq_lens": [5, 4]}
    recorder = attncheck.record("attention")
    recorder(lambda inputs, params: attncheck.reference("attention", inputs)["out"].float())(inputs, {})
    assert torch.equal(expect_right(recorder.paths[0]).inputs["k_cache"], cache[[3, 9, 70]])

    inputs["seq_lens"] = [5, 5]
    recorder(lambda inputs, params: None)(inputs, {})
    assert "names page 1000, but k_cache has 100 pages" in recorder.errors[0]


def test_each_cache_of_sparse_mla_keeps_its_own_listed_pages():
    first, second = torch.randn(9, 4, 8), torch.randn(20, 2, 8)
    inputs = {"q": torch.randn(1, 1, 8), "kv_cache": first, "indices": [[21, -1]], "extra_cache": second}
    inputs |= {"extra_indices": [[30, 5, 12]], "extra_length": [2]}
    recorder = attncheck.record("sparse_mla")
    kernel = recorder(lambda inputs, params: attncheck.reference("sparse_mla", inputs, params)["out"].float())
    kernel(inputs, {"scale": 0.3, "latent_dim": 8})
    saved = expect_right(recorder.paths[0]).inputs
    assert torch.equal(saved["kv_cache"], first[[5]]) and torch.equal(saved["extra_cache"], second[[2, 15]])


@pytest.mark.parametrize("form", [{"kv_format": "token"}, {"layout": "shuffled"}])
def test_a_write_to_a_cache_with_scales_or_stripes_keeps_its_page(form):
    rows = np.ones((1, 1, 8), np.float16)
    if "layout" in form:
        caches = {name: np.zeros((9, 1, 1, 8, 8), np.float16) for name in ("k_cache", "v_cache")}
    else:
        caches = {name: np.zeros((9, 8, 1, 8), np.int8) for name in ("k_cache", "v_cache")}
        caches |= {name: np.zeros((9, 8, 1), np.float32) for name in ("k_scale_cache", "v_scale_cache")}

    def write(inputs, params, outputs):
        for name, cache in attncheck.reference("write_kv_cache", inputs, params).items():
            outputs[name][...] = cache

    recorder = attncheck.record("write_kv_cache", only_failures=False)
    recorder(write)({"k": rows, "v": rows, "slot_mapping": np.array([43]), **caches}, form, caches)
    case = expect_right(recorder.paths[0])
    assert all(len(case.inputs[name]) == 1 for name in caches) and case.inputs["slot_mapping"][0] == 3


@pytest.mark.parametrize("strays", [False, True])
def test_a_cache_write_keeps_the_pages_that_it_should_not_have_changed(strays):
    def write(inputs, params, outputs):
        outputs["kv_cache"][20, 1] = np.concatenate([inputs["latent"][0], inputs["k_rope"][0]])
        outputs["kv_cache"][77, 0, 0] += strays

    cache, row = np.zeros((100, 4, 16), np.float16), np.ones((1, 8), np.float16)
    recorder = attncheck.record("write_mla_cache", only_failures=strays)
    inputs = {"latent": row, "k_rope": -row, "slot_mapping": [81], "kv_cache": cache}
    recorder(write)(inputs, {}, {"kv_cache": cache})
    case = attncheck.load(recorder.paths[0]) if strays else expect_right(recorder.paths[0])
    assert len(case.inputs["kv_cache"]) == 1 + strays and not case.inputs["kv_cache"].any()
    assert recorder.counts["fail"] == strays
