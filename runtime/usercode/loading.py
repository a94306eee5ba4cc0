"""Finding the user's code in another process, as the host would find it."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, all_suffixes
from types import CodeType, ModuleType
from typing import Any

from ...protocols.class_paths import MAIN_ALIAS, location_of, source_file
from ...protocols.control_frames import Code, Imports
from ...protocols.errors import suggest

_GUARD = 'if __name__ == "__main__":'
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__) + os.sep
_get_code = SourceFileLoader.get_code


class _Adopted:
    """What this process has taken on from its host. It is also the finder of the host's and pinned files."""

    def __init__(self) -> None:
        self.active = False
        self.files: dict[str, str] = {}
        self.main: ModuleType | None = None
        self.imports_running = 0
        self.pinned_files: dict[str, bytes] = {}
        self.pinned_code: dict[str, CodeType] = {}
        self.on_code: Callable[[str, str, CodeType], None] = lambda name, file, code: None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = os.fsdecode(self.pinned_files[name]) if name in self.pinned_files else self.files.get(name)
        if file is None or name == "__main__":
            return None
        if not file or os.path.isdir(file):  # A package with no code, perhaps made up by a test runner.
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [file] if file else []
            return spec
        loader = None if file.endswith(tuple(all_suffixes())) else SourceFileLoader(name, file)
        return importlib.util.spec_from_file_location(name, file, loader=loader)


_adopted = _Adopted()


def current_imports(modules: Iterable[str]) -> Imports:
    """What another process needs in order to import these modules, and the main script, as this one did."""
    path = list(dict.fromkeys(_absolute(entry for entry in sys.path if isinstance(entry, str))))
    files = dict(_adopted.files)  # An actor can host a node of its own.
    for module in modules:
        if (name := location_of(module)[0]) not in ("__main__", MAIN_ALIAS):
            files.update(_off_path(name, path))
    if script := source_file("__main__"):
        files["__main__"] = os.path.abspath(script)
        if name := _main_module_name():
            files[name] = files["__main__"]
    return Imports(
        path=[os.fsencode(entry) for entry in path],
        argv=[os.fsencode(str(argument)) for argument in sys.argv],
        files={name: os.fsencode(file) for name, file in files.items()},
    )


def adopt(imports: Imports) -> None:
    """Take on the host's view. Import our own modules first, since the user's can shadow them afterwards."""
    sys.path[:] = dict.fromkeys([*map(os.fsdecode, imports.path), *sys.path])
    sys.argv[:] = map(os.fsdecode, imports.argv)
    _adopted.files = {name: os.fsdecode(file) for name, file in imports.files.items()}
    if not _adopted.active:
        _adopted.active = True
        sys.meta_path.insert(0, _adopted)
        SourceFileLoader.get_code = _get_pinned_code  # type: ignore[method-assign,assignment]


def pin(code: Code) -> None:
    """From now on, these files hold this code whatever is on disk. An earlier pin of a file stands."""
    for file, compiled in code.compiled.items():
        if (name := os.fsdecode(file)) not in _adopted.pinned_code:
            _adopted.pinned_code[name] = marshal.loads(compiled)


def find_in(files: dict[str, bytes]) -> None:
    """Find these modules where they were when they were pinned, even if their files are gone."""
    _adopted.pinned_files = files


def pinned(files: dict[str, bytes]) -> Code:
    """For another interpreter to `pin`."""
    compiled = {os.fsencode(file): marshal.dumps(code) for file, code in _adopted.pinned_code.items()}
    return Code(files, compiled)


def report_code_to(listener: Callable[[str, str, CodeType], None]) -> None:
    """It gets the name, the file and the code of each module that is about to run."""
    _adopted.on_code = listener


def is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in file


def is_loaded(path: str) -> bool:
    """Whether the module of "module:Class" has been imported."""
    module = location_of(path)[0]
    return _adopted.main is not None if module == "__main__" else module in sys.modules


def _get_pinned_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    if code := _adopted.pinned_code.get(loader.path) or _get_fresh_code(loader, name):
        _adopted.on_code(name, loader.path, code)
    return code


def _get_fresh_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Python's cache misses an edit that keeps a file's size and its second, which a reload must not."""
    if is_installed(loader.path):
        return _get_code(loader, name)  # an image's files may all have one time, and compiling them is slow
    with contextlib.suppress(OSError, NotImplementedError):
        cache = importlib.util.cache_from_source(loader.path)
        if 0 <= os.stat(loader.path).st_mtime - os.stat(cache).st_mtime < 1:
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
    return _get_code(loader, name)


def is_importing() -> bool:
    """Whether `resolve` is running the top level of a user's module."""
    return _adopted.imports_running > 0


def resolve(path: str) -> Any:
    """Import "module:Class.Inner". The module "__main__" is the host's main script.

    Raises `ImportError` if it cannot be found or tries to exit, or else whatever its module raises.
    """
    module_name, qualified_name = location_of(path)
    found: Any = _import(module_name)
    module = found
    for name in qualified_name.split(".") if qualified_name else ():
        try:
            found = getattr(found, name)
        except AttributeError:
            raise ImportError(f"Cannot load {path!r}: {_why_missing(module, found, name)}") from None
    return found


def _absolute(entries: Iterable[str]) -> Iterator[str]:
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # The working directory has been removed.
            yield os.path.abspath(entry)


def _main_module_name() -> str:
    """The name given to `python -m`, if that is how this process began."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return spec.name if spec and spec.name not in ("__main__", MAIN_ALIAS) else ""


def _off_path(module: str, search: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Where a module and its packages came from, for each that a search would miss or mistake."""
    parts = module.split(".")
    for depth, part in enumerate(parts, 1):
        name = ".".join(parts[:depth])
        spec = PathFinder.find_spec(part, search)
        search = list(spec.submodule_search_locations or ()) if spec else []
        loaded = sys.modules.get(name)
        directories = list(_absolute(getattr(loaded, "__path__", ())))
        if os.path.isfile(file := source_file(name)):
            if not (spec and spec.origin and os.path.realpath(spec.origin) == os.path.realpath(file)):
                yield name, os.path.abspath(file)
                search = directories
        elif spec is None and name != module and (loaded or module in sys.modules):
            yield name, directories[0] if directories else ""
            search = directories[:1]


def _import(name: str) -> ModuleType:
    is_main = name in ("__main__", MAIN_ALIAS)
    if not _adopted.active and (is_main or name == _main_module_name()):
        return sys.modules["__main__"]
    _adopted.imports_running += 1
    try:
        return _load_main() if is_main else importlib.import_module(name)
    except SystemExit as error:
        what = _adopted.files.get("__main__") if is_main else name
        raise ImportError(
            f"{what!r} called sys.exit({error.code!r}) while it was being imported. "
            f"Actors import it too, so move what only the program should do under `{_GUARD}`."
        ) from error
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, but one that it imports is not.
        raise ModuleNotFoundError(_why_not_found(error.name or name), name=error.name) from None
    finally:
        _adopted.imports_running -= 1


def _load_main() -> ModuleType:
    if _adopted.main is not None:
        return _adopted.main
    script = _adopted.files.get("__main__")
    if not script:
        raise ImportError(
            "The host has no main script: it is a REPL, a notebook or `python -c`. "
            "Move the class to a .py file and import it."
        )
    if names := [name for name, file in _adopted.files.items() if file == script and name != "__main__"]:
        # Under `python -m` it has a real name, which its relative imports need.
        _install_main(module := importlib.import_module(names[0]))
        return module
    previous = sys.modules["__main__"]
    module = ModuleType(MAIN_ALIAS)
    module.__file__ = script
    _install_main(module)  # First, since dataclasses and pydantic look a class's module up as it is made.
    try:
        code = _adopted.pinned_code.get(script) or _compile_script(script)
        _adopted.on_code(MAIN_ALIAS, script, code)
        exec(code, vars(module))
    except BaseException:
        _install_main(previous)
        _adopted.main = None
        raise
    return module


def _install_main(module: ModuleType) -> None:
    _adopted.main = sys.modules["__main__"] = sys.modules[MAIN_ALIAS] = module


def _compile_script(script: str) -> CodeType:
    if os.path.isfile(archive := os.path.dirname(script)):
        import zipimport

        return zipimport.zipimporter(archive).get_code("__main__")
    with open(script, "rb") as file:
        return compile(file.read(), script, "exec", dont_inherit=True)


def _why_not_found(name: str) -> str:
    package = name.rpartition(".")[0]
    searched = getattr(sys.modules.get(package), "__path__", None) if package else sys.path
    if searched is None:
        return f"No module named {name!r}: {package!r} is not a package. Write the actor as 'module:Class'."
    return (
        f"No module named {name!r}. Looked in: {', '.join(map(str, searched)) or 'no directory'}. "
        "Check the spelling, install it, or put its directory on sys.path before the node starts."
    )


def _why_missing(module: ModuleType, owner: object, name: str) -> str:
    file = getattr(module, "__file__", None) or module.__name__
    if owner is module and name in _classes_under_guard(file):
        return f"{file} defines {name} under `{_GUARD}`, which actors do not run. Move it above that line."
    where = file if owner is module else getattr(owner, "__qualname__", repr(owner))
    classes = {key.lower(): key for key in dir(owner) if key[0] != "_" and _is_class(owner, key)}
    if nearest := difflib.get_close_matches(name.lower(), classes, n=1):
        return f"{where} has no {name!r}. Did you mean {classes[nearest[0]]!r}?"
    return f"{where} has no {name!r}." + (f" {suggest(name, classes.values())}" if classes else "")


def _is_class(owner: object, name: str) -> bool:
    return isinstance(getattr(owner, "__dict__", {}).get(name), type)


def _classes_under_guard(file: str) -> set[str]:
    import ast

    try:
        with open(file, "rb") as source:
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return set()
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    return {node.name for guard in guards for node in ast.walk(guard) if isinstance(node, ast.ClassDef)}
