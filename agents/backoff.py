"""How long to leave a server alone after it has failed."""

from __future__ import annotations

import contextlib
import email.utils
import random
import time
from collections.abc import Callable, Mapping

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 60.0
_MAX_RETRY_AFTER_S = 3600.0


def backoff_s(failures: int, retry_after_s: float) -> float:
    """Never before the server said, and spread so that agents do not all return at once."""
    own_s = min(FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 20), MAX_BACKOFF_S)
    return max(own_s * random.uniform(0.5, 1), retry_after_s * random.uniform(1, 1.1))


def retry_after_s(headers: Mapping[str, str]) -> float:
    readers: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readers:
        with contextlib.suppress(KeyError, ValueError):
            if (wait_s := read()) >= 0:
                return min(wait_s, _MAX_RETRY_AFTER_S)
    return 0.0
