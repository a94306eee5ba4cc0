"""The real Pydantic AI and its Anthropic client, against the scripted model."""

import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.sdk, pytest.mark.slow]

EXAMPLE = ROOT / "examples" / "foreign_agent"


def test_a_killed_run_resumes(tmp_path):
    command = [sys.executable, EXAMPLE / "offline.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "The model is asked for turn 0.",
        "The model is asked for turn 1.",
        "SIGKILL, during the run.",
        "The model is asked for turn 1.",
        "SIGKILL, after the run.",
        "Your order was charged twice, not yet shipped. You are number 1 for billing.",
        "Restarts: 2. Requests refused: 0.",
    ]
