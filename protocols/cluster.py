"""How a node joins others, through NATS JetStream."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from . import checks
from .addresses import AT

if TYPE_CHECKING:
    FilePath = str | os.PathLike[str]
else:
    FilePath = str  # once checked, and as it crosses a pipe

MAX_WAIT_S = 30 * 86_400
"""Streams keep mail, and journals keep the ids that have arrived, for this long."""
PATH_KEYS = ("credentials", "tls_ca", "tls_cert", "tls_key")


def _server(value: Any) -> str:
    url = value.strip() if isinstance(value, str) else ""
    url = url if "://" in url else f"nats://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0 and "," not in url:
            return url
    except ValueError:
        pass
    raise checks.InvalidValue("must be one address, such as 'nats://host:4222' or 'tls://host:4222'.")


def _servers(value: Any) -> tuple[str, ...]:
    if not value:
        raise checks.InvalidValue("must name a NATS server, such as 'nats://host:4222'.")
    check = checks.each(_server, "nats://host:4222")
    return (_server(value),) if isinstance(value, str) else tuple(check(value))


def without_secrets(url: str) -> str:
    return re.sub("//.*@", "//", url)


def _cluster_name(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch("[A-Za-z0-9-]{1,32}", value)):
        raise checks.InvalidValue("must be 1 to 32 ASCII letters, digits or -.")
    return value


def _remote(value: Any) -> str:
    if AT not in checks.address(value):
        raise checks.InvalidValue("must name a child and its node, such as 'indexer@b'.")
    return str(value)


def _text(value: Any) -> str:
    if not (isinstance(value, str) and value and value.isprintable()):
        raise checks.InvalidValue("must be text.")
    return value


def _variable(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", value)):
        raise checks.InvalidValue("must be the name of the variable that holds the secret.")
    return value


def _between(low: float, high: float) -> checks.Check:
    def check(value: Any) -> float:
        if not low <= checks.amount()(value) <= high:
            raise checks.InvalidValue(f"must be from {low:,} to {high:,}.")
        return float(value)

    return check


@dataclass(frozen=True, kw_only=True)
class Cluster(checks.Checked):
    """This node's name, the NATS servers through which it meets others, and what it shares with them."""

    node: str = ""
    servers: str | Sequence[str] = field(default=(), repr=False)
    name: str = "bulkheads"
    expose: Sequence[str] = ()
    remote: Sequence[str] = ()
    pools: Sequence[str] = ()
    wait_s: float = 7 * 86_400
    timeout_s: float = 10
    stream_mb: int = 256
    stream_replicas: int = 1
    credentials: FilePath | None = None
    user: str | None = None
    password_env: str | None = None
    token_env: str | None = None
    tls_ca: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    _RULES: ClassVar[dict[str, checks.Check]] = {
        "node": checks.node,
        "servers": _servers,
        "name": _cluster_name,
        "expose": checks.each(checks.name, "indexer"),
        "remote": checks.each(_remote, "indexer@b"),
        "pools": checks.each(checks.name, "worker"),
        "wait_s": _between(1, MAX_WAIT_S),
        "timeout_s": _between(0.5, 3600),
        "stream_mb": checks.whole(4),
        "stream_replicas": checks.whole(1, 5),
        "user": checks.optional(_text),
        "password_env": checks.optional(_variable),
        "token_env": checks.optional(_variable),
        **dict.fromkeys(PATH_KEYS, checks.optional(checks.path)),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.user) != bool(self.password_env):
            raise self._refusal("user and password_env go together. Give both.")
        if self.tls_key and not self.tls_cert:
            raise self._refusal("tls_key needs tls_cert.")
        names = [*(address.partition(AT)[0] for address in self.remote), *set(self.pools)]
        for name in names:
            if names.count(name) > 1:
                raise self._refusal(f"{name!r} stands twice in remote and pools. A name leads to one place.")

    @property
    def _beat_s(self) -> float:
        return self.timeout_s / 5
