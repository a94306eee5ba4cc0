"""The advice on a missing extra never sends pip to an index for bulkheads itself."""

import shlex
import sys
import tomllib
from importlib import metadata

import pytest
from support import ROOT

from bulkheads.runtime.system.extras import install_command

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", sorted(set(PROJECT["optional-dependencies"]) - {"dev"}))
def test_it_installs_the_libraries_into_this_interpreter(extra):
    libraries = sorted(PROJECT["optional-dependencies"][extra])
    assert shlex.split(install_command(extra)) == [sys.executable, "-m", "pip", "install", *libraries]


def test_a_copy_that_was_never_installed_is_sent_to_its_source(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert install_command("mcp").endswith("pip install '.[mcp]' (in the folder of bulkheads' source)")
