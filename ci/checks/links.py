"""Checks the manual's relative links and their anchors, and the pages of docs/ that other files cite."""

import posixpath
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from sources import Finding, Tree, matches, read_tree, report

LINK = r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)"
CITATION = r"(?<![\w/.-])docs/[\w/.-]+\.md(#[\w-]+)?"


def blanked(pattern: str, text: str) -> str:
    """The text without what matches, and with its lines where they were."""
    return re.sub(pattern, lambda match: "\n" * match[0].count("\n"), text, flags=re.MULTILINE | re.DOTALL)


def without_code_blocks(page: str) -> str:
    return blanked(r"^ *```.*?^ *```", page)


def anchors_of(page: str) -> set[str]:
    """As GitHub makes them from the headings."""
    anchors = set(re.findall(r'<a (?:id|name)="(.*?)"', page))
    repeats = Counter[str]()
    for heading in re.findall(r"^#+ +(.*?) *$", without_code_blocks(page), re.MULTILINE):
        anchor = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{repeats[anchor]}" if repeats[anchor] else anchor)
        repeats[anchor] += 1
    return anchors


def references(path: str, text: str) -> Iterator[tuple[int, str, str]]:
    """The line, the path from the root and the anchor of each."""
    if not path.endswith(".md"):
        for line, match in matches(CITATION, text):
            target, _, anchor = match[0].partition("#")
            yield line, target, anchor
        return
    for line, match in matches(LINK, blanked(r"`[^`\n]*`", without_code_blocks(text))):
        target, _, anchor = unquote(match[1] or match[2]).partition("#")
        if not re.match(r"[a-z]+:", target):
            whole = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
            yield line, whole if target else path, anchor


def broken_links(tree: Tree) -> Iterator[Finding]:
    folders = {str(folder) for path in tree for folder in Path(path).parents}
    for path, text in tree.items():
        for line, target, anchor in references(path, text):
            if target not in tree and target not in folders:
                yield Finding(path, line, f"{target} does not exist")
            elif anchor and target.endswith(".md") and anchor not in anchors_of(tree[target]):
                yield Finding(path, line, f"{target} has no heading #{anchor}")


if __name__ == "__main__":
    sys.exit(report(list(broken_links(read_tree(Path.cwd())))))
