"""Times as people type them."""

import re
import time
from datetime import datetime

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def moment(text: str) -> float:
    """So long ago, or a date with or without a time, which is local unless it has an offset."""
    if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd])", text.strip()):
        return time.time() - float(ago[1]) * _UNITS_S[ago[2]]
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        raise ValueError(
            f"{text!r:.40} is not a time. Write 30m, 2h, 7d, 2026-01-31 or 2026-01-31T09:00."
        ) from None


def future_moment(text: str) -> float:
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except ValueError:
        raise ValueError(f"{text!r:.40} is not a time. Write 2026-01-31T09:00, or use --delay.") from None
