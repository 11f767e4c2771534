"""Checks what each folder includes, and that the stages name no operation. See docs/architecture.md."""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sources import CPP_SUFFIXES, Finding, Tree, included_files, matches, read_tree, report

GROUPS = ("attention", "mla", "cache", "indexer", "speculative")

# Besides these, a folder may include itself, core and include. A name is a file, or a folder with all below
# it. The groups of optimized count as the one folder optimized/GROUP.
MAY_INCLUDE = {
    "include": "",
    "core": "",
    "reference": "",
    "emulator/device": "",
    "emulator/source": "emulator/device",
    "emulator/ptx": "emulator/device",
    "emulator/runtime": "emulator/ptx emulator/device",
    "optimized/gpu": "emulator/source emulator/device",
    "optimized/common": "optimized/gpu",
    "optimized/GROUP": "optimized/gpu optimized/common",
    "optimized/backend": "optimized emulator/source emulator/device",
    "harness/types": "reference/arithmetic.h",
    "harness/generate": "harness/types",
    "harness/backend": "harness/types",
    "harness/check": "harness/types",
    "harness/judge": "harness/types reference",
    "harness/diagnose": "harness/types harness/check",
    "harness/mutate": "harness/types",
    "harness/locate": "harness/types harness/check harness/mutate",
    "harness/ops": "harness/types harness/generate harness/judge harness/diagnose reference",
    "harness/baseline": "harness/types harness/generate harness/check harness/ops/input_contents.h",
    "harness/run": (
        "harness/types harness/generate harness/check harness/diagnose harness/backend harness/ops "
        "harness/baseline harness/mutate harness/locate"
    ),
    "harness/report": "harness/types harness/run harness/ops/registry.h",
    "harness/import": "harness/types harness/check harness/backend harness/run harness/ops/registry.h",
    "harness/cli": "harness faults",
    "harness/python": "harness reference/speculative/engine_rules.h",
    "faults": (
        "reference harness/types harness/generate harness/check harness/backend harness/ops harness/run"
    ),
    "property_tests": "reference emulator optimized harness faults",
    "bench": "reference emulator optimized harness faults",
    "examples": "",
}

# The rest of the harness holds for every operation.
MAY_NAME_OPERATIONS = ("harness/ops", "harness/import", "harness/cli", "harness/python")
COMMENT_OR_LITERAL = r"""//.*|'(?:\\.|[^'\\\n])'|"((?:\\.|[^"\\\n])*)["]"""


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def with_groups_as_one(path: str) -> str:
    return re.sub(f"^optimized/({'|'.join(GROUPS)})/", "optimized/GROUP/", path)


def forbidden_includes(tree: Tree) -> Iterator[Finding]:
    for path in (path for path in tree if path.endswith(CPP_SUFFIXES)):
        folder = next((folder for folder in MAY_INCLUDE if is_under(with_groups_as_one(path), folder)), None)
        if folder is None:
            here = posixpath.dirname(path) or "the root"
            yield Finding(
                path, 1, f"no source belongs in {here}: move it, or add a row to ci/checks/layers.py"
            )
            continue
        allowed = [folder, "core", "include", *MAY_INCLUDE[folder].split()]
        for line, included in included_files(tree, path):
            if not any(is_under(with_groups_as_one(included), name) for name in allowed):
                yield Finding(path, line, f"{folder} may not include {included}")


def named_operations(tree: Tree) -> Iterator[Finding]:
    """Finds a string literal that is an operation's whole name. Comments and messages may speak of one."""
    operations = {path.split("/")[2] for path in tree if is_under(path, "golden/cases")}  # a folder for each
    if not operations:
        yield Finding("golden/cases", 1, "has no folders from which to learn the operations' names")
    for path, text in tree.items():
        if not is_under(path, "harness") or any(is_under(path, folder) for folder in MAY_NAME_OPERATIONS):
            continue
        for line, match in matches(COMMENT_OR_LITERAL, text):
            if match[1] in operations:
                yield Finding(
                    path, line, f"names the operation {match[1]}: make this a property of Operation"
                )


if __name__ == "__main__":
    files = read_tree(Path.cwd())
    sys.exit(report([*forbidden_includes(files), *named_operations(files)]))
