"""Finding, identifying and killing processes.

Linux is read through /proc. Elsewhere psutil stands in, and what needs prctl does nothing.
A pid that is not our own unreaped child can be reused at any moment, so it is signalled only
together with its start time.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

LINUX = sys.platform == "linux" and not os.environ.get("_BULKHEADS_PORTABLE")
"""The variable lets a test on Linux take the paths that other systems do."""
DARWIN = sys.platform == "darwin"
TRACKER_GRACE_S = 1.0
"""How long a resource tracker may outlive the processes that it tidies up after."""

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = resource.getpagesize()
_OPEN_FILE_LIMITS = (2**20, 10_240)  # macOS refuses the first, though its hard limit reads as infinite.
_RECHECK_S = 0.001


class Stat(NamedTuple):
    parent: int
    started_s: float
    zombie: bool
    resident_bytes: int
    page_faults: int
    stopped: bool


def become_subreaper() -> None:
    """Inherit orphaned descendants, which would otherwise go to init and be lost."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextlib.contextmanager
def as_subreaper() -> Iterator[None]:
    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(before := ctypes.c_int()))
    become_subreaper()
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, before.value)


def reap(pid: int) -> None:
    """If it is our child, and has ended."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


def die_with_parent(sig: int) -> None:
    """Get this signal when the *thread* that made this process ends. It may have ended already."""
    _prctl(_PR_SET_PDEATHSIG, sig)


def set_name(name: str) -> None:
    """What `top` and `ps -e` call this process. The kernel keeps 15 bytes."""
    _prctl(_PR_SET_NAME, name.encode(errors="replace"))


def keep_freed_memory() -> None:
    """Have glibc reuse the buffers of large messages. It would give each back, and fault in the next."""
    if LINUX and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)


def raise_open_file_limit() -> tuple[int, int]:
    """Raise the soft limit as far as is allowed and useful. Returns the old limit and the new."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _OPEN_FILE_LIMITS[0], _OPEN_FILE_LIMITS[0]
    for limit in _OPEN_FILE_LIMITS:
        wanted = max(soft, limit if hard == resource.RLIM_INFINITY else min(limit, hard))
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return soft, wanted
    return soft, soft


def close_all_but(kept: Collection[int]) -> None:
    """`os.closerange` tries every number up to the limit in some builds of Python, which can take minutes."""
    for fd in map(int, os.listdir("/proc/self/fd" if LINUX else "/dev/fd")):
        if fd not in kept:
            with contextlib.suppress(OSError):  # the listing's own is closed already
                os.close(fd)


def describe_exit(code: int) -> str:
    """An exit status in words. A negative one is a signal, as in `subprocess`."""
    if code >= 0:
        return f"exit code {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def read_proc(pid: int, name: str) -> bytes:
    """The file /proc/PID/NAME, or nothing if the process is gone or closed to us."""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = b""
        while chunk := os.read(fd, 16_384):
            data += chunk
        return data
    except OSError:
        return b""
    finally:
        os.close(fd)


def stat_of(pid: int) -> Stat | None:
    """What the system says of a process, or None if it is gone."""
    if pid <= 0:
        return None
    if not LINUX:
        return _stat_from_psutil(pid)
    fields = read_proc(pid, "stat").rpartition(b")")[2].split(maxsplit=22)  # The name can hold anything.
    if not fields:
        return None
    return Stat(
        parent=int(fields[1]),
        started_s=int(fields[19]) / _TICKS_PER_S,
        zombie=fields[0] in b"ZX" and int(fields[17]) <= 1,  # A dead first thread can leave others running.
        resident_bytes=int(fields[21]) * _PAGE_BYTES,
        page_faults=int(fields[7]) + int(fields[9]),
        stopped=fields[0] == b"T",
    )


def start_time(pid: int) -> float | None:
    """What tells this process from a later one with its pid, or None if it is dead. It is not a date."""
    stat = stat_of(pid)
    return None if stat is None or stat.zombie else stat.started_s


def is_stopped(pid: int) -> bool:
    """By a signal, and not by a debugger."""
    return (stat := stat_of(pid)) is not None and stat.stopped


def foreground_terminal(pid: int) -> str | None:
    """The path of its terminal, unless it has none or is a shell's background job."""
    import psutil

    fields = read_proc(pid, "stat").rpartition(b")")[2].split(maxsplit=6)
    if fields and fields[2] != fields[5]:  # its group, and the terminal's
        return None
    try:
        return psutil.Process(pid).terminal()
    except psutil.Error:
        return None


def pid_namespace() -> tuple[int, int] | None:
    """Two processes know each other by the same pids if this is the same for both."""
    with contextlib.suppress(OSError):
        found = os.stat("/proc/self/ns/pid")
        return found.st_dev, found.st_ino
    return None


def variable_of(pid: int, variable: str) -> str | None:
    """A variable as it was when the process last exec'd, or None if it is unset or unreadable."""
    if not LINUX:
        import psutil

        try:
            return psutil.Process(pid).environ().get(variable)
        except (psutil.Error, OSError):
            return None
    _, found, rest = (b"\0" + read_proc(pid, "environ")).partition(b"\0%s=" % os.fsencode(variable))
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def is_resource_tracker(pid: int) -> bool:
    """`multiprocessing`'s frees shared memory and semaphores once their users are dead, and then ends."""
    return b".resource_tracker import main" in read_proc(pid, "cmdline")


def children_of(pid: int) -> list[int]:
    """The children of all of a process's threads, zombies included."""
    if pid <= 0:
        return []
    if not _kernel_lists_children():
        return _children_by_parent().get(pid, [])
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read_proc(pid, f"task/{thread}/children").split()]


def descendants_of(pid: int) -> list[int]:
    """Everything under a process, parents before their children."""
    return list(_walk(pid, ()))


def kill_descendants(spare: Collection[int] = (), timeout_s: float = 5) -> None:
    """Kill and reap everything under this process, except `spare` and what is under them.

    Only a subreaper is sure to find them all. Gives up at the timeout on those that will not die.
    """
    began = time.monotonic()
    doomed: dict[int, float] = {}
    while True:
        # Earlier finds are kept, since they leave our tree with their parent if we are no subreaper.
        doomed = {pid: started_s for pid, started_s in doomed.items() if start_time(pid) == started_s}
        doomed |= _walk(os.getpid(), spare)
        if not doomed:
            return
        for pid, started_s in doomed.items():
            if not _is_tidying(pid, began):
                _kill(pid, started_s)
        for pid in doomed:
            reap(pid)
        if time.monotonic() >= began + timeout_s:
            return
        time.sleep(_RECHECK_S)


def kill_children(is_doomed: Callable[[int], bool], timeout_s: float) -> None:
    """For a subreaper, to which their children come as each dies. An unreaped child's pid is its own."""
    deadline = time.monotonic() + timeout_s
    while (left := list(filter(is_doomed, children_of(os.getpid())))) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):  # as under sudo
                os.kill(pid, signal.SIGKILL)
            reap(pid)
        time.sleep(_RECHECK_S)


def mark(variable: str) -> None:
    """Repeat this variable's value in a limit that Linux ignores, which even `env -i` passes on."""
    if LINUX and variable in os.environ:
        with contextlib.suppress(OSError, ValueError):
            hard = resource.getrlimit(resource.RLIMIT_RSS)[1]
            resource.setrlimit(resource.RLIMIT_RSS, (_as_limit(os.environ[variable]), hard))


def _as_limit(value: str) -> int:
    return 1 << 62 | int.from_bytes(hashlib.blake2b(value.encode(), digest_size=8).digest()) >> 2


def _is_marked(pid: int, variable: str, value: str) -> bool:
    with contextlib.suppress(AttributeError, OSError):
        if resource.prlimit(pid, resource.RLIMIT_RSS)[0] == _as_limit(value):
            return True
    return variable_of(pid, variable) == value


def kill_marked(variable: str, value: str) -> int:
    """Kill this user's processes that have `variable=value` or its `mark`, except this one and its ancestors.

    The last resort, for when every process that could have reaped them is dead. Returns how many.
    """
    exempt = _lineage()
    killed: dict[int, float] = {}
    began = time.monotonic()
    while True:
        found = False
        for pid in _own_users_pids():
            if pid in exempt or (started_s := start_time(pid)) is None:
                continue
            if killed.get(pid) == started_s:  # Still dying, though its environment is gone.
                found = True
            elif _is_marked(pid, variable, value):
                if _is_tidying(pid, began):
                    found = True
                elif _kill(pid, started_s):
                    killed[pid] = started_s
                    found = True
        if not found or time.monotonic() >= began + 5:  # Else look again: one may have forked meanwhile.
            return len(killed)
        time.sleep(_RECHECK_S)


def reap_marked(variable: str, value: str) -> None:
    """As PID 1, as in a container, this process inherits the marked ones, and must not leave them zombies."""
    for pid in children_of(os.getpid()):
        if start_time(pid) is None and _is_marked(pid, variable, value):
            reap(pid)


def _is_tidying(pid: int, since: float) -> bool:
    return time.monotonic() < since + TRACKER_GRACE_S and is_resource_tracker(pid)


def _kill(pid: int, started_s: float) -> bool:
    """SIGKILL the process that has this pid and start time, if there still is one."""
    if pid <= 1 or pid == os.getpid():
        return False
    pidfd = None
    with contextlib.suppress(AttributeError, OSError):  # Without pidfds, the check leaves only microseconds.
        pidfd = os.pidfd_open(pid)
    try:
        if start_time(pid) != started_s:
            return False
        if pidfd is None:
            os.kill(pid, signal.SIGKILL)
        else:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        return True
    except OSError:
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)


def _walk(root: int, spare: Collection[int]) -> dict[int, float]:
    """The start time of each descendant."""
    table = None if _kernel_lists_children() else _children_by_parent()
    found: dict[int, float] = {}
    parents = [root] if root > 0 else []
    while parents:
        parent = parents.pop()
        for pid in children_of(parent) if table is None else table.get(parent, ()):
            if pid in spare or pid in found:
                continue
            if (stat := stat_of(pid)) and stat.parent in (parent, root):  # Else the pid has been reused.
                found[pid] = stat.started_s
                parents.append(pid)
    return found


def _lineage() -> set[int]:
    lineage: set[int] = set()
    pid = os.getpid()
    while pid > 0 and pid not in lineage:
        lineage.add(pid)
        pid = stat.parent if (stat := stat_of(pid)) else 0
    return lineage


def _all_pids() -> list[int]:
    if LINUX:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    import psutil

    return psutil.pids()


def _own_users_pids() -> list[int]:
    return [pid for pid in _all_pids() if _user_of(pid) == os.geteuid()]


def _user_of(pid: int) -> int | None:
    if LINUX:
        with contextlib.suppress(OSError):
            return os.stat(f"/proc/{pid}").st_uid
        return None
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).uids().effective
    return None


def _children_by_parent() -> dict[int, list[int]]:
    table: dict[int, list[int]] = {}
    for pid in _all_pids():
        if stat := stat_of(pid):
            table.setdefault(stat.parent, []).append(pid)
    return table


def _stat_from_psutil(pid: int) -> Stat | None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        with process.oneshot():
            zombie = process.status() == psutil.STATUS_ZOMBIE
            resident_bytes = 0 if zombie else process.memory_info().rss
            return Stat(
                process.ppid(),
                process.create_time(),
                zombie,
                resident_bytes,
                0,
                process.status() == psutil.STATUS_STOPPED,
            )
    return None


@functools.cache
def _kernel_lists_children() -> bool:
    return LINUX and os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _prctl(option: int, argument: int | bytes) -> None:
    if LINUX:
        _load_prctl()(option, argument, 0, 0, 0)


@functools.cache
def _load_prctl() -> Callable[..., int]:
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong]
    return prctl
