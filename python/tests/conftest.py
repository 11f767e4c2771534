import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command():
    """Runs the attncheck command, with this folder's modules importable."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "attncheck", *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


@pytest.fixture(scope="session")
def nvcc(tmp_path_factory):
    @functools.cache
    def compile_library(source, *options):
        library = tmp_path_factory.mktemp("nvcc") / "mine.so"
        includes = ["-I", ROOT, "-I", ROOT / "include"]
        common = ["-shared", "-Xcompiler", "-fPIC", "-lineinfo", *includes]
        subprocess.run(["nvcc", *common, *options, source, "-o", library], check=True)
        return library

    return compile_library
