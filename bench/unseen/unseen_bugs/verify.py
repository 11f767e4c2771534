"""Shows with NumPy alone that each switch changes its model's output."""

import numpy as np

from .arrays import Tensors, wide
from .catalogue import Bug

TOLERANCE = 0.01  # above the rounding of a bf16 output


def outputs_on_example(bug: Bug, faulty: bool) -> Tensors:
    call = bug.example()
    with np.errstate(all="ignore"):
        bug.model(call.inputs, call.params, call.outputs, faulty)
    return {name: wide(output) for name, output in call.outputs.items()}


def verify(bug: Bug) -> bool:
    """Prints a line, and returns whether the right twin is finite and the faulty model differs from it."""
    right, wrong = outputs_on_example(bug, faulty=False), outputs_on_example(bug, faulty=True)
    finite = all(np.isfinite(output).all() for output in right.values())
    different = sum(
        int((~np.isclose(wrong[name], right[name], TOLERANCE, TOLERANCE)).sum()) for name in right
    )
    elements = sum(output.size for output in right.values())
    holds = finite and different > 0
    print(f"{'ok' if holds else 'FAIL':6}{bug.name:32}{different} of {elements} elements differ")
    return holds
