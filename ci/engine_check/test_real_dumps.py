"""`attncheck import` on dumps that FlashInfer writes of its own kernels, which run on the emulated GPU."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

_RUNS = {"decode": 5, "paged_prefill": 3, "ragged_prefill": 1, "mla": 2}  # of flashinfer_recording.py


def _attncheck(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "attncheck", *arguments], capture_output=True, text=True)


def _record(folder: Path, *programs: str) -> Path:
    settings = {"LOGLEVEL": "10", "LOGDEST": os.devnull, "DUMP_SAFETENSORS": "1", "DUMP_DIR": str(folder)}
    subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "engine_check.flashinfer_recording", *programs],
        env=os.environ | {f"FLASHINFER_{name}": value for name, value in settings.items()},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return folder


@pytest.fixture(scope="module")
def dump(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return _record(tmp_path_factory.mktemp("dump"), *_RUNS)


def _judged(dump: Path, cases: Path) -> subprocess.CompletedProcess[str]:
    imported = _attncheck("import", dump, "-o", cases)
    assert imported.returncode == 0, imported.stdout + imported.stderr
    return _attncheck("judge", cases)


def test_every_call_passes(dump: Path, tmp_path: Path) -> None:
    judged = _judged(dump, tmp_path)
    assert judged.returncode == 0 and f"{sum(_RUNS.values())} passed" in judged.stdout, judged.stdout


def test_every_call_fails_with_one_element_spoiled(dump: Path, tmp_path: Path) -> None:
    spoiled = shutil.copytree(dump, tmp_path / "dump")
    for path in spoiled.glob("*.run_call*/outputs.safetensors"):
        outputs = {name: tensor.clone() for name, tensor in load_file(path).items()}
        outputs[min(outputs)][1, 2, 3] += 0.1
        save_file(outputs, path)
    judged = _judged(spoiled, tmp_path / "cases")
    assert judged.returncode == 1 and f"0 passed, {sum(_RUNS.values())} failed" in judged.stdout, (
        judged.stdout
    )
    assert judged.stdout.count("out[1,2,3] is") == sum(_RUNS.values())


def test_settings_that_are_not_dumped_raise_no_alarm(tmp_path: Path) -> None:
    imported = _attncheck("import", _record(tmp_path / "dump", "unrecorded"), "-o", tmp_path / "cases")
    assert imported.returncode == 3 and "wrote 1 case" in imported.stdout, imported.stdout
    assert imported.stdout.count("as forward() calls it") == 2 and "fast_decode_plan" in imported.stdout
    assert _attncheck("judge", tmp_path / "cases").returncode == 3
