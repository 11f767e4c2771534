import gc
import subprocess
import sys
from pathlib import Path

import merges
import numpy as np
import pytest
import torch

import attncheck
from attncheck import _tensors


def check(kernel, **options):
    options = {"cases": 16, "contract": merges.CONTRACT, "framework": "numpy", **options}
    return attncheck.check("merge_states", kernel, **options)


@pytest.mark.parametrize("kernel", [merges.right, merges.bare, lambda i, p: merges.bare(i, p)["out"]])
def test_a_right_kernel_passes_and_leaves_no_files(kernel):
    report = check(kernel, cases=40)
    assert report.passed and report.counts["pass"] == 40, report
    assert all(report.coverage[feature] for feature in ("strided", "far_offsets", "poison=nan"))
    assert not list(Path().iterdir())


def test_a_failure_is_diagnosed_in_check_replay_and_assert_correct():
    def halved(inputs, params):
        outputs = merges.bare(inputs, params)
        return {**outputs, "out": outputs["out"] / 2}

    options = {"contract": merges.CONTRACT, "framework": "numpy"}
    (failure,) = attncheck.check("merge_states", halved, cases=1, **options).failures
    assert failure.cause == "output-scale" and "the output matches 0.5 times it" in failure.diagnosis
    (again,) = attncheck.replay(failure.path, halved, **options).failures
    fits = "one case is too little to be sure, but this fits: the output is off by one factor"
    assert not again.cause and fits in again.diagnosis
    case = attncheck.load(failure.path)
    with pytest.raises(AssertionError, match=f"unsure  {fits}"):
        attncheck.assert_correct("merge_states", case.inputs, {}, case.actual)


def test_a_failure_is_shrunk_saved_and_replayed():
    report = check(merges.wrong)
    failure = report.failures[0]
    assert not report and failure.kind == "wrong" and failure.diagnosis.startswith("out[2,0,")
    assert attncheck.load(failure.path).inputs["outs"].shape == (1, 3, 1, 8)
    assert "merges.py:wrong" in str(report)
    (again,) = attncheck.replay(failure.path, merges.wrong).failures
    assert (again.kind, again.case, again.path) == (failure.kind, failure.case, failure.path)
    assert failure.diagnosis.splitlines()[0] == again.diagnosis.splitlines()[0]
    assert (failure.cause, again.cause) == ("constant-offset", "")  # a pattern needs several failures
    assert attncheck.replay(failure.path, merges.right).passed


def test_an_exception_is_a_failure_that_names_its_line():
    failure = check(merges.raises).failures[0]
    assert failure.kind == "error" and "3 tokens" in failure.case
    assert failure.diagnosis.startswith("KeyError: 'planted' (merges.py, line ")


def test_the_words_of_an_exception_name_no_cause():
    def refuses(inputs, params):
        raise ValueError("width is out of bounds: an illegal memory access, signal 11")

    (failure,) = check(refuses, cases=1).failures
    assert (failure.kind, failure.cause) == ("error", "")


def test_a_message_that_is_not_unicode_fails_only_its_case():
    def refuses(inputs, params):
        raise RuntimeError("cannot open caf\udce9.cu")

    (failure,) = check(refuses, cases=1).failures
    assert r"caf\udce9.cu" in failure.diagnosis


def test_unsupported_is_counted_and_is_no_pass():
    def declines(inputs, params):
        raise attncheck.Unsupported("not today")

    report = check(declines)
    assert report.counts == {"pass": 0, "fail": 0, "weak": 0, "skip": 16}
    assert not report.passed and "16: not today" in str(report)


def overrun(inputs, params, outputs):
    merges.right(inputs, params, outputs)
    row = outputs["out"][-1, -1]
    np.lib.stride_tricks.as_strided(row, [len(row) + 1])[-1] = 0


def forgets_lse(inputs, params, outputs):
    outputs["out"][...] = merges.bare(inputs, params)["out"]


def writes_input(inputs, params):
    outputs = merges.bare(inputs, params)
    inputs["lses"][0] = 1
    return outputs


@pytest.mark.parametrize(
    ("kernel", "kind", "text"),
    [
        (overrun, "memory", "past the end of out"),
        (writes_input, "memory", "to its input lses"),
        (lambda i, p, o: None, "unwritten", "out[0,0,0]"),
        (forgets_lse, "unwritten", '"omits": ["lse"]'),
        (lambda i, p: None, "error", "'out' is missing"),
        (lambda i, p: {"output": i["outs"][0]}, "error", "'output' is not among"),
        (lambda i, p: (i["outs"][0], i["lses"][0]), "error", "must be a dict"),
        (lambda i, p: i["outs"][0, 0], "error", "has shape [1, 8], but must be [1, 1, 8]"),
        (lambda i, p: i["lses"][0, ..., None].repeat(i["outs"].shape[3], 2).astype("f8"), "error", "is f64"),
    ],
)
def test_faults_are_named(kernel, kind, text):
    failure = check(kernel, cases=1).failures[0]
    assert failure.kind == kind and text in failure.diagnosis


def move(inputs, params):
    sources, targets = (inputs[name][inputs[name] >= 0] for name in ("source_slots", "kept_slots"))
    inputs["cache"][targets] = inputs["cache"][sources]
    return inputs["cache"]


def move_a_copy(inputs, params):
    return move({**inputs, "cache": inputs["cache"].copy()}, params)


def without_result(kernel):
    def run(inputs, params):
        kernel(inputs, params)

    return run


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [
        (move, True),
        (without_result(move), True),
        (lambda i, p, o: move({**i, "cache": o["cache"]}, p), True),
        (move_a_copy, True),
        (without_result(move_a_copy), False),
    ],
)
def test_an_input_is_updated_in_place_or_returned(kernel, passes):
    options = {"contract": {"supports": {"far_offsets": kernel is move}}, "shrink_time": 0}
    report = attncheck.check("move_kv", kernel, cases=6, framework="numpy", **options)
    assert report.passed == passes, report


def test_a_contract_takes_the_frameworks_own_types():
    supports = {"dtype": {torch.float32}, "states": range(1, 3), "heads": np.int64(2)}
    assert attncheck.contract(supports=supports) == {
        "supports": {"dtype": ["f32"], "states": [1, 2], "heads": 2}
    }
    assert check(merges.right, contract={"supports": supports}, cases=2).passed


def test_a_function_with_other_arguments_is_no_kernel():
    with pytest.raises(TypeError, match=r"takes \(q, k, v, scale\)"):
        check(lambda q, k, v, scale: q)


def test_the_case_is_on_disk_when_the_process_dies():
    script = "import attncheck, merges; attncheck.check('merge_states', merges.dies)"
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); "
    assert subprocess.run([sys.executable, "-c", start + script]).returncode < 0
    (path,) = Path("failures/dies").iterdir()
    assert attncheck.load(path).inputs["outs"].shape[1] > 2
    assert attncheck.replay(path, merges.right).passed


def test_an_interrupt_ends_the_run():
    def interrupted(inputs, params):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(interrupted)
    assert not list(Path().iterdir())


def test_a_kernel_may_keep_its_tensors():
    kept = []

    def keeps(inputs, params):
        kept.append((inputs["lses"], inputs["lses"].copy()))
        return merges.bare(inputs, params)

    check(keeps)
    gc.collect()
    assert kept and all(np.array_equal(tensor, copy) for tensor, copy in kept)


def test_shards_add_up():
    names = [
        {f.path.name for f in check(merges.wrong, shard=(i, 3), shrink_time=0).failures} for i in range(3)
    ]
    assert all(names) and sum(map(len, names)) == len(set.union(*names))
    assert set.union(*names) == {f.path.name for f in check(merges.wrong, shrink_time=0).failures}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"settings": {"state": 2}}, "did you mean 'states'"),
        ({"settings": {"dtype": torch.float16}}, "rules that out"),
        ({"contract": "flashinferr"}, "did you mean 'flashinfer'"),
        ({"contract": {"support": {}}}, "did you mean 'supports'"),
        ({"cases": 0}, "cases"),
        ({"seed": -1}, "seed"),
        ({"framework": "jax"}, "'torch' or 'numpy'"),
        ({"device": "cuda"}, "NumPy has only"),
    ],
)
def test_bad_usage_is_a_value_error(options, text):
    with pytest.raises(ValueError, match=text):
        check(merges.right, **options)


@pytest.fixture
def mock_device(monkeypatch):
    """Makes the host a device, so that tensors are staged in memory of their own."""

    class Device(_tensors.Torch):
        lost = False
        error = RuntimeError("an illegal memory access was encountered")

        def __init__(self, device):
            super().__init__(device)
            self.on_host = False

        def synchronize(self):
            if Device.lost:
                raise Device.error

    monkeypatch.setattr(_tensors, "Torch", Device)
    return Device


def on_torch(kernel):
    return lambda i, p, o: kernel(
        {n: t.numpy() for n, t in i.items()}, p, {n: t.numpy() for n, t in o.items()}
    )


def test_a_device_gets_the_same_guards(mock_device):
    options = {"framework": "torch", "size": "quick", "settings": {"far_offsets": False}}
    assert check(on_torch(merges.right), **options).passed
    assert "past the end of out" in check(on_torch(overrun), cases=1, **options).failures[0].diagnosis


def test_a_lost_device_ends_the_run_with_the_case_that_lost_it(mock_device):
    shapes = []

    def faults(inputs, params):
        shapes.append(inputs["outs"].shape)
        mock_device.lost = True
        return inputs["outs"][0]

    report = check(faults, framework="torch", size="quick")
    assert report.counts["fail"] == 1 and "stopped" in str(report)
    assert shapes == [attncheck.load(report.failures[0].path).inputs["outs"].shape]


@pytest.mark.parametrize(("code", "cause"), [(700, "overrun"), (710, "")])
def test_a_devices_error_code_names_an_illegal_address(mock_device, code, cause):
    calls = []

    def faults(inputs, params):
        calls.append(params)
        if len(calls) == 2:  # the first call of shrinking
            mock_device.error = torch.AcceleratorError("an illegal memory access was encountered")
            mock_device.error.error_code = code
            mock_device.lost = True
        raise RuntimeError("a launcher's own words")

    settings = {"far_offsets": False}
    (failure,) = check(faults, framework="torch", size="quick", settings=settings).failures
    assert (failure.kind, failure.cause, len(calls)) == ("error", cause, 2)


def test_a_wrong_answer_among_refusals_is_shrunk_and_shown():
    def kernel(inputs, params, outputs):
        if inputs["outs"].shape[0] != 3:
            raise ValueError(f"cannot take {inputs['outs'].shape}")
        merges.wrong(inputs, params, outputs)

    options = {"contract": merges.CONTRACT, "framework": "numpy", "cases": 80, "shrink_time": 1}
    report = attncheck.check("merge_states", kernel, **options)
    kinds = [failure.kind for failure in report.failures]
    assert kinds.count("error") > 5
    wrong = report.failures[kinds.index("wrong")]
    assert "passes: " in wrong.diagnosis or "when: " in wrong.diagnosis
    assert wrong.cause in ("constant-offset", "")  # the offset is no weight of other keys
    assert "\n  wrong   out[" in str(report)
