"""Run a measurement in a process and a directory of its own, within a time, and leave nothing behind."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from work import Figures

HERE = Path(__file__).resolve().parent
_PR_SET_CHILD_SUBREAPER = 36


class Failed(Exception):
    """A measurement gave no figures. The text is the end of its output."""


def adopt_orphans() -> None:
    """Keep whatever a measurement leaves among this process's descendants, where `_sweep` finds it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _sweep() -> None:
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=1)


def run(system: str, measure: str, *, directory: Path, quick: bool, timeout_s: float) -> Figures:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=directory) as scratch:
        line = [sys.executable, str(HERE / "measure.py"), system, measure, scratch, *["--quick"] * quick]
        # xoscar's sub-pools import their actors by name.
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "TMPDIR": scratch, "XOSCAR_DIR": scratch}
        log = Path(scratch, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(line, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(timeout_s)
            problem = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = f"not done after {timeout_s:g} s"
        finally:
            _sweep()
        if problem:
            raise Failed("\n".join([problem, *log.read_text(errors="replace").splitlines()[-15:]]))
        return json.loads(Path(scratch, "figures.json").read_text())
