"""Cron expressions, as Debian's cron reads them."""

from __future__ import annotations

from datetime import UTC, datetime, tzinfo
from difflib import get_close_matches
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from .checks import InvalidValue

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = "Write minute, hour, day of month, month and day of week, as in '30 3 * * MON-FRI'."
_SOME_TIME = 1_800_000_000


def expression(value: Any) -> str:
    if not isinstance(value, str) or len(value) > 255:
        raise InvalidValue(f"must be text. {_FORM}")
    fields = _NICKNAMES.get(value.strip().lower(), value).split()
    if len(fields) != 5:
        raise InvalidValue(f"must have five fields, and has {len(fields)}. {_FORM}")
    next_time(text := " ".join(fields), "UTC", _SOME_TIME)
    return text


def zone(value: Any) -> str:
    """Its name, since an offset alone would not follow daylight saving."""
    name = "UTC" if value is UTC else getattr(value, "key", value)
    if not isinstance(name, str):
        raise InvalidValue("must be a zone's name, such as 'Europe/Paris', or a ZoneInfo.")
    _zone(name := name.strip())
    return name


def next_time(text: str, zone_name: str, after: float) -> float:
    """The first match that is later than `after`."""
    from cronsim import CronSim, CronSimError

    try:
        # In an hour that is repeated, it may begin with a match from the first time round.
        matches = map(datetime.timestamp, CronSim(text, datetime.fromtimestamp(after, _zone(zone_name))))
        return next(at for at in matches if at > after)
    except CronSimError as error:
        raise InvalidValue(f"has a {str(error).lower()}. {_FORM}") from None
    except StopIteration:
        raise InvalidValue("matches no day in the next 50 years.") from None


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        known = {each.lower(): each for each in sorted(available_timezones())}
        nearest = get_close_matches(name.lower()[:100], known, n=1, cutoff=0.5)
        example = known[nearest[0]] if nearest else "Europe/Paris"
        raise InvalidValue(f"is not a time zone. Write a name such as {example!r}.") from None
