"""vLLM's two rejection samplers and its min-p, from the installed package. Written for vLLM 0.33."""

from __future__ import annotations

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.gpu.sample import min_p
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

import attncheck
from attncheck._tensors import Tensor
from attncheck.adapters import _engines
from attncheck.adapters._shared import Params, Tensors

__all__ = ["apply_min_p", "default_sampler", "older_sampler"]

# vLLM lays the requests end to end, so the adapters copy them. A draft of -1 has rows as any other has.
_RAGGED = attncheck.contract(
    supports={
        **dict.fromkeys(["draft_lens", "cut_drafts", "greedy"], "any"),
        "far_offsets": False,
        "finite_unused": ["target_probs", "draft_probs"],
    }
)


def _draft_lens(inputs: Tensors) -> Tensor:
    batch, steps = inputs["draft_tokens"].shape
    return inputs.get("draft_lens", torch.full((batch,), steps, device="cuda")).int()


def _greedy(inputs: Tensors) -> Tensor:
    return inputs.get("greedy", torch.zeros(len(inputs["draft_tokens"]), device="cuda")).bool().contiguous()


def _drafts(inputs: Tensors) -> Tensor:
    """vLLM pads with -1 from the first -1 on."""
    drafts = inputs["draft_tokens"]
    return drafts.masked_fill((drafts == -1).cumsum(1) > 0, -1)


_OLDER = attncheck.contract(_RAGGED, supports={"noise": True, "bonus_tokens": True})


@attncheck.kernel("verify_chain", contract=_OLDER, framework="torch", device="cuda")
def older_sampler(inputs: Tensors, params: Params) -> Tensors:
    """The three kernels of `rejection_sample`, with the case's coins and noise in place of torch's."""
    batch, steps = inputs["draft_tokens"].shape
    lens, greedy = _draft_lens(inputs), _greedy(inputs)
    ends = lens.cumsum(0).int()
    offered = torch.arange(steps, device="cuda") < lens[:, None]
    drafts, coins = _drafts(inputs)[offered].int(), inputs["coins"][offered].double()
    target = inputs["target_probs"][:, :steps][offered]
    draft = inputs["draft_probs"][offered] if "draft_probs" in inputs else None
    bonus = inputs["bonus_tokens"].long().contiguous()
    tokens = torch.full((batch, steps + 1), -1, dtype=torch.int32, device="cuda")
    recovered = torch.empty_like(drafts)
    rejection_sampler._rejection_greedy_sample(
        tokens, ends, drafts, target.argmax(-1), bonus, greedy, steps, coins, None
    )
    rejection_sampler._sample_recovered_tokens(
        recovered, ends, drafts, draft, target, inputs["noise"].reciprocal().contiguous(), max_spec_len=steps
    )
    rejection_sampler._rejection_random_sample(
        tokens, ends, drafts, draft, target, bonus, recovered, coins, greedy, steps, None
    )
    return {"tokens": tokens, "accept_length": (tokens >= 0).sum(1) - 1}


_DEFAULT = attncheck.contract(_RAGGED, supports={"rule": "any"}, conventions={"coins": "own"})


@attncheck.kernel("verify_chain", contract=_DEFAULT, framework="torch", device="cuda")
def default_sampler(inputs: Tensors, params: Params) -> Tensors:
    """It takes logits, and a seed for each request. A request's first row follows its last emitted token."""
    batch, steps = inputs["draft_tokens"].shape
    rows = _draft_lens(inputs) + 1
    places = torch.arange(steps + 1, device="cuda")
    used = places < rows[:, None]
    requests, positions = used.nonzero().T.contiguous()
    seeds = torch.randint(
        2**62, (batch,), generator=torch.Generator().manual_seed(params["seed"]), device="cpu"
    )
    sampled, counts = rejection_sampler_utils.rejection_sample(
        target_logits=inputs["target_probs"][used].log(),
        draft_logits=inputs["draft_probs"].log().contiguous() if "draft_probs" in inputs else None,
        draft_sampled=torch.nn.functional.pad(_drafts(inputs), (1, 0))[used].int(),
        cu_num_logits=torch.nn.functional.pad(rows.cumsum(0), (1, 0)).int(),
        pos=positions,
        idx_mapping=torch.arange(batch, dtype=torch.int32, device="cuda"),
        expanded_idx_mapping=requests.int(),
        expanded_local_pos=positions.int(),
        temperature=(~_greedy(inputs)).float(),
        seed=seeds.to("cuda"),
        num_speculative_steps=steps,
        use_block_verification=params.get("rule") == "block",
    )
    return {"tokens": sampled.masked_fill(places >= counts[:, None], -1), "accept_length": counts - 1}


# vLLM cuts by min-p before top-p, which gives other probabilities.
_MIN_P = {"supports": {"min_p": True, **dict.fromkeys(["greedy", "top_k", "top_p"], False)}}


@attncheck.kernel("target_probs", contract=_MIN_P, framework="torch", device="cuda")
def apply_min_p(inputs: Tensors, params: Params) -> Tensor:
    """The kernel masks logits. torch divides by the temperature and takes the softmax."""
    scores = _engines.scores_of(inputs) / inputs["temperature"][:, None, None]
    batch, nodes, vocab = scores.shape
    requests = torch.arange(batch, dtype=torch.int32, device="cuda").repeat_interleave(nodes)
    min_p.apply_min_p(scores.view(-1, vocab), requests, inputs["min_p"].contiguous())
    return scores.softmax(-1)
