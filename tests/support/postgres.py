"""A real PostgreSQL server, which listens only on a socket in a folder of its own."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest

from support import until


def _programs():
    found = [*map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    if found[0]:
        return Path(found[0]).resolve().parent
    why = "These tests need PostgreSQL's `initdb`, on PATH or where Debian puts it."
    if os.environ.get("BULKHEADS_REQUIRE_POSTGRES"):
        pytest.fail(why)
    warnings.warn(f"Skipped. {why}", stacklevel=1)  # pytest prints warnings, but not reasons for skips
    return pytest.skip(why)


@contextlib.contextmanager
def postgres():
    """Gives the URL for SQLAlchemy."""
    programs = _programs()
    # The run's own temporary folder may be closed to the server's user.
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(folder, user.pw_uid, user.pw_gid)
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        create = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "test",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--locale=C",
            "-N",
        ]
        subprocess.run(create, check=True, timeout=100, **options)
        serve = [programs / "postgres", "-D", "data", "-F", "-h", "", "-k", folder, "-p", "5432"]
        with subprocess.Popen(serve, **options) as server:
            try:
                ask = [
                    programs / "pg_isready",
                    "-q",
                    "-h",
                    folder,
                    "-p",
                    "5432",
                    "-U",
                    "test",
                    "-d",
                    "postgres",
                ]
                until(lambda: subprocess.run(ask, timeout=30).returncode == 0)
                yield f"postgresql+psycopg://test@/postgres?host={folder}&port=5432"
            finally:
                server.send_signal(signal.SIGQUIT)
