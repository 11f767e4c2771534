"""merge_states with outputs that are one of its input states."""

import merges
import numpy as np
import pytest

import attncheck

CONTRACT = attncheck.contract(merges.CONTRACT, supports={"out_state": True, "states": {"min": 2, "max": 4}})


def check(kernel, **options):
    options = {"cases": 16, "contract": CONTRACT, "framework": "numpy", **options}
    return attncheck.check("merge_states", kernel, **options)


def into_its_inputs(inputs, params):
    merged = merges.bare({name: np.asarray(tensor) for name, tensor in inputs.items()}, params)
    for name, value in merged.items():
        np.asarray(inputs[name + "s"])[params["out_state"]] = value


def only_out(inputs, params):
    return merges.bare(inputs, params)["out"]


@pytest.mark.parametrize("kernel", [merges.right, merges.bare, into_its_inputs, only_out])
def test_a_right_kernel_passes(kernel):
    assert check(kernel).passed


def test_torch_tensors_share_their_storage():
    def kernel(inputs, params, outputs):
        for name, output in outputs.items():
            state = inputs[name + "s"][params["out_state"]]
            assert (output.data_ptr(), output.stride()) == (state.data_ptr(), state.stride())
            assert output.untyped_storage().data_ptr() == state.untyped_storage().data_ptr()
        into_its_inputs(inputs, params)

    assert check(kernel, framework="torch").passed


def test_a_write_to_another_state_fails():
    def kernel(inputs, params):
        into_its_inputs(inputs, params)
        inputs["lses"][params["out_state"] - 1] = 1

    failure = check(kernel, cases=1).failures[0]
    assert failure.kind == "memory" and "wrote to its input lses[" in failure.diagnosis


def test_an_lse_that_is_written_too_early_fails_only_in_place_and_replays():
    def kernel(inputs, params, outputs):
        outputs["lse"][...] = merges.bare(inputs, params)["lse"]
        outputs["out"][...] = merges.bare(inputs, params)["out"]

    assert check(kernel, contract=merges.CONTRACT).passed
    either = attncheck.contract(CONTRACT, supports={"out_state": "any"})
    failure = check(kernel, contract=either, settings={"out_state": 1}, cases=2).failures[0]
    assert failure.cause == "aliasing"
    assert "out_state" in attncheck.load(failure.path).params
    assert attncheck.replay(failure.path, kernel, framework="numpy").counts["fail"] == 1
    assert attncheck.replay(failure.path, merges.bare, framework="numpy").passed
