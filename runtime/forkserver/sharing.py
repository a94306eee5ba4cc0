"""Which libraries the fork server may import on its actors' behalf, given what the surveys found.

A library is shared only if no actor could tell that from importing it itself. So it is not shared if

- its import leaves something that must be each process's own, or changes the process for other code;
- its import depends on something that any actor's modules change;
- it imports a module that is not shared.

A class whose modules change what an already shared library depended on gets a fresh interpreter.
"""

from __future__ import annotations

import functools
import mmap
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from ...protocols.control_frames import Code


class Library(Struct):
    """One module of a library, or the `__preload__` of a library's class, named "module:Class"."""

    name: str
    imports: set[str] = set()
    variables: set[bytes] = set()
    """Those of the environment that it read."""
    lists_variables: bool = False
    binaries: set[bytes] = set()
    """The files of native code that it loaded."""


class ImportReport(Struct):
    """What importing some actor classes did."""

    classes: list[str] = []
    code: Code = field(default_factory=Code)
    libraries: dict[str, Library] = {}
    """In the order in which their imports began."""
    private: set[str] = set()
    """The user's modules, and the libraries that left something behind."""
    variables: set[bytes] = set()
    """Those of the environment that were changed."""
    shadowed: set[str] = set()
    """The top-level names that are found in what was added to `sys.path`."""
    patched: set[str] = set()
    """The modules that were replaced, or in which a function or a class was."""
    before_patches: set[str] = set()
    """What was imported while `patched` was empty."""
    configured: dict[str, set[str]] = {}
    """The packages whose data was changed, each with what had been imported by then."""
    imported: set[str] = set()
    late: set[str] = set()
    """The libraries that were imported after a package that they import was configured."""


class Catalog:
    def __init__(self) -> None:
        self.reports: dict[str, ImportReport] = {}
        """By class."""
        self._shared: dict[str, Library] = {}
        self._served: list[ImportReport] = []
        self._fresh: set[str] = set()
        self._is_spoiled = False

    def needs_fresh_interpreter(self, path: str) -> bool:
        return self._is_spoiled or path in self._fresh

    def spoil(self) -> None:
        """The fork server has imported something that it should not have, and cannot undo that."""
        self._is_spoiled = True

    def admit(self, report: ImportReport) -> tuple[list[str], set[str]]:
        """Returns what to import now, in order, and what that must not bring in."""
        self.reports.update(dict.fromkeys(report.classes, report))
        found, report.libraries = report.libraries, {}
        _follow_imports(report, self._shared | found)
        if self._is_spoiled or any(_depends_on(library, report) for library in self._shared.values()):
            self._fresh.update(report.classes)
            return [], set()
        self._served.append(report)
        importers = defaultdict(list)
        for library in found.values():
            for name in library.imports:
                importers[name].append(library.name)
        refused = _closure(report.private, importers)
        for name, library in found.items():
            if name not in refused and any(_depends_on(library, served) for served in self._served):
                refused |= _closure([name], importers)
        names = [name for name in found if name not in refused and name not in self._shared]
        self._shared.update((name, found[name]) for name in names)
        return names, refused


def _follow_imports(report: ImportReport, libraries: Mapping[str, Library]) -> None:
    """The survey did not see what a library imports if that library was shared already."""
    if report.patched or report.configured:
        imports = {name: library.imports for name, library in libraries.items()}
        report.before_patches = _closure(report.before_patches, imports)
        imported = _closure(report.imported, imports)
        for package, before in report.configured.items():
            for name in imported - _closure(before, imports):
                if any(each.partition(".")[0] == package for each in imports.get(name, ())):
                    report.late.add(name)


def _depends_on(library: Library, report: ImportReport) -> bool:
    """Whether the library's import could have gone otherwise after what the user's modules did."""
    if library.name in report.late or library.name.partition(".")[0] in report.shadowed:
        return True
    if library.name not in report.before_patches and not report.patched.isdisjoint(library.imports):
        return True
    return any(
        library.lists_variables
        or variable in library.variables
        or any(_mentions(binary, variable) for binary in library.binaries)
        for variable in report.variables
    )


@functools.lru_cache(maxsize=4096)
def _mentions(binary: bytes, variable: bytes) -> bool:
    """Nothing shows a call of `getenv`, but native code that makes one holds the name as a C string.

    A linker may store a name as the end of a longer one. But one word, such as PORT, ends too many.
    """
    name = variable + b"\0" if b"_" in variable else b"\0%s\0" % variable
    try:
        with open(binary, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(name) >= 0
    except (OSError, ValueError):
        return os.path.exists(binary)


def _closure(names: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    reached = set(names)
    pending = list(reached)
    while pending:
        new = set(edges.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached
