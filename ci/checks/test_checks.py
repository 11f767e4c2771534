"""Plants what each check must find."""

import pytest

from layers import forbidden_includes, named_operations
from links import broken_links
from tidy import LEAST_USERS, Plan, Unit


@pytest.mark.parametrize(
    ("source", "header", "allowed"),
    [
        ("optimized/mla/a.cu", "reference/b.h", False),
        ("reference/mla/a.cpp", "optimized/mla/b.h", False),
        ("harness/cli/a.cpp", "emulator/device/b.h", False),
        ("emulator/ptx/a.cpp", "emulator/source/b.h", False),
        ("core/a.h", "harness/types/b.h", False),
        ("optimized/mla/a.cu", "optimized/backend/b.h", False),
        ("optimized/common/a.h", "optimized/mla/b.h", False),
        ("harness/report/a.cpp", "harness/ops/define.h", False),
        ("bench/a.cpp", "property_tests/b.h", False),
        ("harness/report/a.cpp", "harness/ops/registry.h", True),
        ("optimized/mla/a.cu", "optimized/attention/b.h", True),
        ("optimized/backend/a.cpp", "optimized/attention/b.h", True),
        ("harness/backend/worker/a.cpp", "core/mla/b.h", True),
    ],
)
def test_an_include_is_held_to_the_table(source: str, header: str, allowed: bool) -> None:
    tree = {source: f'#include <vector>\n#include "{header}"\n', header: ""}
    found = [(finding.path, finding.line) for finding in forbidden_includes(tree)]
    assert found == ([] if allowed else [(source, 2)])


@pytest.mark.parametrize("line", ['#include "../reference/b.h"', "#  include <reference/b.h>"])
def test_another_spelling_hides_no_include(line: str) -> None:
    [finding] = forbidden_includes({"core/a.cpp": line, "reference/b.h": ""})
    assert str(finding) == "core/a.cpp:1: core may not include reference/b.h"


@pytest.mark.parametrize("path", ["harness/a.cpp", "harness/other/a.h", "optimized/other/a.cu", "a.c"])
def test_a_source_needs_a_known_folder(path: str) -> None:
    assert [finding.path for finding in forbidden_includes({path: ""})] == [path]


def test_only_some_of_the_harness_names_an_operation() -> None:
    text = '// Unlike "topk".\nsay("a \\"topk\\" of rows");\nif (quote == \'"\' && op == "topk") {}\n'
    tree = {"golden/cases/topk/a": "", "harness/run/a.cpp": text, "harness/ops/a.cpp": text}
    assert [(finding.path, finding.line) for finding in named_operations(tree)] == [("harness/run/a.cpp", 3)]


def test_links_anchors_and_citations() -> None:
    docs = "docs"  # spelt so, because the check reads this file too
    tree = {
        f"{docs}/a.md": "# The `top_k` rule, again\n```\n# code [x](no.md)\n```\n# A\n# A\n[x](#a-1)",
        "README.md": f"[x]({docs}/a.md#the-top_k-rule-again) [x]({docs}/) [x](https://a.b/c) `a[i](j)`\n"
        f"[x]({docs}/a.md#code)\n[x]({docs}/b.md)",
        "core/a.h": f"// See {docs}/a.md.\n// See {docs}/c.md.",
    }
    assert list(map(str, broken_links(tree))) == [
        f"README.md:2: {docs}/a.md has no heading #code",
        f"README.md:3: {docs}/b.md does not exist",
        f"core/a.h:2: {docs}/c.md does not exist",
    ]


def test_a_file_gets_only_a_precompiled_header_that_it_includes() -> None:
    users = {f"user{number}.cpp": '#include "large.h"' for number in range(LEAST_USERS)}
    others = {"small.cpp": '#include "small.h"', "maybe.cpp": '#ifdef A\n#include "large.h"\n#endif'}
    tree = {"large.h": '#include "small.h"', "small.h": "", **users, **others}
    plan = Plan(tree, [Unit(path, ()) for path in users | others])
    assert plan.precompiled_for(Unit("user0.cpp", ())) == Unit("large.h", ())
    assert plan.precompiled_for(Unit("user0.cpp", ("-DOTHER",))) is None
    assert [plan.precompiled_for(Unit(path, ())) for path in others] == [None, None]
