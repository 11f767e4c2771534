"""python run_page.py PAGE: follows a page of the manual in the current folder, as its reader would.

| block  | what is done with it                                                                    |
|--------|-----------------------------------------------------------------------------------------|
| `sh`   | runs in one shell, and must end with status 0, or the N of `<!-- status N -->` above it |
| `text` | its lines must be in the last `sh` block's output, in order; numbers and `...` may vary |
| `diff` | is applied to the file that its first line names                                        |
| `yaml` | each attncheck command in it must be one that the page has run                          |

A block below `<!-- not run -->` is passed over.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = r"-?\b\d+(?:\.\d+)?(?:e[-+]\d+)?\b"


class Mismatch(Exception):
    """What happened is not what the page says."""


def pattern_of(line: str) -> str:
    """Cases and times differ between releases and machines, so any number will do. A 0 must stay 0."""
    parts = re.split(rf"(\.\.\.|{NUMBER}|\s+)", line.strip())
    for i in range(0, len(parts), 2):
        parts[i] = re.escape(parts[i])
    for i in range(1, len(parts), 2):
        is_count = parts[i] == "0" and re.match(" (failed|weak|skipped)", "".join(parts[i + 1 : i + 4]))
        parts[i] = {"...": r"[\s\S]*?"}.get(
            parts[i], r"\s+" if parts[i].isspace() else r"\b0" if is_count else NUMBER
        )
    return "".join(parts)


def expect_lines(shown: str, output: str) -> None:
    start = 0
    for line in filter(str.strip, shown.splitlines()):
        found = re.compile(pattern_of(line)).search(output, start)
        if found is None:
            raise Mismatch(f"the output lacks the line\n{line}\nIt was:\n{output}")
        start = found.end()


def apply_diff(diff: str, folder: Path) -> None:
    heading, *lines = diff.splitlines()
    path = folder / heading.removeprefix("--- ")
    old, new = ("".join(line[1:] + "\n" for line in lines if line[0] in marks) for marks in (" -", " +"))
    text = path.read_text()
    if text.count(old) != 1:
        raise Mismatch(
            f"{path.name} has these lines {text.count(old)} times, and must have them once:\n{old}"
        )
    path.write_text(text.replace(old, new))


class Shell:
    """Its variables and its folder last from one block to the next."""

    def __init__(self, state: Path) -> None:
        self.folder = Path.cwd()
        self._state = state
        (state / "variables").touch()

    def run(self, commands: str, status: int) -> str:
        keep = 'export -p >"$0/variables"; pwd >"$0/folder"'
        script = f"source \"$0/variables\"\ntrap '{keep}' EXIT\nset -ae\n{commands}"
        ran = subprocess.run(
            ["bash", "-c", script, self._state],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if ran.returncode != status:
            raise Mismatch(f"the status is {ran.returncode}, but must be {status}:\n{commands}{ran.stdout}")
        self.folder = Path((self._state / "folder").read_text().rstrip("\n"))
        return ran.stdout


def follow(page: Path, shell: Shell) -> None:
    text = page.read_text()
    output = ""
    commands: list[str] = []
    for block in BLOCK.finditer(text):
        note, language, body = block[1] or "", block[2], block[3]
        try:
            if note == "not run":
                continue
            if language == "sh":
                start = time.monotonic()
                output = shell.run(body, int(note.removeprefix("status ") or 0))
                commands += body.splitlines()
                print(f"{time.monotonic() - start:5.1f} s  {commands[-1]}", flush=True)
            elif language == "text":
                expect_lines(body, output)
            elif language == "diff":
                apply_diff(body, shell.folder)
            elif language == "yaml":
                for command in set(re.findall(r"attncheck run .*", body)) - set(commands):
                    raise Mismatch(f"the page never runs {command}")
            else:
                raise Mismatch("a block must be sh, text, diff or yaml, or be marked as not run")
        except Mismatch as mismatch:
            line = text.count("\n", 0, block.start()) + 1
            sys.exit(f"{page}:{line}: {mismatch}")
    if not commands:
        sys.exit(f"{page} has no commands")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        follow(Path(sys.argv[1]), Shell(Path(scratch)))
