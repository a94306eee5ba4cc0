"""A host describes its imports, and a fresh interpreter in another directory adopts them."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
import zipapp
from pathlib import Path

import pytest

from bulkheads.runtime.usercode import loading

ADOPTER = """
import sys, msgspec
from bulkheads.protocols.class_paths import class_path
from bulkheads.protocols.control_frames import Imports
from bulkheads.runtime.usercode.loading import adopt, is_importing, resolve
adopt(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Imports))
try:
    print({expression})
except ImportError as error:
    print(error)
"""

DESCRIBE = """
if __name__ == "__main__":
    import sys, msgspec
    from bulkheads.runtime.usercode import loading
    sys.stdout.buffer.write(msgspec.msgpack.encode(loading.current_imports({modules!r})))
"""


def write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text))


def host(source: str = "", *modules: str) -> str:
    return textwrap.dedent(source) + DESCRIBE.format(modules=modules)


def elsewhere(directory: Path, host_arguments: list[str], expression: str) -> str:
    imports = subprocess.check_output([sys.executable, *host_arguments], cwd=directory)
    command = [sys.executable, "-P", "-c", ADOPTER.format(expression=expression)]
    return subprocess.check_output(command, input=imports, cwd="/").decode().strip()


@pytest.mark.parametrize("script", ["app.py", "no-suffix"])
def test_the_main_script_is_loaded_once_without_its_guarded_part(tmp_path: Path, script: str) -> None:
    source = """
        import sys
        from bulkheads.runtime.usercode.loading import is_importing
        if is_importing():
            print("importing", __name__, sys.argv[1:])
        class Outer:
            class Inner: pass
    """
    write(tmp_path, {script: host(source)})
    expression = (
        "class_path(resolve('__main__:Outer.Inner')),"
        "resolve('__main__:Outer') is sys.modules['__main__'].Outer, is_importing()"
    )
    assert elsewhere(tmp_path, [script, "-x"], expression).splitlines() == [
        "importing __mp_main__ ['-x']",
        "__main__:Outer.Inner True False",
    ]


def test_a_main_module_keeps_its_relative_imports(tmp_path: Path) -> None:
    source = """
        from . import sibling
        class A: pass
        if __name__ == "__main__":
            from bulkheads.runtime.usercode.loading import resolve
            assert resolve("pkg.app:A") is A
    """
    write(tmp_path, {"pkg/__init__.py": "", "pkg/sibling.py": "", "pkg/app.py": host(source)})
    assert elsewhere(tmp_path, ["-m", "pkg.app"], "resolve('__main__:A') is resolve('pkg.app:A')") == "True"


def test_a_zipped_application_is_loaded(tmp_path: Path) -> None:
    write(tmp_path, {"app/__main__.py": host("class A: pass")})
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    assert elsewhere(tmp_path, ["app.pyz"], "resolve('__main__:A').__name__") == "A"


def test_the_working_directory_on_the_path_is_made_absolute(tmp_path: Path) -> None:
    write(tmp_path, {"nearby.py": "class A: pass"})
    assert elsewhere(tmp_path, ["-c", host()], "resolve('nearby:A').__name__") == "A"


@pytest.mark.parametrize(
    ("name", "file", "wanted"),
    [
        ("plugin", "hidden/code.py", "plugin"),
        ("decoy", "hidden/code.py", "decoy"),
        ("made.up.plugin", "hidden/code.py", "made.up.plugin"),
        ("plugins", "hidden/__init__.py", "plugins.code"),
    ],
)
def test_modules_that_the_path_does_not_lead_to_are_found(
    tmp_path: Path, name: str, file: str, wanted: str
) -> None:
    source = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location({name!r}, {file!r})
        sys.modules[{name!r}] = importlib.util.module_from_spec(spec)
    """
    write(tmp_path, {"hidden/__init__.py": "", "hidden/code.py": "class A: pass", "decoy.py": ""})
    assert elsewhere(tmp_path, ["-c", host(source, wanted)], f"resolve('{wanted}:A').__module__") == wanted


def test_modules_on_the_path_need_no_file() -> None:
    assert not {"json", "json.decoder", "sys"} & set(loading.current_imports(["json.decoder", "sys"]).files)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("absent.module:A", "No module named 'absent'. Looked in: {directory}"),
        ("shop.Counter:A", "'shop' is not a package"),
        ("needy:A", "No module named 'its_dependency'"),
        ("shop:counter", "shop.py has no 'counter'. Did you mean 'Counter'?"),
        ("shop:Counter.Inner", "Counter has no 'Inner'"),
        ("shop:Zebra", "Choose from: Counter"),
        ("__main__:Late", 'defines Late under `if __name__ == "__main__":`'),
        ("quits:A", "'quits' called sys.exit(4) while it was being imported"),
    ],
)
def test_errors_name_the_cause(tmp_path: Path, path: str, said: str) -> None:
    files = {
        "app.py": host("if __name__ == '__main__':\n    class Late: pass"),
        "shop.py": "class Counter: pass",
        "needy.py": "import its_dependency",
        "quits.py": "raise SystemExit(4)",
    }
    write(tmp_path, files)
    assert said.format(directory=tmp_path.resolve()) in elsewhere(tmp_path, ["app.py"], f"resolve({path!r})")


def test_a_host_without_a_script_is_explained(tmp_path: Path) -> None:
    assert "Move the class to a .py file" in elsewhere(tmp_path, ["-c", host()], "resolve('__main__:A')")


def test_in_the_host_main_is_the_real_one() -> None:
    assert loading.resolve("__main__:__dict__") is vars(sys.modules["__main__"])
    assert loading.resolve("os:PathLike") is os.PathLike
    assert not loading.is_importing()
