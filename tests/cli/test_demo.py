import contextlib
import os
import pty
import subprocess
import sys

import pytest

from bulkheads.cli.demo import corpus

DEMO = [sys.executable, "-m", "bulkheads.cli", "demo"]


def demo(folder, env=None):
    return subprocess.run([*DEMO, folder], env=env, capture_output=True, text=True, timeout=110)


def test_an_awkward_folder_is_indexed_the_same_under_fire(tmp_path):
    (tmp_path / "zoo.py").write_text("import walrus\n# narwhal narwhal\n")
    (tmp_path / "[bold]\x1b[2J\n.txt").write_text("pangolin\n")
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**32)
    with open(os.fsencode(tmp_path) + b"/caf\xe9", "wb") as file:
        file.write(b"axolotl \xff\n")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to(tmp_path)

    done = demo(tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("back in") == 9
    for expected in (
        "5 files, 4 lines",
        "skipped: 2",
        "narwhal",
        "walrus",
        r"caf\xe9",
        r"[bold]\x1b[2J\n.txt",
    ):
        assert expected in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.slow
def test_a_terminal_shows_the_tree_and_a_wrong_index_fails(tmp_path):
    """Sabotage: a restarted actor is not given its state."""
    (tmp_path / "sitecustomize.py").write_text(
        "from bulkheads.runtime.worker.state import ActorState\n"
        "load = ActorState.load\n"
        "ActorState.load = lambda self, name, stored, new: load(self, name, None, new)\n"
    )
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text("word\n")
    ours, theirs = pty.openpty()
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TERM": "xterm", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen([*DEMO, tmp_path], env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(65536):
                screen += chunk
    assert process.returncode == 1
    for expected in ("├─ parser", "frozen", "The two indexes differ."):
        assert expected in screen.decode()


def test_an_empty_or_missing_folder_is_named(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        done = demo(folder)
        assert done.returncode
        assert str(folder) in done.stderr
        assert "Traceback" not in done.stderr


def test_a_large_input_is_cut_and_says_so(tmp_path):
    for number in range(corpus.MAX_BYTES // corpus.MAX_FILE_BYTES + 1):
        (tmp_path / str(number)).write_bytes(b"a" * (corpus.MAX_FILE_BYTES + 1))
    found = corpus.gather(tmp_path)
    assert sum(len(document.data) for document in found.documents) == corpus.MAX_BYTES
    cut, shortened = found.caveats()
    assert "cut" in cut
    assert "only as far as" in shortened


def test_the_default_is_the_standard_library_alone():
    names = [document.name for document in corpus.gather(None).documents]
    assert "json/decoder.py" in names
    assert all(name.endswith(".py") and "site-packages" not in name for name in names)
