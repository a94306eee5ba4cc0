"""Specs as bytes, for other processes and the journal.

In a decoded `Child` the actor is a "module:Class" string and each argument and payload is still encoded,
so the supervisor process can hold it without importing or decoding anything of the user's.
"""

from __future__ import annotations

import functools
from typing import Any

from . import codec
from .errors import InvalidMessage, InvalidSpec
from .specs import Child, Spec, Supervisor, settings_of


def encode_spec(spec: Spec) -> bytes:
    return codec.encode(_flatten(spec, encode_args=True))


def reencode_spec(spec: Spec) -> bytes:
    """Encode a spec that came from `decode_spec`."""
    return codec.encode(_flatten(spec, encode_args=False))


def decode_spec(data: bytes) -> Spec:
    return _restore(codec.decode(data))


@functools.lru_cache(maxsize=1024)
def decode_child(data: bytes) -> Child:
    """Cached, so that a forked actor finds the fork server's copy."""
    spec = decode_spec(data)
    assert isinstance(spec, Child)
    return spec


def _flatten(spec: Spec, *, encode_args: bool) -> dict[str, Any]:
    flat = settings_of(spec)
    if isinstance(spec, Supervisor):
        return flat | {"children": [_flatten(child, encode_args=encode_args) for child in spec.children]}
    schedules = [settings_of(each) for each in spec.schedules]
    if encode_args:
        flat["args"] = {key: _encode(spec, value, f"args[{key!r}]") for key, value in spec.args.items()}
        for each in schedules:
            each["payload"] = _encode(spec, each["payload"], f"the payload of the schedule {each['kind']!r}")
    return flat | {"actor": spec._actor_path, "schedules": schedules}


def _encode(child: Child, value: Any, name: str) -> bytes:
    try:
        return codec.encode(value, name)
    except InvalidMessage as error:
        raise InvalidSpec(f"child {child.name!r}: {error}") from None


def _restore(flat: dict[str, Any]) -> Spec:
    if "children" in flat:
        children = [_restore(child) for child in flat.pop("children")]
        return Supervisor(**flat, children=children)
    return Child(**flat)
