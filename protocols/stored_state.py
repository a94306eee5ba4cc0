"""An actor's state as the node holds it."""

import msgspec


class StoredState(msgspec.Struct, array_like=True, omit_defaults=True):
    version: int
    data: bytes
    """Empty if there are drafts, and no message has succeeded yet."""
    drafts_of: str = ""
    drafts: dict[str, bytes] = {}


unpack_state = msgspec.msgpack.Decoder(StoredState).decode
