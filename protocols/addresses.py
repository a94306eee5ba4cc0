"""Addresses: a child, "chat"; one of its keys, "chat/alice"; and either on another node, "chat@b/alice"."""

from __future__ import annotations

import re
from urllib.parse import quote, unquote

from .errors import InvalidMessage

SLASH = "/"
AT = "@"
ANY_NODE = "*"
"""As a node's name: whichever has room in a pool that spans nodes."""
MAX_KEY_CHARS = 1_000_000

_UNUSUAL = re.compile(r"[^\w.@:+=,~-]")


def address(name: str, key: str) -> str:
    """Printable, without spaces, and different for each key."""
    if not isinstance(key, str) or len(key) > MAX_KEY_CHARS:
        raise InvalidMessage(f"A key must be text of up to {MAX_KEY_CHARS:,} characters, not {key!r:.80}.")
    return name + SLASH + _UNUSUAL.sub(lambda found: quote(found[0], "", errors="surrogatepass"), key)


def child_of(name: str) -> str:
    return name.partition(SLASH)[0]


def node_of(name: str) -> str | None:
    _, at, node = child_of(name).partition(AT)
    return node if at else None


def on_node(name: str, node: str | None) -> str:
    """The same child and key, on that node or on this one."""
    child, slash, key = name.partition(SLASH)
    return child.partition(AT)[0] + (AT + node if node else "") + slash + key


def key_of(name: str) -> str | None:
    _, slash, key = name.partition(SLASH)
    try:
        return unquote(key, errors="surrogatepass") if slash else None
    except UnicodeError:
        return key  # typed by hand, with a % that escapes nothing


def normal(name: str) -> str:
    """An address typed by hand, as `address` would have written it."""
    key = key_of(name)
    return name if key is None else address(child_of(name), key)
