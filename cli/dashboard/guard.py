"""Who may ask. Other users of the machine, and any web page in the browser, can reach a loopback port."""

from __future__ import annotations

import hmac
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With any port, since an SSH tunnel may have another at its near end.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class AccessCheck:
    """Every path needs the token, but for the `public` ones, which hold the page's own code.

    The token travels in a header. A cookie would also go to every other port of this host.
    """

    def __init__(self, app: ASGIApp, token: str, public: frozenset[str]) -> None:
        self._app = app
        self._credentials = f"Bearer {token}".encode()
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        app = JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return 403, "The dashboard answers only as 127.0.0.1 or localhost. Use the URL that it printed."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return 403, "The dashboard answers only its own page. Use the URL that it printed."
        given = headers.get("authorization", "").encode("latin-1")
        if path not in self._public and not hmac.compare_digest(given, self._credentials):
            return 401, "The token is missing or old. Open the URL that `bulkheads dashboard` printed."
        return None
