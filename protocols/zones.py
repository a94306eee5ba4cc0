"""Time zones as plain data. Each keeps its rules, and those of other libraries their class."""

from __future__ import annotations

import importlib
import re
from datetime import timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from .paths import NotRoundTrippable

_KEY = re.compile(r"[\w+-]+(/[\w+-]+)*")
"""Of the zone database. dateutil would take any other text for a path."""


def flatten(zone: Any) -> list[Any]:
    library, name = type(zone).__module__.partition(".")[0], type(zone).__name__
    if library == "pendulum":  # its datetimes take any other zone for none
        return ["pendulum", zone.key] if isinstance(zone, ZoneInfo) else ["pendulum", zone.offset, zone.name]
    if isinstance(zone, ZoneInfo) and zone.key:
        return ["zoneinfo", zone.key]
    if library == "pytz" and zone.zone:
        # A zone with summer time is one object for each offset, and these arguments choose among them.
        return ["pytz", zone.zone, *zone.__reduce__()[1][1:]]
    if (library, name) == ("dateutil", "tzlocal"):
        return ["dateutil", ""]
    if (library, name) == ("dateutil", "tzfile") and _KEY.fullmatch(
        key := zone._filename.rpartition("zoneinfo/")[2]
    ):
        return ["dateutil", key]
    if (offset := zone.utcoffset(None)) is not None:
        label = zone.tzname(None)
        return ["fixed", offset, *([] if label in (None, timezone(offset).tzname(None)) else [label])]
    raise NotRoundTrippable(f"its time zone, a {name}, has rules that have no name. Use zoneinfo.ZoneInfo")


def restore(flat: list[Any]) -> tzinfo:
    zone: tzinfo | None = None
    match flat:
        case ["zoneinfo", key]:
            zone = ZoneInfo(key)
        case ["fixed", *arguments]:
            zone = timezone(*arguments)
        case ["pendulum", *arguments]:
            pendulum = importlib.import_module("pendulum")
            zone = (pendulum.Timezone if len(arguments) == 1 else pendulum.FixedTimezone)(*arguments)
        case ["pytz", *arguments]:
            zone = importlib.import_module("pytz.tzinfo").unpickler(*arguments)
        case ["dateutil", ""]:
            zone = importlib.import_module("dateutil.tz").tzlocal()
        case ["dateutil", key] if _KEY.fullmatch(key):
            zone = importlib.import_module("dateutil.tz").gettz(key)
    if zone is None:
        raise NotRoundTrippable(f"the time zone {flat!r:.80} is not known here. Install tzdata")
    return zone
