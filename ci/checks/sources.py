"""The repository's files, and what its C++ sources include."""

import posixpath
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CPP_SUFFIXES = (".h", ".c", ".cpp", ".cu")

Tree = dict[str, str]  # the text of each file, by its path from the root; empty for a file that is no text


@dataclass(frozen=True)
class Finding:
    path: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.message}"


def read_tree(root: Path) -> Tree:
    """Every file that git tracks, or would."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    contents = {path: (root / path).read_bytes() for path in listed.split("\0") if (root / path).is_file()}
    return {path: "" if b"\0" in data else data.decode(errors="replace") for path, data in contents.items()}


def matches(pattern: str, text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Each match, after the number of its line."""
    for match in re.finditer(pattern, text, re.MULTILINE):
        yield text.count("\n", 0, match.start()) + 1, match


def included_files(tree: Tree, path: str) -> Iterator[tuple[int, str]]:
    """The repository's own files that a source includes, however it spells them, each after its line."""
    for line, match in matches(r'^[ \t]*#[ \t]*include[ \t]*["<](.*?)[">]', tree[path]):
        folders = (posixpath.dirname(path), "", "include")
        candidates = (posixpath.normpath(posixpath.join(folder, match[1])) for folder in folders)
        if found := next((candidate for candidate in candidates if candidate in tree), None):
            yield line, found


def report(findings: list[Finding]) -> int:
    """Prints the findings, and returns the exit status."""
    for finding in findings:
        print(finding)
    return 1 if findings else 0
