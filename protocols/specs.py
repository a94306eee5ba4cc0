"""The tree as users declare it. A spec that exists has been checked."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

from . import checks, cron as crontab
from .checks import Checked
from .class_paths import class_path, source_file
from .cluster import Cluster
from .envelope import PRIORITY_NAMES, Priority
from .errors import InvalidSpec
from .rules import ROUTER_PATHS, parse_rules

Restart = Literal["permanent", "transient", "temporary"]
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown = Literal["never", "any_significant", "all_significant"]
StartMethod = Literal["fork", "exec"]

MAX_TREE_DEPTH = 32

_RESTART = checks.one_of("permanent", "transient", "temporary")
_SECONDS = checks.amount()
_SECONDS_OR_ZERO = checks.amount(zero=True)
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

DEFAULT_HANDLER_TIMEOUT_S = 600
DEFAULT_SHUTDOWN_S = 5
"""Neither default cuts off a model's reply. A limit that the user chose does."""


def _actor(value: Any) -> type | str:
    if isinstance(value, str):
        if not _IMPORT_PATH.fullmatch(value.strip()):
            module, _, name = value.strip().replace(".py:", ":").replace(":", ".").rpartition(".")
            example = f"{module}:{name}" if _IMPORT_PATH.fullmatch(f"{module}:{name}") else "counter:Counter"
            raise checks.InvalidValue(f"must be 'module:Class', such as {example!r}.")
        return value.strip()
    if not isinstance(value, type):
        raise checks.InvalidValue("must be the class itself, or 'module:Class'. Its arguments go in args.")
    if "<locals>" in value.__qualname__:
        raise checks.InvalidValue("is defined inside a function. Move it to the top level of a module.")
    if not source_file(value.__module__) and value.__module__ in sys.modules:
        raise checks.InvalidValue("is defined in a REPL or a notebook. Move it to a .py file and import it.")
    return value


def _kind(value: Any) -> str:
    if not (isinstance(name := getattr(value, "__name__", value), str) and name):
        raise checks.InvalidValue('must name a handler, as in kind = "clean_up".')
    return name


@dataclass(frozen=True, kw_only=True)
class Sandbox(Checked):
    """What a confined actor may do, beside running Python and using its own workspace."""

    pass_env: Sequence[str] = ()
    read: Sequence[str | os.PathLike[str]] = ()
    write: Sequence[str | os.PathLike[str]] = ()
    network: bool = False
    signals: bool = False
    recipients: Sequence[str] | None = None
    topics: Sequence[str] = ()

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "pass_env": checks.each(checks.variable_pattern, "ANTHROPIC_API_KEY"),
        "read": checks.each(checks.path, "data"),
        "write": checks.each(checks.path, "out"),
        "network": checks.flag,
        "signals": checks.flag,
        "recipients": checks.optional(checks.each(checks.address, "reviewer")),
        "topics": checks.patterns,
    }


@dataclass(frozen=True)
class Schedule(Checked):
    """A message that a child is sent again and again, for as long as the tree lists this."""

    kind: str = ""
    payload: Any = None
    _: KW_ONLY
    cron: str | None = None
    tz: str = "UTC"
    every_s: float | None = None
    key: str | None = None
    name: str = ""
    priority: Priority = "normal"

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "kind": _kind,
        "payload": lambda value: value,
        "cron": checks.optional(crontab.expression),
        "tz": crontab.zone,
        "every_s": checks.optional(_SECONDS),
        "key": checks.optional(checks.text),
        "name": checks.text,
        "priority": checks.one_of(*PRIORITY_NAMES),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.cron is None) == (self.every_s is None):
            raise self._refusal('give either cron = "0 3 * * *" or every_s = 60.')
        if self.every_s and self.tz != "UTC":
            raise self._refusal("tz is the time zone of cron, and every_s has none.")


@dataclass(frozen=True)
class Child(Checked):
    """One actor, a pool of `replicas` that share a mailbox, or if `keyed`, one actor for each key.

    With `concurrency`, each process runs that many messages, or keys, at once.
    """

    name: str
    actor: type | str
    _: KW_ONLY
    args: Mapping[str, Any] = field(default_factory=dict)
    replicas: int = 1
    restart: Restart = "permanent"
    significant: bool = False
    max_attempts: int = 3
    retry_backoff_s: float | None = None
    mailbox_size: int = 100_000
    mailbox_mb: float = 256
    durable: bool = True
    subscribe: Sequence[str] = ()
    handler_timeout_s: float | None = DEFAULT_HANDLER_TIMEOUT_S
    start_timeout_s: float = 60
    shutdown_s: float = DEFAULT_SHUTDOWN_S
    heartbeat_timeout_s: float = 10
    max_memory_mb: float | None = None
    max_cpu_s: float | None = None
    max_open_files: int | None = None
    nice: int = 0
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | os.PathLike[str] | None = None
    start_method: StartMethod | None = None
    keyed: bool = False
    max_live: int = 32
    idle_s: float = 60
    sandbox: Sandbox | None = None
    concurrency: int = 1
    rate_limit: int | None = None
    key_rate_limit: int | None = None
    rate_period_s: float = 1
    max_retry_backoff_s: float = 60
    retry_jitter: float = 0
    ordered: bool = True
    schedules: Sequence[Schedule] = ()

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "name": checks.name,
        "actor": _actor,
        "args": checks.arguments,
        "replicas": checks.whole(1, 10_000),
        "restart": _RESTART,
        "significant": checks.flag,
        "max_attempts": checks.whole(1),
        "retry_backoff_s": checks.optional(_SECONDS_OR_ZERO),
        "mailbox_size": checks.whole(1),
        "mailbox_mb": checks.amount(),
        "durable": checks.flag,
        "subscribe": checks.patterns,
        "handler_timeout_s": checks.deadline,
        "start_timeout_s": _SECONDS,
        "shutdown_s": _SECONDS_OR_ZERO,
        "heartbeat_timeout_s": _SECONDS,
        "max_memory_mb": checks.optional(checks.amount()),
        "max_cpu_s": checks.optional(_SECONDS),
        "max_open_files": checks.optional(checks.whole(32, 2**20)),
        "nice": checks.whole(0, 19),
        "env": checks.environment,
        "cwd": checks.optional(checks.path),
        "start_method": checks.optional(checks.one_of("fork", "exec")),
        "keyed": checks.flag,
        "max_live": checks.whole(1, 10_000),
        "idle_s": _SECONDS_OR_ZERO,
        "sandbox": checks.optional(checks.nested(Sandbox, "network = true")),
        "concurrency": checks.whole(1, 100_000),
        "rate_limit": checks.optional(checks.whole(1)),
        "key_rate_limit": checks.optional(checks.whole(1)),
        "rate_period_s": _SECONDS,
        "max_retry_backoff_s": _SECONDS_OR_ZERO,
        "retry_jitter": checks.fraction,
        "ordered": checks.flag,
        "schedules": checks.tables(Schedule, 'kind = "clean_up", cron = "0 3 * * *"'),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sandbox and self.start_method == "fork":
            raise self._refusal("a fork has its parent's secrets in memory, so a sandbox cannot use one.")
        if self.keyed and (self.replicas > 1 or self.subscribe):
            raise self._refusal("each key has one instance and its own mail, so no replicas or subscribe.")
        if not self.keyed and (self.max_live, self.idle_s) != (Child.max_live, Child.idle_s):
            raise self._refusal("max_live and idle_s are for a child with keyed = True.")
        if self.concurrency > 1 and self.max_cpu_s:
            raise self._refusal("max_cpu_s times a whole process, so with concurrency use handler_timeout_s.")
        if self.concurrency > 1 and self.keyed and self.sandbox:
            raise self._refusal("a sandbox cannot keep apart the keys in one process, so no concurrency.")
        if self.rate_period_s != Child.rate_period_s and not (self.rate_limit or self.key_rate_limit):
            raise self._refusal("rate_period_s is the period of rate_limit or key_rate_limit. Set one.")
        self._check_schedules()
        rules = self.args.get("rules")
        if self._actor_path in ROUTER_PATHS and not isinstance(rules, bytes):  # bytes: encoded, so checked
            try:
                parse_rules(rules)
            except InvalidSpec as error:
                raise self._refusal(str(error)) from None

    def _check_schedules(self) -> None:
        seen = set()
        for each in self.schedules:
            if self.keyed != (each.key is not None):
                mend = (
                    "needs a key, since the child is keyed"
                    if self.keyed
                    else "has a key, and the child has none"
                )
                raise self._refusal(f"the schedule of {each.kind!r} {mend}.")
            if (each.kind, each.key, each.name) in seen:
                raise self._refusal(f"two schedules send {each.kind!r}. Give each a name of its own.")
            seen.add((each.kind, each.key, each.name))

    @property
    def _most_processes(self) -> int:
        return self.max_live if self.keyed else self.replicas

    @property
    def _actor_path(self) -> str:
        """The actor as "module:Class"."""
        if isinstance(self.actor, str):
            return self.actor
        return class_path(self.actor) or f"{self.actor.__module__}:{self.actor.__qualname__}"


def _children(value: Any) -> tuple[Child | Supervisor, ...]:
    if isinstance(value, str | Mapping) or not hasattr(value, "__iter__"):
        raise checks.InvalidValue("must be a list of Child and Supervisor specs.")
    children = tuple(value)
    for child in children:
        if not isinstance(child, Child | Supervisor):
            raise checks.InvalidValue(f"has {child!r:.80}. Wrap each actor as Child(name, actor).")
    return children


@dataclass(frozen=True)
class Supervisor(Checked):
    """Starts its children first to last, stops them last to first, and restarts them by its strategy."""

    name: str
    children: Sequence[Child | Supervisor] = ()
    _: KW_ONLY
    strategy: Strategy = "one_for_one"
    max_restarts: int | Literal["auto"] | None = "auto"
    period_s: float = 5
    backoff_s: float = 0.1
    max_backoff_s: float = 30
    restart: Restart = "permanent"
    significant: bool = False
    auto_shutdown: AutoShutdown = "never"

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "name": checks.name,
        "children": _children,
        "strategy": checks.one_of("one_for_one", "one_for_all", "rest_for_one"),
        "max_restarts": checks.restart_limit,
        "period_s": _SECONDS,
        "backoff_s": _SECONDS_OR_ZERO,
        "max_backoff_s": _SECONDS_OR_ZERO,
        "restart": _RESTART,
        "significant": checks.flag,
        "auto_shutdown": checks.one_of("never", "any_significant", "all_significant"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        seen: set[str] = set()
        for spec in self.walk():
            if spec.name in seen:
                raise self._refusal(f"the name {spec.name!r} is used twice. Names are unique in a node.")
            seen.add(spec.name)
        for child in self.children:
            self._check_child(child)
        if self._depth() > MAX_TREE_DEPTH:
            raise self._refusal(f"supervisors are nested over {MAX_TREE_DEPTH} deep. Flatten the tree.")

    @property
    def _restart_limit(self) -> int | None:
        """With "auto" it never gives up, and backs off instead."""
        return None if self.max_restarts == "auto" else self.max_restarts

    def _check_child(self, child: Child | Supervisor) -> None:
        """Raise `InvalidSpec` if this supervisor cannot have such a child."""
        if child.significant and self.auto_shutdown == "never":
            raise self._refusal(
                f"{child.name!r} has significant = True, which needs "
                "auto_shutdown = 'any_significant' or 'all_significant' here."
            )

    def walk(self) -> Iterator[Child | Supervisor]:
        """This supervisor and everything under it, in the order they start."""
        yield self
        for child in self.children:
            yield from child.walk() if isinstance(child, Supervisor) else (child,)

    def _depth(self) -> int:
        return 1 + max(
            (child._depth() for child in self.children if isinstance(child, Supervisor)), default=0
        )


Spec = Child | Supervisor


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    """What applies to a whole node. These are keywords of `start`, and top-level keys in TOML."""

    fsync: bool | None = None
    retention_s: float = 7 * 86_400
    retention_mb: float = 1024
    transcripts: bool = True
    idempotency_s: float = 7 * 86_400
    dead_letter_alert: int = 5
    max_supervisor_restarts: int = 50
    cluster: Cluster | None = None

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "fsync": checks.optional(checks.flag),
        "retention_s": _SECONDS,
        "retention_mb": checks.amount(),
        "transcripts": checks.flag,
        "idempotency_s": _SECONDS,
        "dead_letter_alert": checks.whole(1),
        "max_supervisor_restarts": checks.whole(0),
        "cluster": checks.optional(checks.nested(Cluster, 'node = "a", servers = "nats://host:4222"')),
    }


def settings_of(spec: Child | Supervisor | Settings | Schedule) -> dict[str, Any]:
    return {item.name: getattr(spec, item.name) for item in dataclasses.fields(spec)}
