"""What the tests of the manual share: its pages, their code blocks, and a way to run those."""

import ast
import asyncio
import inspect
import re
import shlex
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from pydantic import BaseModel

import bulkheads
from bulkheads import agents
from bulkheads.agents import testing as scripted
from bulkheads.testing import Harness
from support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("examples/*/README.md")])
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def file_name(self):
        """A block that is a whole file names it in its first line."""
        found = re.match(r"# ([\w/]+\.(py|toml))\n", self.text)
        return found and found[1]


def blocks(*pages, language=None):
    for page in pages:
        text = page.read_text()
        for found in _FENCE.finditer(text):
            if language in (None, found[1]):
                yield Block(page, text.count("\n", 0, found.start()) + 1, found[1], found[2])


def prose(page):
    return _FENCE.sub("", page.read_text())


def command_lines(script):
    """The words of each simple command."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word not in ("&&", "|", ";", "(", ")", ">"):
                words.append(word)
            elif words:
                yield words
                words = []


def stated_output(code):
    """What the comments of its `print` lines say."""
    return re.findall(r"^ *print\(.*\) +# (?:prints )?(.*)$", code, re.MULTILINE)


class Page:
    """Runs a page's Python blocks in one module, as a reader would paste them. `start` gives a `Harness`."""

    def __init__(self, path, folder, monkeypatch, capsys):
        self.path, self.folder = path, folder
        self.unrun = list(blocks(path, language="python"))
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        for name in ("start", "astart"):
            stand_in = mock.create_autospec(getattr(bulkheads, name), side_effect=_start_harness)
            monkeypatch.setattr(bulkheads, name, stand_in)
        self._module = self.module("pasted")

    def __getattr__(self, name):
        return getattr(self._module, name)

    def module(self, name, **names):
        """A module that the page presumes."""
        module = types.ModuleType(name)
        vars(module).update(names, __file__=str(self.folder / f"{name}.py"))
        self._monkeypatch.setitem(sys.modules, name, module)
        return module

    def take(self, snippet):
        (block,) = [block for block in self.unrun if snippet in block.text]
        self.unrun.remove(block)
        return block

    def compile(self, snippet, edits=(), **presumed):
        """The block that has `snippet` in it, as a function. Only a fragment is spared its imports."""
        block = self.take(snippet)
        module = self.module(Path(block.file_name).stem) if block.file_name else self._module
        Path(module.__file__).write_text(block.text)
        names = vars(module)
        if "from bulkheads import" not in block.text:
            public = {n: getattr(m, n) for m in (scripted, agents, bulkheads) for n in m.__all__}
            names.update(public | {"Harness": Harness, "BaseModel": BaseModel} | names)
        names.update(presumed)
        text = block.text.replace('__name__ == "__main__"', "True")
        for old, new in dict(edits).items():
            assert old in text
            text = text.replace(old, new)
        code = compile("\n" * block.line + text, self.path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

        def run(**more):
            names.update(more)
            if inspect.iscoroutine(result := eval(code, names)):
                asyncio.run(result)

        run.block = block
        return run

    def run(self, snippet, edits=(), **presumed):
        """Returns the lines that it prints. A whole program's must be those that its comments state."""
        run = self.compile(snippet, edits, **presumed)
        self._capsys.readouterr()
        run()
        printed = self._capsys.readouterr().out.splitlines()
        if stated := stated_output(run.block.text):
            assert printed == stated
        return printed

    def toml(self):
        """The page's tree, as a file."""
        (block,) = blocks(self.path, language="toml")
        file = self.folder / "bulkheads.toml"
        file.write_text(whole_toml(block))
        return file


def whole_toml(block):
    """A block that shows only children stands under a root."""
    return f'name = "app"\n{block.text}' if block.text.startswith("[") else block.text


def _start_harness(tree, state_dir=None, **settings):
    return Harness(tree, **settings)
