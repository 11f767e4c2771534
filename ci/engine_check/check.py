"""What ci/engines runs for one kernel, and what a test for a known bug is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import attncheck


@dataclass(frozen=True)
class Failed:
    kind: str
    detail: str
    features: list[str]
    case: attncheck.Case  # of NumPy arrays
    path: str

    def reference(self, **params: Any) -> Any:
        """The reference's outputs, with other parameters if any are given."""
        return attncheck.reference(self.case.op, self.case.inputs, self.case.params | params)

    def passes(self, outputs: Any = None, inputs: Any = None, **arithmetic: Any) -> bool:
        """Whether the case would pass with other outputs or inputs, or under a looser contract."""
        case = self.case
        contract = attncheck.contract(case.contract, arithmetic=arithmetic)
        try:
            attncheck.assert_correct(
                case.op, inputs or case.inputs, case.params, outputs or case.actual, contract=contract
            )
        except attncheck.Undecided:
            return True
        except AssertionError:
            return False
        return True

    def is_wrong_only_in(self, places: Any, **arithmetic: Any) -> bool:
        """Whether the case would pass with the reference's outputs in `places`, a mask of the first axes."""
        if self.kind not in ("wrong", "not-finite") or not places.any():
            return False
        expected, mended = (
            self.reference(),
            {name: output.copy() for name, output in self.case.actual.items()},
        )
        for name, output in mended.items():
            output[places] = expected[name][places]
        return self.passes(mended, **arithmetic)


Bugs = Mapping[str, Callable[[Failed], bool]]  # each bug's name, and whether it explains a failure


@dataclass(frozen=True)
class Check:
    backend: str  # MODULE:FUNCTION
    cases: int
    bugs: Bugs = field(default_factory=dict)
    emulate: str | None = "sm_80"  # None for a CPU kernel
    settings: Mapping[str, object] = field(default_factory=dict)  # for --set
    known_failures: str | None = None  # a file in this folder that lists harmless races
