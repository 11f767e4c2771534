"""`compress_kv` and `topk` with `expand`, as PyTorch code usually computes them."""

import pytest
import torch

import attncheck

TOKENS, WIDTH, RATIO = 256, 128, 16


def compression():
    torch.manual_seed(0)
    inputs = {name: torch.randn(TOKENS, WIDTH).bfloat16() for name in ("x", "scores")}
    inputs["state_cache"] = torch.zeros(1, TOKENS, 2 * WIDTH)
    inputs |= {"cu_seqlens_q": torch.tensor([0, TOKENS]), "seq_lens": torch.tensor([TOKENS])}
    return inputs | {"block_table": torch.tensor([[0]])}


def judge(inputs, entries, **arithmetic):
    out = torch.zeros(TOKENS, WIDTH, dtype=torch.bfloat16)
    out[RATIO - 1 :: RATIO] = entries
    outputs = {"out": out, "state_cache": torch.cat([inputs["x"], inputs["scores"]], 1)[None].float()}
    contract = {"arithmetic": arithmetic}
    attncheck.assert_correct("compress_kv", inputs, {"ratio": RATIO}, outputs, contract=contract)


def pooled(inputs, dtype):
    x, scores = (inputs[name].view(-1, RATIO, WIDTH) for name in ("x", "scores"))
    return (scores.float().softmax(1).to(dtype) * x).sum(1)


def test_weights_in_bf16_are_named_and_can_be_declared():
    inputs = compression()
    with pytest.raises(AssertionError, match="the softmax's weights are rounded to"):
        judge(inputs, pooled(inputs, torch.bfloat16))
    judge(inputs, pooled(inputs, torch.bfloat16), weights="bf16")


def test_a_small_error_is_not_taken_for_rounded_weights():
    inputs = compression()
    with pytest.raises(AssertionError) as failure:
        judge(inputs, pooled(inputs, torch.float32) * (1 + 0.004 * torch.randn(WIDTH).sign()))
    assert "weights" not in str(failure.value)


def test_a_store_that_truncates_must_be_declared():
    inputs = compression()
    exact = pooled(inputs, torch.float32)
    judge(inputs, exact)
    cut = (exact.view(torch.int32) & -65536).view(torch.float32)
    with pytest.raises(AssertionError):
        judge(inputs, cut)
    judge(inputs, cut, truncated=["out"])


@pytest.mark.parametrize("place", ["next", "fixed"])
def test_the_open_group_stands_where_the_contract_says(place):
    inputs = {"logits": torch.ones(1, 1), "lengths": torch.tensor([1]), "positions": torch.tensor([2])}
    rows = {"next": [0, 1, 2, -1, -1], "fixed": [0, 1, -1, -1, 2]}

    def judge_row(row):
        outputs, contract = {"indices": torch.tensor([row])}, {"conventions": {"open_group": place}}
        attncheck.assert_correct("topk", inputs, {"k": 2, "expand": 2}, outputs, contract=contract)

    judge_row(rows.pop(place))
    ((other, row),) = rows.items()
    with pytest.raises(
        AssertionError, match="starts at column k" if other == "fixed" else "follows the last"
    ):
        judge_row(row)
    with pytest.raises(AssertionError):
        judge_row([0, 1, 2, -1, 2])
