"""The README's example and the tutorial, followed step by step on real processes."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import COMMAND
from support.docs import DOCS, ROOT, blocks, stated_output

from bulkheads import NodeDown, cli, connect
from bulkheads.testing import plugin

ID = r"\b[0-9a-f]{20}\b"
VARYING = re.compile(rf"{ID}|pid \d+|\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d|in \d+\.\d\ds( \([\d:]+\))?")


@pytest.mark.parametrize(
    ("place", "logged"), [(0, "SIGSEGV"), pytest.param(1, "SIGKILL", marks=pytest.mark.slow)]
)
def test_the_readmes_examples_survive_their_deaths(tmp_path, place, logged):
    block = list(blocks(ROOT / "README.md", language="python"))[place]
    (tmp_path / "example.py").write_text(block.text)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (0, stated_output(block.text))
    assert logged in done.stderr


@pytest.fixture
def terminal(tmp_path, monkeypatch, capsys):
    """Runs a command, and returns what it shows. Only what starts a node gets an interpreter of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(program, *args):
        if program == "python" or args[0] == "run":
            command = [{"python": sys.executable, "bulkheads": COMMAND}[program], *args]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout
        if program == "pytest":
            pytest.main(list(args), plugins=[plugin])
        else:
            assert program == "bulkheads"
            with contextlib.suppress(SystemExit):
                cli.main(args)
        return "".join(capsys.readouterr())

    yield run
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    with contextlib.suppress(NodeDown), connect(tmp_path / ".bulkheads", wait_s=0) as node:
        node.stop()


def test_the_tutorial_gives_the_output_that_it_shows(terminal):
    install, *steps = blocks(DOCS / "tutorial.md")
    assert "pip install" in install.text
    real_ids = {}
    for block in steps:
        if block.language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*?)(?=\$|\Z)", block.text, re.M):
                output = terminal(*(real_ids.get(word, word) for word in shlex.split(command)))
                assert re.fullmatch(_pattern(shown), _steady(output), re.DOTALL), f"{command}\n{output}"
                real_ids.update(zip(re.findall(ID, shown), re.findall(ID, output), strict=True))
        elif block.language == "diff":
            _, old, new = (line[1:] for line in block.text.splitlines())
            file = Path(block.file_name)
            file.write_text(file.read_text().replace(old, new))
        else:
            Path(block.file_name).write_text(block.text)
    assert real_ids


def _steady(text):
    return re.sub(" +", " ", VARYING.sub("*", text))


def _pattern(shown):
    """A line of three dots stands for any lines, and the reader's folder for any folder."""
    return ".*".join(map(re.escape, re.split(r"\n\.\.\.\n|/home/you/shop", _steady(shown))))
