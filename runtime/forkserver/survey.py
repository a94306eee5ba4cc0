"""A throwaway fork imports an actor's class, and reports the user's code and what each library did.

Only running the import is exact: statements do not show what is imported under a condition or by name.
The hooks that are set here are never removed, since the process ends once it has reported.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import contextlib
import importlib.util
import itertools
import logging
import marshal
import os
import pkgutil
import random
import sys
import traceback
from _thread import get_ident
from collections.abc import Callable, Iterator, Sequence
from importlib import _bootstrap
from importlib.machinery import ExtensionFileLoader
from types import CodeType, FunctionType
from typing import Any

from ...protocols.class_paths import MAIN_ALIAS
from ..system import processes
from ..usercode import loading
from ..worker import log_capture
from . import seeds, slow_imports
from .sharing import ImportReport, Library
from .snapshots import Snapshot, globals_of

_SIGNALS = tuple(_signal.valid_signals())
_OURS = __name__.partition(".")[0]
_HARMLESS_DRAWS = {"opentelemetry.context", "openai.lib.bedrock"}
"""The models' SDKs import them. Each draws keys that only tell values apart within one process."""


def survey(paths: Sequence[str]) -> ImportReport:
    """Covers the first class, and any other whose module that one imports. Raises what the import does."""
    logging.Logger.callHandlers = lambda self, record: None  # type: ignore[method-assign]
    sys.setrecursionlimit(2 * sys.getrecursionlimit())  # each import now takes our frames as well
    watcher = _Watcher(_own_packages(paths))
    with seeds.noting_generators():
        watcher.load(paths[0])
        for path in paths[1:]:
            if loading.is_loaded(path):
                with contextlib.suppress(Exception):  # it gets a survey of its own
                    watcher.load(path)
    return watcher.finish()


def _own_packages(paths: Sequence[str]) -> set[str]:
    """An application that is installed is still the user's: all of the distribution that has its actors."""
    own = {path.partition(":")[0].partition(".")[0] for path in paths}
    own -= {_OURS, "__main__", *sys.stdlib_module_names}
    for name in list(own):
        with contextlib.suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(name)
            for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
                if loading.is_installed(place):
                    own |= _distributed_with(name, os.path.dirname(place))
    return own


def _distributed_with(package: str, directory: str) -> set[str]:
    """`importlib.metadata` would be loaded unwatched, and takes seconds over a large environment."""
    found = set()
    for entry in os.listdir(directory):
        if entry.endswith(".dist-info"):
            with contextlib.suppress(OSError), open(os.path.join(directory, entry, "RECORD"), "rb") as record:
                names = {os.fsdecode(line.partition(b"/")[0].partition(b".")[0]) for line in record}
                found |= names if package in names else set()
    return found - {_OURS}


class _Watcher:
    def __init__(self, own: set[str]) -> None:
        self._own = own
        self._report = ImportReport()
        self._thread = get_ident()
        self._importing: list[Library] = []
        self._users = {"__main__", MAIN_ALIAS}
        self._created: list[Any] = []
        self._environment = dict(os.environb)
        self._path = set(sys.path)
        self._settings = _settings()
        self._binaries = _mapped_binaries()
        self._loads_binary = False
        self._snapshot = Snapshot(self._users)

        loading.report_code_to(self._on_code)
        sys.addaudithook(self._on_audit)
        _wrap(_bootstrap, "_find_and_load", self._find_and_load)
        _wrap(builtins, "__import__", self._import)
        _wrap(type(os.environ), "__getitem__", self._read_variable)
        _wrap(type(os.environ), "__iter__", self._list_variables)
        _wrap(random.Random, "seed", self._seed)
        _wrap(random, "seed", self._draw)
        _wrap(random, "_urandom", self._draw)
        _wrap(os, "urandom", self._draw)
        self._snapshot.take()

    def load(self, path: str) -> None:
        cls = loading.resolve(path)
        # The fork server can run the hook of a library's base class, which needs none of the user's code.
        base = next((base for base in getattr(cls, "__mro__", ()) if self._has_library_hook(base)), None)
        with contextlib.suppress(Exception):  # a hook is only an optimisation
            if base and (name := f"{base.__module__}:{base.__qualname__}") not in self._report.libraries:
                self._note_imports(name)
                with self._watching(Library(name, {base.__module__})):
                    base.__preload__()
            if cls is not base:
                getattr(cls, "__preload__", lambda: None)()
        self._report.classes.append(path)

    def finish(self) -> ImportReport:
        self._find_changes()
        report = self._report
        report.private |= self._users
        added = [entry for entry in sys.path if isinstance(entry, str) and entry not in self._path]
        added = [entry for entry in added if os.path.abspath(entry) not in self._path]
        report.shadowed = {module.name for module in pkgutil.iter_modules(added)}
        return report

    def _has_library_hook(self, cls: Any) -> bool:
        return hasattr(cls, "__preload__") and self._is_library(cls.__module__)

    def _is_library(self, name: str) -> bool:
        package = name.partition(".")[0]
        if name in self._users or package in self._own:
            return False
        found = globals_of(sys.modules.get(name))
        places = [found["__file__"]] if found.get("__file__") else list(found.get("__path__") or ())
        return package == _OURS or all(loading.is_installed(f"{place}{os.sep}") for place in places)

    @property
    def _library(self) -> Library | None:
        """The one whose import is running, unless it is the user's code that runs."""
        if self._importing and get_ident() == self._thread and self._importing[-1].name not in self._users:
            return self._importing[-1]
        return None

    @property
    def _module(self) -> Library | None:
        """`_library`, unless that is a hook, which answers itself for what it reads and draws."""
        return library if (library := self._library) and ":" not in library.name else None

    # Imports

    def _import(
        self,
        original: Callable[..., Any],
        /,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        """A module that is loaded already is seen only here."""
        with contextlib.suppress(Exception):  # the import itself says what is wrong with it
            full = importlib.util.resolve_name("." * level + name, globals["__package__"]) if level else name
            members = (f"{full}.{member}" for member in fromlist or ())
            self._note_imports(
                *filter(sys.modules.__contains__, (full, *members, *_homes_of(full, fromlist)))
            )
        return original(name, globals, locals, fromlist, level)

    def _note_imports(self, *names: str) -> None:
        if library := self._library:
            library.imports.update(names)
        elif get_ident() == self._thread and not all(map(self._is_seen, names)):
            self._find_changes()
        self._report.imported.update(names)

    def _is_seen(self, name: str) -> bool:
        return name in self._report.imported and name in sys.modules

    def _find_and_load(self, original: Callable[..., Any], name: str, import_: object) -> Any:
        self._note_imports(name)
        if name in sys.modules or name in self._report.libraries or get_ident() != self._thread:
            return original(name, import_)
        # Not only the nearest, which is forgotten if its import fails.
        packages = set(itertools.accumulate(name.split(".")[:-1], "{}.{}".format))
        with self._watching(Library(name, packages)):
            module = original(name, import_)
            if isinstance(globals_of(module).get("__loader__"), ExtensionFileLoader):
                self._loads_binary = True
            if not self._is_library(name):
                self._users.add(name)
            return module

    @contextlib.contextmanager
    def _watching(self, library: Library) -> Iterator[None]:
        report, outer = self._report, self._library
        before, created = _surroundings(), len(self._created)
        report.libraries[library.name] = library
        if seeds.were_drawn_from():
            self._note_draw()
        self._importing.append(library)
        try:
            yield
        except BaseException:
            del report.libraries[library.name]
            if outer:  # it will be tried again wherever the outer one is imported
                outer.imports |= library.imports
                outer.variables |= library.variables
                outer.lists_variables |= library.lists_variables
            raise
        finally:
            if seeds.were_drawn_from():
                self._note_draw()
            self._importing.pop()
            if self._loads_binary:
                mapped, self._loads_binary = _mapped_binaries(), False
                library.binaries, self._binaries = mapped - self._binaries, mapped
            if _surroundings() != before or any(map(os.path.lexists, self._created[created:])):
                report.private.add(library.name)
            if not outer and library.name not in self._users:
                self._snapshot.take()

    def _on_code(self, name: str, file: str, code: CodeType) -> None:
        package = name.partition(".")[0]
        if package in self._own or not (package == _OURS or loading.is_installed(file)):
            self._users.add(name)
            self._report.code.compiled[os.fsencode(file)] = marshal.dumps(code)
            if self._importing and self._importing[-1].name == name:
                self._report.code.files[name] = os.fsencode(file)
            elif library := self._library:
                library.imports.add(name)

    def _find_changes(self) -> None:
        """What the user's code has done since the last import of a library."""
        report = self._report
        patched, configured = self._snapshot.changes()
        patched |= {module for module, now in _settings().items() if now != self._settings[module]}
        if patched and not report.patched:
            report.before_patches = set(report.imported)
        report.patched |= patched
        for package in configured - report.configured.keys():
            report.configured[package] = set(report.imported)

    # What a library reads and makes

    def _read_variable(self, original: Callable[..., Any], environ: object, name: Any) -> Any:
        if (module := self._module) and isinstance(name, str | bytes):
            module.variables.add(os.fsencode(name))
        return original(environ, name)

    def _list_variables(self, original: Callable[..., Any], environ: object) -> Any:
        if module := self._module:
            module.lists_variables = True
        return original(environ)

    def _seed(
        self, original: Callable[..., None], generator: object, a: Any = None, version: int = 2
    ) -> None:
        if a is None and not seeds.is_renewable(generator):
            self._note_draw()
        original(generator, a, version)

    def _draw(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._note_draw()
        return original(*args, **options)

    def _note_draw(self) -> None:
        """A seed, an id or a secret would be the same in every actor. The standard library renews its own."""
        if (module := self._module) and module.name.partition(".")[0] not in sys.stdlib_module_names:
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
            if _HARMLESS_DRAWS.isdisjoint(itertools.islice(callers, 6)):
                self._report.private.add(module.name)

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.putenv", "os.unsetenv"):
            if self._environment.get(args[0]) != (args[1] if event == "os.putenv" else None):
                self._report.variables.add(args[0])
            if library := self._library:
                self._report.private.add(library.name)
        elif event == "ctypes.dlopen":
            self._loads_binary = True
        elif event == "os.mkdir" or (event == "open" and args[2] & os.O_CREAT):
            path = "" if isinstance(args[0], int) else os.fsdecode(args[0])
            if self._library and path and "__pycache__" not in path and not os.path.lexists(path):
                self._created.append(path)


def _homes_of(module: str, members: Any) -> Iterator[str]:
    """A package may import a member at its first use, so only the first to ask would be seen to need that."""
    found = globals_of(sys.modules.get(module))
    for value in map(found.get, members or ()) if "__getattr__" in found else ():
        if issubclass(type(value), type | FunctionType):
            yield value.__module__


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def _surroundings() -> tuple[object, ...]:
    """What a fork would lose, such as a thread, or else share with every other actor."""
    with slow_imports.no_warning:
        descriptors = os.listdir("/proc/self/fd")
    return (
        os.stat("/proc/self/task").st_nlink,
        descriptors,
        _children(),
        list(map(_signal.getsignal, _SIGNALS)),
        list(logging.root.handlers),
        list(sys.path),
        os.stat(".").st_ino,
        logging.getLoggerClass(),
        sys.stdout,
        sys.stderr,
    )


def _children() -> list[int]:
    try:
        os.waitid(
            os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT
        )  # quick, and nearly always there are none
    except ChildProcessError:
        return []
    return processes.children_of(os.getpid())


def _settings() -> dict[str, object]:
    """By the module through which a library's import would meet them."""
    # `dictConfig` disables the loggers that exist, and so would disable a shared library's too early.
    disables = any(logger.disabled for logger in log_capture.loggers())
    return {
        "os": os.stat(".").st_ino,
        "sys": (sys.stdout, sys.stderr),
        "logging": (logging.getLoggerClass(), disables),
    }


def _mapped_binaries() -> set[bytes]:
    rows = (line.split(maxsplit=5) for line in processes.read_proc(os.getpid(), "maps").splitlines())
    return {row[5] for row in rows if len(row) == 6 and b"x" in row[1] and row[5].startswith(b"/")}
