"""Real uvicorn on a loopback port."""

import contextlib
import socket
import subprocess
import sys

import httpx
import psutil

from support import is_alive, until


@contextlib.contextmanager
def uvicorn(folder, *options, workers=1):
    """Serve `app:app` from the folder, and give the process, a client and the path of its log."""
    log = folder / "uvicorn.log"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(port), "--workers", str(workers)]
    command += ["--timeout-worker-healthcheck", "60", *options]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):

        def is_up():
            assert server.poll() is None and "startup failed" not in log.read_text(), log.read_text()
            return log.read_text().count("startup complete") >= workers and is_listening(port)

        try:
            until(is_up, 60)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
                yield server, client, log
        finally:
            family = descendants(server.pid) if server.poll() is None else []
            server.terminate()
            try:
                until(lambda: not any(is_alive(process.pid) for process in family))
            finally:
                for process in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)
