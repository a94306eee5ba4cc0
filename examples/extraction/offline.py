"""A scripted model, which reads invoices that are laid out as the samples are and refuses any other."""

import contextlib
import re
from collections.abc import Iterator

from bulkheads.agents.testing import ModelServer, Request, refuse

LAYOUT = re.compile(
    r"(?P<vendor>.+)\nInvoice (?P<number>\S+)\n(?:.*\n)*?Total due: (?P<total>[\d.]+) (?P<currency>\w+)"
)


def script(request: Request) -> object:
    found = LAYOUT.match(request.prompt)
    return found.groupdict() | {"total": float(found["total"])} if found else refuse()


@contextlib.contextmanager
def model() -> Iterator[None]:
    with ModelServer(script) as server, server.sealed():
        yield
