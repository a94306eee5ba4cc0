"""What lies beside the code cannot keep a sandboxed actor from starting."""

import os
import subprocess
import sys

import pytest

from bulkheads import Sandbox
from bulkheads.runtime.sandbox import paths
from bulkheads.runtime.sandbox.landlock import READ

# Without capabilities, so that root too is refused what a folder's mode refuses.
GRANTS = """
import sys
from pathlib import Path
from bulkheads.protocols.specs import Sandbox
from bulkheads.runtime.sandbox import kernel, paths

project = Path(sys.argv[1])
sys.path[:] = [str(project)]
kernel.drop_privileges()
for path, rights in paths.grants(Sandbox(), project / ".state", project / ".state/workspace", []):
    if rights == paths.READ and Path(path).is_relative_to(project):
        print(Path(path).relative_to(project))
"""


@pytest.mark.cold
@pytest.mark.skipif(sys.platform != "linux", reason="a sandbox needs Linux")
def test_entries_that_cannot_be_examined_are_passed_over(tmp_path):
    (tmp_path / "package").mkdir()
    for file in ("main.py", "package/module.py", "secret"):
        (tmp_path / file).touch()
    (tmp_path / "pgdata").mkdir(mode=0)
    os.symlink("pgdata/base", tmp_path / "behind")
    os.symlink("loop", tmp_path / "loop")
    os.symlink("loop.py", tmp_path / "loop.py")
    try:
        granted = subprocess.check_output([sys.executable, "-c", GRANTS, tmp_path], text=True, timeout=30)
    finally:
        (tmp_path / "pgdata").chmod(0o700)
    assert sorted(granted.split()) == ["main.py", "package/module.py"]


def test_the_certificates_that_it_is_told_of_are_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path / 'one'}:{tmp_path / 'two'}")
    granted = dict(paths.grants(Sandbox(), tmp_path / "state", tmp_path / "state/own", []))
    assert [granted[str(tmp_path / name)] for name in ("ca.pem", "one", "two")] == [READ] * 3
