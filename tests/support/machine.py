"""What this machine lets a test do."""

import shutil
import subprocess
import sys

import pytest

from bulkheads.runtime.sandbox import landlock

can_confine = pytest.mark.skipif(
    sys.platform != "linux" or landlock.version() < 6, reason="a sandbox needs Linux 6.12 with Landlock"
)


can_unshare = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.call(["unshare", "-rmpf", "--mount-proc", "true"]) != 0,
    reason="needs user namespaces",
)
