import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attncheck
from attncheck.engine import DraftInput, DraftRequest, SlotPool, chunk_rows, simulated_length, use_cascade

# g = 4 and t = 2. Cascade attention takes ⌈32/132⌉·2 = 2, and flash decoding ⌈B·8·2/132⌉: 2 up to B = 16.
DECODE = {
    "common_prefix_len": 256,
    "query_lens": [1] * 17,
    "heads": 32,
    "kv_heads": 8,
    "multiprocessors": 132,
}
GIB = 2**30


def raises(error, text):
    return pytest.raises(error, match=re.escape(text))


def contents(draft):
    return [(r.id, r.first_position, r.tokens, r.hidden.tolist()) for r in draft.requests]


def test_the_module_comes_with_the_package():
    assert "engine" in attncheck.__all__


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({}, True),
        ({"query_lens": [1] * 16}, False),
        ({"query_lens": [1] * 7 + [2]}, True),
        ({"query_lens": [2] * 7}, False),
        ({"query_lens": [1] * 8, "kv_heads": 32}, True),
        ({"query_lens": np.array([])}, False),
        ({"common_prefix_len": 255}, False),
        ({"alibi": True}, False),
        ({"sliding_window": np.True_}, False),
        ({"local_attention": True}, False),
        ({"context_parallel": torch.tensor(True)}, False),
        ({"query_lens": torch.ones(34, dtype=torch.int16)[::2], "heads": np.uint64(32)}, True),
        ({"query_lens": list(torch.ones(17, dtype=torch.int32)), "kv_heads": torch.tensor([8])}, True),
    ],
)
def test_use_cascade(change, wanted):
    assert use_cascade(**DECODE | change) is wanted


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"heads": 32.5}, TypeError, "heads has type float"),
        ({"heads": True}, TypeError, "heads has type bool"),
        ({"heads": None}, TypeError, "heads has type NoneType"),
        ({"heads": np.array([32, 32])}, TypeError, "heads has shape [2]"),
        ({"heads": 2**64 + 32}, ValueError, "heads does not fit in int64"),
        ({"heads": 30}, ValueError, "30 query heads are no multiple of 8"),
        ({"multiprocessors": 0}, ValueError, "multiprocessors is 0"),
        ({"common_prefix_len": -1}, ValueError, "common_prefix_len is -1"),
        ({"sliding_window": -1}, TypeError, "sliding_window has type int"),
        ({"query_lens": 17}, TypeError, "query_lens has type int"),
        ({"query_lens": "11"}, TypeError, "query_lens has type str"),
        ({"query_lens": [1, -1]}, ValueError, "query_lens[1] is -1"),
        ({"query_lens": torch.ones(17)}, TypeError, "query_lens[0] has type float"),
        ({"query_lens": np.ones((17, 1), int)}, ValueError, "query_lens has shape [17, 1]"),
        ({"query_lens": range(2**70)}, ValueError, "query_lens has more than"),
    ],
)
def test_bad_arguments_are_named(change, error, text):
    with raises(error, text):
        use_cascade(**DECODE | change)


@pytest.mark.parametrize(
    ("tokens", "keys", "free", "total", "wanted"),
    [
        (999, 8000, 0, 0, 0),  # fewer than 8,000,000 pairs
        (1000, 8000, 0, 0, 1),
        (1000, 8000, 64_000_000, GIB, 0),  # 8·T·N is just the free bytes
        (1000, 8000, 63_999_999, GIB, 999),
        (1000, 8000, 10**8, 10**8, 1000),  # 4·T·N is 0.32 of all bytes
        (8192, 2**17, np.int64(4 * GIB), torch.tensor(80 * GIB), 4096),
        (0, 0, 0, 0, 0),
    ],
)
def test_chunk_rows(tokens, keys, free, total, wanted):
    assert chunk_rows(tokens=tokens, keys=keys, free_bytes=free, total_bytes=total) == wanted


def test_more_memory_cannot_be_free_than_there_is():
    with raises(ValueError, "the free memory is 2, but must be from 0 to 1"):
        chunk_rows(tokens=1, keys=1, free_bytes=2, total_bytes=1)


@pytest.mark.parametrize(
    ("method", "mean", "shares"),
    [
        ("normal", 2, [0.3085, 0.3829, 0.2417, 0.0668]),  # Φ at -0.5, 0.5 and 1.5
        ("matching_mean", np.float32(2.25), [0, 0.75, 0.25, 0]),
        ("matching_mean", 4.5, [0, 0, 0, 1]),
        ("matching_mean", -3, [1, 0, 0, 0]),
    ],
)
def test_simulated_lengths_follow_their_distribution(method, mean, shares):
    lengths = [simulated_length(mean=mean, steps=3, seed=seed, method=method) for seed in range(2000)]
    assert simulated_length(mean=mean, steps=3, seed=5, method=method) == lengths[5]
    assert set(lengths) == {i + 1 for i, share in enumerate(shares) if share}
    # By Hoeffding, a share of 2,000 draws is 0.06 away from its probability once in a million.
    assert [lengths.count(i + 1) / 2000 for i in range(4)] == pytest.approx(shares, abs=0.06)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"mean": float("nan")}, "mean is nan"),
        ({"steps": -1}, "steps is -1"),
        ({"seed": -1}, "seed is -1"),
        ({"method": "uniform"}, "uniform"),
    ],
)
def test_bad_simulations_are_named(change, text):
    with raises(ValueError, text):
        simulated_length(**{"mean": 2, "steps": 3, "seed": 1} | change)


def test_a_request_fills_its_last_page_first():
    pool = SlotPool(pages=5, page_size=4)
    assert pool.allocate(seq_lens=[0, 0], last_slots=[-1, -1], count=3) == [0, 1, 2, 4, 5, 6]
    slots = pool.allocate(seq_lens=np.array([3, 3]), last_slots=torch.tensor([2, 6]), count=2)
    assert slots == [3, 8, 7, 12]
    pool.release([12])
    pool.release(torch.tensor([8]))
    assert pool.free_pages == 3
    assert pool.allocate(seq_lens=[4], last_slots=[3], count=9) == [8, 9, 10, 11, 12, 13, 14, 15, 16]


def test_misuse_of_a_pool_changes_nothing():
    pool = SlotPool(pages=3, page_size=4)
    pool.allocate(seq_lens=[0], last_slots=[-1], count=6)
    with raises(ValueError, "needs 2 pages, but the cache has 1 free"):
        pool.allocate(seq_lens=[6, 0], last_slots=[5, -1], count=3)
    with raises(ValueError, "last_slots[0] is 4, but must be at offset 1"):
        pool.allocate(seq_lens=[6], last_slots=[4], count=3)
    with raises(ValueError, "count is -1"):
        pool.allocate(seq_lens=[6], last_slots=[5], count=-1)
    with raises(ValueError, "slot 3 is freed, but the first slot of its page is not"):
        pool.release([4, 3])
    with raises(ValueError, "slot 4 is freed twice"):
        pool.release([0, 4, 4])
    with raises(TypeError, "slots[1] has type float"):
        pool.release([0, 4.5])
    with raises(TypeError, "slots[0] has type bool"):
        pool.release(np.array([False, True]))
    assert pool.free_pages == 1
    pool.release([4, 5])
    with raises(ValueError, "slot 4 is freed twice"):
        pool.release([4])
    assert pool.free_pages == 2


def test_impossible_sizes_are_refused_at_once():
    with raises(ValueError, "pages is -1"):
        SlotPool(pages=-1, page_size=1)
    with raises(ValueError, "page size is 0"):
        SlotPool(pages=1, page_size=0)
    with raises(ValueError, "count is 67108864"):
        SlotPool(pages=2**31 - 1, page_size=1).allocate(seq_lens=[0] * 8, last_slots=[-1] * 8, count=2**26)


def test_threads_get_distinct_slots():
    pool = SlotPool(pages=8000, page_size=1)
    with ThreadPoolExecutor(4) as threads:
        parts = threads.map(lambda _: pool.allocate(seq_lens=[0], last_slots=[-1], count=200), range(40))
    assert sorted(slot for part in parts for slot in part) == list(range(8000))


def test_a_round_from_allocation_through_commit_to_the_next_draft():
    pool = SlotPool(pages=8, page_size=2)
    assert pool.allocate(seq_lens=[0, 0], last_slots=[-1, -1], count=3) == [0, 1, 2, 4, 5, 6]
    cache_loc = torch.tensor(pool.allocate(seq_lens=[3, 3], last_slots=[2, 6], count=4))
    assert cache_loc.tolist() == [3, 8, 9, 10, 7, 12, 13, 14]
    accept_index = torch.tensor([[0, 1, 3], [4, 6, -1]])
    inputs = {
        "accept_index": accept_index,
        "predict": [20, 99, -1, 23, 24, -1, 26, -1],
        "cache_loc": cache_loc,
        "seq_lens": [3, 3],
        "stop_tokens": [99],
    }
    committed = attncheck.reference("commit", inputs, {"page_size": 2})

    # Each request emits two tokens and keeps positions 0 to 4, so the page of position 6 is free again.
    pool.release(cache_loc[committed["free_mask"].flatten() == 1])
    assert pool.free_pages == 2

    hidden = torch.arange(16, dtype=torch.bfloat16).reshape(2, 8).T
    draft = DraftInput.after_commit(
        ids=[40, 41], accept_index=accept_index, committed=committed, hidden=hidden
    )
    gc.collect()
    assert contents(draft) == [(41, 3, [24, 26], [[4, 12], [6, 14]])]
    assert draft.requests[0].hidden.dtype == torch.bfloat16


def prefilled(id, hidden=None):
    hidden = np.full((3, 1), id, np.float16) if hidden is None else hidden
    return DraftInput.after_prefill(
        id=id, prompt=np.array([1, 2, 3]), sampled=torch.tensor([4]), hidden=hidden
    )


def test_drafts_are_merged_and_filtered():
    both = DraftInput().merged(prefilled(7)).merged(prefilled(8))
    assert contents(both) == [(7, 0, [2, 3, 4], [[7]] * 3), (8, 0, [2, 3, 4], [[8]] * 3)]
    assert contents(both.filtered([8, 7])) == contents(both)[::-1]
    assert both.filtered([]).requests == []
    assert both.requests[1].hidden.dtype == np.float16


def test_a_draft_keeps_its_own_copy_and_every_digit_of_an_id():
    hidden = np.ones((3, 1), np.float32)
    draft = prefilled(2**63 - 1, hidden)
    hidden[:] = 0
    assert contents(draft.filtered([2**63 - 1])) == [(2**63 - 1, 0, [2, 3, 4], [[1]] * 3)]


def test_misuse_of_a_draft_is_named():
    draft = prefilled(7)
    with raises(ValueError, "has no request 8"):
        draft.filtered([8])
    with raises(ValueError, "request 7 is in the draft input twice"):
        draft.merged(draft)
    with raises(ValueError, "differ from the others in type or size"):
        draft.merged(prefilled(8, np.zeros((3, 2), np.float16)))
    with raises(TypeError, "later has type list"):
        draft.merged(draft.requests)
    with raises(ValueError, "hidden has shape [2,1]"):
        prefilled(8, np.zeros((2, 1)))
    with raises(ValueError, "request 8: hidden has shape []"):
        draft.merged(DraftInput([DraftRequest(8, 0, [1], 0.5)]))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"ids": [1]}, "the number of ids is 1"),
        ({"ids": [1, 1]}, "request 1 is in the draft input twice"),
        ({"hidden": np.zeros((2, 2, 1))}, "hidden has shape [2,2,1]"),
        ({"accept_index": [[0, 1], [0, -1]]}, "accept_index[1,0] is 0, but must be a node of its request"),
        ({"accept_index": [[0.0, 1.0], [2.0, -1.0]]}, "accept_index"),
        ({"accept_length": [2, 0]}, "accept_length[0] is 2"),
        ({"accept_length": [1, -2]}, "accept_length[1] is -2"),
        ({"new_seq_lens": [1, 1]}, "new_seq_lens[0] is 1"),
        ({"finished": [0]}, "finished has shape [1]"),
        ({"tokens": [5, 6]}, "tokens has shape [2]"),
        ({"committed": {}}, "committed lacks these outputs of commit: tokens"),
    ],
)
def test_outputs_that_commit_cannot_give_are_named(change, text):
    accept_index = [[0, 1], [2, -1]]
    inputs = {
        "accept_index": accept_index,
        "predict": [5, 6, 7, 8],
        "cache_loc": range(4),
        "seq_lens": [0, 0],
    }
    committed = attncheck.reference("commit", inputs, {"page_size": 1})
    arguments = {
        "ids": [1, 2],
        "accept_index": accept_index,
        "committed": committed,
        "hidden": np.zeros((4, 1)),
    }
    (arguments if change.keys() <= arguments.keys() else committed).update(change)
    with raises(ValueError, text):
        DraftInput.after_commit(**arguments)
