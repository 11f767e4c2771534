"""Models of top-k and top-p, and of rejection sampling."""

import numpy as np

from .arrays import Array, Params, Tensors, softmax, wide

FEWEST_BLOCK_DRAFTS = 3  # shorter chains are verified token by token


def filtered_probs(scores: Array, temperature: float, top_k: int, top_p: float, faulty: bool) -> Array:
    """One row. Of a tie at a cut, it keeps the lowest tokens."""
    order = np.argsort(-scores, kind="stable")
    probs = np.zeros_like(scores)
    if temperature == 0:
        probs[order[0]] = 1
        return probs
    ranked = softmax(scores[order] / temperature)
    lost = 0.0
    if top_k > 0:
        lost = ranked[top_k:].sum()
        ranked[top_k:] = 0
    if top_p < 1:
        # Summing from the bottom up to 1 - top_p, as the real code does, charges the lost mass to top_p.
        limit = top_p - lost if faulty else top_p * (1 - lost)
        ranked[np.cumsum(ranked) - ranked >= limit] = 0
    probs[order] = ranked / ranked.sum()
    return probs


def target_probs(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """The bug: nothing renormalizes between top-k and top-p."""
    logits = inputs["logits"]
    batch, nodes, _ = logits.shape
    top_k, top_p = inputs.get("top_k", np.zeros(batch, int)), inputs.get("top_p", np.ones(batch))
    for b, node in np.ndindex(batch, nodes):
        scores = wide(logits[b, node]) + (wide(inputs["bias"][b]) if "bias" in inputs else 0)
        outputs["probs"][b, node] = filtered_probs(
            scores, float(inputs["temperature"][b]), int(top_k[b]), float(top_p[b]), faulty
        )


def accepted_by_token(ratios: Array, coins: Array) -> Array:
    return np.asarray(np.cumprod(coins < ratios, axis=1).sum(axis=1))


def accepted_by_products(ratios: Array, coins: Array) -> Array:
    """The longest prefix whose capped product of ratios is at least the product of its coins."""
    batch, steps = ratios.shape
    accepted = np.zeros(batch, int)
    ratio: Array = np.ones(batch)
    coin: Array = np.ones(batch)
    for step in range(steps):
        ratio, coin = np.minimum(ratio * ratios[:, step], 1), coin * coins[:, step]
        accepted[ratio >= coin] = step + 1
    return accepted


def verify_chain(inputs: Tensors, params: Params, outputs: Tensors, faulty: bool) -> None:
    """Draws its own coins. The bug: a block's acceptance rule is paired with a single token's residual."""
    drafts, target, draft_probs = inputs["draft_tokens"], inputs["target_probs"], inputs.get("draft_probs")
    batch, steps = drafts.shape
    random = np.random.default_rng(params["seed"] % 2**64)
    request = np.arange(batch)
    drafted = (request[:, None], np.arange(steps), drafts)
    ratios = wide(target[drafted]) / (1 if draft_probs is None else draft_probs[drafted])
    rule = accepted_by_products if faulty and steps >= FEWEST_BLOCK_DRAFTS else accepted_by_token
    accepted = rule(ratios, random.random((batch, steps)))

    weights = wide(target[request, accepted])
    rejected = np.flatnonzero(accepted < steps)
    if draft_probs is None:
        weights[rejected, drafts[rejected, accepted[rejected]]] = 0
    else:
        weights[rejected] = np.maximum(weights[rejected] - draft_probs[rejected, accepted[rejected]], 0)
    no_residual = weights.sum(axis=1) == 0
    weights[no_residual] = target[request[no_residual], accepted[no_residual]]
    sums = weights.cumsum(axis=1)
    final = (sums > random.random((batch, 1)) * sums[:, -1:]).argmax(axis=1)

    tokens = outputs["tokens"]
    tokens[...] = -1
    tokens[:, :steps] = np.where(np.arange(steps) < accepted[:, None], drafts, -1)
    tokens[request, accepted] = final
    outputs["accept_length"][...] = accepted
