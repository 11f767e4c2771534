"""Holds the compiled kernels to their limits: no spills, and matrix instructions and 16-byte loads in use."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from binaries import Kernel, Unreadable, read_kernels

# Each must have an instance on every target, and all of its instances are held.
MULTIPLYING = [
    *(f"{kernel}<{t}, {d}" for kernel in ("Decode", "Prefill") for t in ("BF16", "F16") for d in (64, 128)),
    *(f"{kernel}<{t}" for kernel in ("MlaDecode", "SparseMla", "IndexLogits") for t in ("BF16", "F16")),
    *(f"GeneralAttention<{t}, {d}" for t in ("BF16", "F16") for d in (128, 256)),
    "IndexLogits<F16, RowQuarter<F16, 1, 16",  # FP8
    "IndexLogits<BF16, Fp4Quarter",
]
MERGING = ["MergeSplits", "MergeGeneralSplits", "MergeParts"]
IN_WORDS = ["IndexLogits<F16, RowQuarter<F16, 1, 4"]  # for FP8 rows that are not aligned to 16 bytes

MATRIX = r"HMMA\.|v_mfma_"
LOAD = r"LDG(STS)?\b|(global|buffer)_load_"
WIDE_LOAD = r"LDG(STS)?\..*\b128\b|(global|buffer)_load_dwordx4"


@dataclass(frozen=True)
class Multiprocessor:
    """Each has four schedulers, with 512 registers for a lane, given out 8 at a time."""

    lanes: int
    warps: int  # the most on a scheduler
    shared_bytes: int
    reserved_bytes: int  # of shared memory, for each block

    def blocks(self, kernel: Kernel) -> int:
        warps = 4 * min(self.warps, 512 // 8 // -(-kernel.registers // 8))
        by_shared = self.shared_bytes // max(kernel.shared_bytes + self.reserved_bytes, 1)
        return min(warps * self.lanes // kernel.threads, by_shared, 32)


TARGETS = {
    "sm_80": Multiprocessor(32, 16, 164 * 1024, 1024),
    "sm_90": Multiprocessor(32, 16, 228 * 1024, 1024),
    "gfx90a": Multiprocessor(64, 8, 64 * 1024, 0),
    "gfx942": Multiprocessor(64, 8, 64 * 1024, 0),
}


def is_instance(name: str, families: list[str]) -> bool:
    return any(re.match(re.escape(family) + r"\b", name) for family in families)


def is_held(name: str) -> bool:
    return is_instance(name, MULTIPLYING + MERGING)


def count(kernel: Kernel, pattern: str) -> int:
    return sum(times for name, times in kernel.instructions.items() if re.match(pattern, name))


def misses_of(kernel: Kernel) -> list[str]:
    broken = {
        f"takes {kernel.scratch_bytes} bytes of local memory": kernel.scratch_bytes > 0,
        f"spills {kernel.spills} registers": kernel.spills > 0,
        f"spills {kernel.scalar_spills} scalar registers": kernel.scalar_spills > 0,
    }
    if is_instance(kernel.name, MULTIPLYING):
        broken["has no matrix instruction"] = count(kernel, MATRIX) == 0
    if is_instance(kernel.name, MULTIPLYING) and not is_instance(kernel.name, IN_WORDS):
        broken["has no 16-byte global load"] = count(kernel, WIDE_LOAD) == 0
    return [f"{kernel.name} on {kernel.target} {what}" for what, happens in broken.items() if happens]


def absent(kernels: list[Kernel]) -> list[str]:
    return [
        f"no kernel like {family} is built for {target}"
        for target in TARGETS
        for family in MULTIPLYING + MERGING
        if not any(k.target == target and is_instance(k.name, [family]) for k in kernels)
    ]


def print_table(kernels: list[Kernel]) -> None:
    width = max((len(kernel.name) for kernel in kernels), default=0)
    row = f"{{:<{width}}}  {{:<7}}{{:>10}}{{:>7}}{{:>7}}{{:>14}}{{:>8}}{{:>8}}{{:>10}}{{:>6}}{{:>15}}".format
    print(
        row(
            *("kernel", "target", "registers", "local", "spills", "scalar spills"),
            *("threads", "shared", "blocks/SM", "MMAs", "16-byte loads"),
        )
    )
    for k in kernels:
        use = (k.registers, k.scratch_bytes, k.spills, k.scalar_spills, k.threads, k.shared_bytes)
        loads = f"{count(k, WIDE_LOAD)} of {count(k, LOAD)}"
        print(row(k.name, k.target, *use, TARGETS[k.target].blocks(k), count(k, MATRIX), loads))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the cuda and hip backends, or their objects")
    parser.add_argument("--all", action="store_true", help="also list the kernels that are not held")
    options = parser.parse_args()
    try:
        kernels = [k for f in options.files for k in read_kernels(f, lambda n: options.all or is_held(n))]
    except Unreadable as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    # Several sources may hold a copy of one kernel.
    distinct = {(k.name, k.target): k for k in kernels if k.target in TARGETS}
    print_table([distinct[key] for key in sorted(distinct)])
    misses = sorted({miss for k in kernels if is_held(k.name) for miss in misses_of(k)}) + absent(kernels)
    for miss in misses:
        print(f"MISS  {miss}")
    print(f"{len(distinct)} rows, {len(misses)} missed")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
