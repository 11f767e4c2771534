"""assert_sdpa and assert_flash_attn."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attncheck
from attncheck import _dense_call

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operands(batch=(2,), heads=4, kv_heads=4, lq=9, lk=13, width=16, dtype=torch.bfloat16):
    shapes = [(heads, lq), (kv_heads, lk), (kv_heads, lk)]
    return [torch.randn(*batch, *shape, width).to(dtype) for shape in shapes]


def random_call(seed):
    """Arguments that PyTorch takes: any rank, broadcast, strided, and with every kind of mask."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    dtype = r.choice(DTYPES)
    lq, lk = (r.choice([1, 2, 7, 33, 64, 70, 130, 600]) for _ in "qk")
    leading = [r.randint(1, 3) for _ in range(r.choice([0, 1, 2, 2, 2, 2, 3]))]
    group = r.choice([1, 1, 2, 3]) if leading else 1
    width = r.choice([1, 8, 24, 64])
    broadcasts = group == 1 and r.random() < 0.2

    def tensor(axes, *last):
        axes = [r.choice([1, size]) for size in axes][r.randint(0, 1) :] if broadcasts else axes
        x = torch.randn(*axes, *last).to(dtype)
        return x.transpose(0, -2).contiguous().transpose(0, -2) if r.random() < 0.5 else x

    q = tensor([*leading[:-1], *(heads * group for heads in leading[-1:])], lq, width) * r.choice([0.2, 1, 4])
    k, v = tensor(leading, lk, width), tensor(leading, lk, r.choice([width, width, width, 40]))
    keywords = {"enable_gqa": group > 1, "scale": r.choice([None, None, 0.3, -0.1])}
    whole = [*(q.shape[:-2] if group > 1 else torch.broadcast_shapes(q.shape[:-2], k.shape[:-2])), lq, lk]
    shape = [r.choice([1, size, size]) for size in whole][r.randint(0, len(whole) - 2) :]
    kept = torch.rand(shape) < r.choice([0.3, 0.9])
    kept[..., -1, -1] = True
    kind = r.choice(["none", "causal", "bool", "hiding", "hiding", "bias"])
    if kind == "causal":
        # With a negative scale, PyTorch's CPU flash kernel is wrong here, as docs/guide/dense.md says.
        keywords |= {"is_causal": True, "scale": keywords["scale"] and abs(keywords["scale"])}
    elif kind == "bool":
        keywords["attn_mask"] = kept
    elif kind != "none":
        mask_dtype = r.choice([dtype, torch.float32])
        lowest = torch.finfo(mask_dtype).min
        hiding = r.choice([-torch.inf, lowest, max(lowest, -1e9), -1e4])
        weighing = torch.randn(shape) * (3 if kind == "bias" else 0)
        keywords["attn_mask"] = weighing.masked_fill(~kept, hiding).to(mask_dtype)
    return (q, k, v), keywords


@pytest.mark.parametrize("backends", [[SDPBackend.MATH], [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]])
def test_pytorch_passes_and_a_spoiled_element_is_named(backends):
    for seed in range(60):
        qkv, keywords = random_call(seed)
        with sdpa_kernel(backends):
            out = sdpa(*qkv, **keywords)
        attncheck.assert_sdpa(out, *qkv, **keywords)
        if out.numel() * qkv[1].shape[-2] > 100_000:  # whose diagnosis takes long
            continue
        index = tuple(random.Random(seed).randrange(size) for size in out.shape)
        out[index] = 100
        with pytest.raises(AssertionError, match=rf"out\[{','.join(map(str, index))}\] is 100,"):
            attncheck.assert_sdpa(out, *qkv, **keywords)


@pytest.mark.parametrize("most", [1, 700, 3000, 9000])
def test_a_call_that_is_cut_up_keeps_its_indices(most, monkeypatch):
    monkeypatch.setattr(_dense_call, "_MOST_NUMBERS", most)
    q, k, v = operands(batch=(2, 3), heads=8, kv_heads=2)
    keywords = {"attn_mask": torch.randn(3, 8, 1, 13), "enable_gqa": True}
    out = sdpa(q, k, v, **keywords)
    attncheck.assert_sdpa(out, q, k, v, **keywords)
    out[1, 2, 7, 3:5, 9] = 50
    with pytest.raises(AssertionError, match=r"(?s)out\[1,2,7,[34],9\] is 50.*within out\[1,2,7,3:5\]"):
        attncheck.assert_sdpa(out, q, k, v, **keywords)


def padding_mask(hiding, dtype, lengths=(40, 25, 0)):
    """Causal, and padded on the left. The padding's own rows are hidden wholly, as is the last entry."""
    kept = torch.arange(40) >= 40 - torch.tensor(lengths)[:, None, None, None]
    return torch.zeros(3, 1, 40, 40, dtype=dtype).masked_fill(
        ~(kept & torch.ones(40, 40).tril().bool()), hiding
    )


@pytest.mark.parametrize("most", [1, 1 << 24])
@pytest.mark.parametrize("hiding", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_wholly_hidden_rows_neither_fail_nor_blunt_the_others(hiding, most, monkeypatch):
    monkeypatch.setattr(_dense_call, "_MOST_NUMBERS", most)
    q, k, v = operands(batch=(3,), heads=2, kv_heads=2, lq=40, lk=40, dtype=torch.float32)
    mask = padding_mask(hiding, torch.float32)
    out = sdpa(q, k, v, mask)
    attncheck.assert_sdpa(out, q, k, v, mask)
    if hiding < -1e38:  # these overflow in a kernel that works in base 2, which then sees empty rows
        attncheck.assert_sdpa(sdpa(q, k, v, mask * 1.44), q, k, v, mask)
    out[1, 1, 15] *= 1 + 2e-5  # the first row after the padding
    with pytest.raises(AssertionError, match=r"out\[1,1,15,"):
        attncheck.assert_sdpa(out, q, k, v, mask)


def test_a_hidden_row_may_not_be_nan_and_a_call_of_only_such_rows_is_undecided():
    q, k, v = operands()
    mask = torch.full((9, 13), -1e9)
    out = sdpa(q, k, v, mask)
    with pytest.raises(attncheck.Undecided, match=r"zeros would pass for out\[0,0:4,0:9\]"):
        attncheck.assert_sdpa(out, q, k, v, mask)
    out[1, 2, 3] = torch.nan
    with pytest.raises(AssertionError, match=r"out\[1,2,3,\d+\] is -?nan"):
        attncheck.assert_sdpa(out, q, k, v, mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_eager_attention_with_a_bias_passes_under_its_contract(dtype):
    q, k, v = operands(dtype=dtype, lk=50)
    bias = (20 + torch.randn(4, 9, 50)).to(dtype)
    out = (q @ k.mT * 0.25 + bias).softmax(-1) @ v
    attncheck.assert_sdpa(out, q, k, v, bias, contract={"arithmetic": {"query": "input", "kv": "input"}})
    with pytest.raises(AssertionError, match="FAIL"):
        attncheck.assert_sdpa(out, q, k, v, bias)


@pytest.mark.parametrize(
    ("mask", "change", "cause"),
    [
        ("bias", lambda m: None, "bias is ignored"),
        ("bias", lambda m: m * 0.25, "is scaled too"),
        ("bias", lambda m: m * np.log(2), "base 2"),
        ("bias", lambda m: m[:, :1], "first head's part of the bias"),
        ("bias", lambda m: m[:1], "reads the bias from its start"),
        ("bool", lambda m: ~m, "attn_mask is inverted"),
        ("bool", lambda m: m.float(), "attn_mask is added to the logits as 0 and 1"),
        ("bool", lambda m: m[:, :1], "first head's part of attn_mask"),
        ("bool", lambda m: m[:, [0, 0, 1, 1]], "indexed by the KV head"),
    ],
)
def test_a_misread_mask_is_explained(mask, change, cause):
    q, k, v = operands(kv_heads=2)
    given = torch.randn(2, 4, 9, 13) if mask == "bias" else torch.rand(2, 4, 9, 13) < 0.6
    with pytest.raises(AssertionError, match=f"likely .*{cause}"):
        attncheck.assert_sdpa(sdpa(q, k, v, change(given), enable_gqa=True), q, k, v, given, enable_gqa=True)


@pytest.mark.parametrize(("lq", "lk"), [(5, 12), (12, 5)])
def test_causal_masks_keep_their_corners(lq, lk):
    q, k, v = operands(lq=lq, lk=lk)
    ones = torch.ones(lq, lk, dtype=torch.bool)
    top, bottom = sdpa(q, k, v, is_causal=True), sdpa(q, k, v, ones.tril(lk - lq))
    attncheck.assert_sdpa(top, query=q, key=k, value=v, attn_mask=causal_upper_left(lq, lk))
    with pytest.raises(AssertionError, match="aligned bottom-right, not top-left"):
        attncheck.assert_sdpa(bottom, q, k, v, is_causal=True)
    if lq < lk:
        attncheck.assert_sdpa(bottom, q, k, v, causal_lower_right(lq, lk))
    kept = torch.rand(lq, lk) < 0.7
    for mask in (kept, torch.zeros(lq, lk).masked_fill(~kept, -torch.inf)):
        attncheck.assert_sdpa(sdpa(q, k, v, kept.tril()), q, k, v, mask, is_causal=True)


def test_numpy_gradients_unequal_kv_heads_and_empty_tensors():
    q, k, v = operands(heads=6, kv_heads=3)
    mask = np.where(np.tri(9, 13), 0, -np.inf)
    out = sdpa(q.requires_grad_(), k, v[:, :2], torch.tensor(mask).float(), enable_gqa=True)
    attncheck.assert_sdpa(out, q, k, v[:, :2], mask, enable_gqa=True)
    arrays = [x.detach().float().numpy().astype(ml_dtypes.bfloat16) for x in (out, q, k, v[:, :2])]
    attncheck.assert_sdpa(*arrays, mask, enable_gqa=True)
    for empty in ({"lq": 0}, {"batch": (0,)}, {"lk": 0}):
        q, k, v = operands(**empty)
        attncheck.assert_sdpa(torch.zeros_like(q), q, k, v, torch.zeros(q.shape[-2], k.shape[-2]))
    with pytest.raises(AssertionError, match="is 1, expected 0"):
        attncheck.assert_sdpa(torch.ones_like(q), q, k, v)


def test_bad_arguments_are_named():
    q, k, v = operands(kv_heads=2)
    spoiled, nan_mask = k.clone(), torch.full((2, 1, 1, 13), -torch.inf)
    spoiled[1, 0, 5, 3] = nan_mask[1, 0, 0, 4] = torch.nan
    for change, error, message in [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1, but must be 0"),
        ({"q": q.double()}, ValueError, "q is f64"),
        ({"k": k.half()}, ValueError, "k is f16, but q is bf16. If autocast"),
        ({"out": q.half()}, ValueError, "autocast"),
        ({"v": None}, TypeError, "v is missing"),
        ({"query": q}, TypeError, "once"),
        ({"enable_gqa": False}, ValueError, "give enable_gqa=True"),
        ({"v": v[:, :, 1:]}, ValueError, r"v is \[2,2,12,16\]"),
        ({"out": q.transpose(1, 2)}, AssertionError, r"out has shape \[2,9,4,16\]"),
        ({"attn_mask": torch.zeros(2, 13)}, ValueError, r"must broadcast to .* \[2,4,9,13\]"),
        ({"attn_mask": torch.ones(9, 13).long()}, ValueError, "attn_mask is i64"),
        ({"attn_mask": np.full((9, 13), 0.1)}, ValueError, "fp32 lacks"),
        ({"attn_mask": nan_mask}, ValueError, r"attn_mask\[1,0,0,4\] is NaN, so"),
        ({"attn_mask": torch.full((13,), torch.inf)}, ValueError, r"attn_mask\[0\] is infinite"),
        ({"k": spoiled}, ValueError, r"k\[1,0,5,3\] is NaN"),
        ({"k": spoiled, "attn_mask": torch.arange(13) != 5, "scale": np.nan}, ValueError, "scale is nan"),
    ]:
        with pytest.raises(error, match=message):
            attncheck.assert_sdpa(**{"out": q, "q": q, "k": k, "v": v, "enable_gqa": True, **change})


def flash(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """What FlashAttention 2 computes, in fp32. Its causal ALiBi counts from key 0."""
    (_, lq, heads, width), lk = q.shape, k.shape[1]
    k, v = (x.float().repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    x = torch.einsum("bihd,bjhd->bhij", q.float(), k) * (softmax_scale or width**-0.5)
    x = softcap * torch.tanh(x / softcap) if softcap else x
    ahead = torch.arange(lk) - torch.arange(lk - lq, lk)[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    if alibi_slopes is not None:
        x = x + alibi_slopes[..., None, None] * (
            torch.arange(lk) if left < 0 and right == 0 else -ahead.abs()
        )
    x = x.masked_fill(((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0)), -torch.inf)
    out = torch.einsum("bhij,bjhd->bihd", x.softmax(-1).nan_to_num().to(q.dtype).float(), v)
    return out.to(q.dtype), x.logsumexp(-1).nan_to_num(neginf=torch.inf), None


@pytest.mark.parametrize(("lq", "lk"), [(9, 13), (13, 9)])
@pytest.mark.parametrize(
    "keywords",
    [
        {"causal": True},
        {"softmax_scale": 0.5},
        {"window_size": (3, 2)},
        {"softcap": 2.0},
        {"alibi_slopes": torch.linspace(0.1, 0.8, 8).view(2, 4)},
        {"alibi_slopes": torch.linspace(0.1, 0.4, 4), "causal": True},
        {"alibi_slopes": torch.linspace(0.1, 0.4, 4), "causal": True, "window_size": (4, 4)},
    ],
)
def test_each_argument_of_flash_attention_counts(keywords, lq, lk):
    q, k, v = (x.transpose(1, 2) for x in operands(kv_heads=2, lq=lq, lk=lk))
    attncheck.assert_flash_attn(flash(q, k, v, **keywords), q, k, v, **keywords, return_attn_probs=True)
    with pytest.raises(AssertionError, match="FAIL"):
        attncheck.assert_flash_attn(flash(q, k, v)[0], q, k, v, **keywords)


def test_flash_attention_is_reported_in_its_own_layout():
    q, k, v = (x.transpose(1, 2) for x in operands())
    out, lse, _ = flash(q, k, v)
    lse[1, 3, 7] += 0.1
    with pytest.raises(AssertionError, match=r"lse\[1,3,7\] is"):
        attncheck.assert_flash_attn(out, q, k, v, lse=lse)
    out[1, 7, 3, 5] = 9
    with pytest.raises(AssertionError, match=r"out\[1,7,3,5\] is 9"):
        attncheck.assert_flash_attn(out, q, k, v)
    for change, message in [
        ({"k": k[0]}, r"must be \[B,Lq,H,D\]"),
        ({"window_size": 3}, "two integers"),
        ({"alibi_slopes": torch.ones(3)}, r"must be \[4\] or \[2,4\]"),
        ({"dropout_p": 0.5}, "dropout_p"),
    ]:
        with pytest.raises(ValueError, match=message):
            attncheck.assert_flash_attn(**{"out": out, "q": q, "k": k, "v": v, **change})
