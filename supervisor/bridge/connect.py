"""Connect to a NATS server, and put what goes wrong in words that name the mend."""

from __future__ import annotations

import asyncio
import contextlib
import os
import ssl
from typing import Any

import nats.errors
import nats.js.errors
from nats.aio import client as nats_client

from ...protocols.cluster import PATH_KEYS, Cluster, without_secrets
from ...protocols.control_frames import wire_text

_CONNECT_S = 4
_NO_JETSTREAM = (
    nats.js.errors.ServiceUnavailableError,
    nats.js.errors.NoStreamResponseError,
    nats.errors.NoRespondersError,
)


class NatsClient(nats_client.Client):
    """An account's own `max_payload` comes in a later INFO than the server's, which nats-py passes over."""

    largest_payload = 0

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self._max_payload = info.get("max_payload", self._max_payload)
        self.largest_payload = max(self.largest_payload, self._max_payload)
        await super()._process_info(info, initial_connection)


class ConnectError(Exception):
    """Ends a session."""

    def __init__(self, why: str, cause: str) -> None:
        super().__init__(wire_text(why))
        self.cause = cause


async def dial(cluster: Cluster) -> tuple[NatsClient, asyncio.Future[Exception]]:
    """A connection to the first server that takes one, and the first thing that then goes wrong with it."""
    options, failures = _credentials(cluster), []
    for url in cluster.servers:
        try:
            return await _connect(url, options | {"name": f"{cluster.name} node {cluster.node}"})
        except Exception as error:
            failures.append(_why_not(without_secrets(url), error, "tls" in options or url.startswith("tls:")))
    raise ConnectError(
        " ".join(map(str, failures)), "+".join(sorted({failure.cause for failure in failures}))
    )


async def _connect(url: str, options: dict[str, Any]) -> tuple[NatsClient, asyncio.Future[Exception]]:
    client = NatsClient()
    broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def on_error(error: Exception | None = None) -> None:
        if not broken.done():
            broken.set_result(error or client.last_error or ConnectionError("it was closed"))

    try:
        async with asyncio.timeout(_CONNECT_S):
            await client.connect(
                url,
                allow_reconnect=False,  # or it would send what it had buffered after newer mail
                max_reconnect_attempts=1,  # the first connection counts these too, and 0 means for ever
                reconnect_time_wait=0,
                connect_timeout=_CONNECT_S,
                error_cb=on_error,
                closed_cb=on_error,
                **options,
            )
            await client.flush(_CONNECT_S)  # that INFO comes before the answer to this
    except Exception as error:
        cause = broken.result() if broken.done() and isinstance(error, nats.errors.NoServersError) else error
        await hang_up(client)
        raise cause from None
    return client, broken


async def hang_up(client: NatsClient) -> None:
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), 1)


def _credentials(cluster: Cluster) -> dict[str, Any]:
    """Read at each connection, so a renewed file is used without a restart."""
    options: dict[str, Any] = {"user": cluster.user}
    for option, variable in (("password", cluster.password_env), ("token", cluster.token_env)):
        if variable:
            options[option] = os.environ.get(variable)
            if not options[option]:
                raise ConnectError(
                    f"The variable {variable} is not set, and should hold the NATS {option}.", "auth"
                )
    for key in PATH_KEYS:
        if (path := getattr(cluster, key)) and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ConnectError(f"The cluster's {key} file, {path}, cannot be read. Check the path.", "files")
    if cluster.credentials:
        with open(cluster.credentials, "rb") as file:
            text = file.read(2**20)
        if not (b"BEGIN NATS USER JWT" in text and b"BEGIN USER NKEY SEED" in text):  # the client would spin
            raise ConnectError(
                f"{cluster.credentials} is not a NATS credentials file. `nsc` makes one.", "files"
            )
    try:
        if cluster.tls_ca or cluster.tls_cert:  # the client then refuses a server that has no TLS
            options["tls"] = ssl.create_default_context(cafile=cluster.tls_ca)
        if cluster.tls_cert:
            options["tls"].load_cert_chain(cluster.tls_cert, cluster.tls_key, password="")
    except OSError as error:
        raise ConnectError(
            f"The cluster's TLS files cannot be used ({error}). They must be PEM.", "files"
        ) from None
    return options | {"user_credentials": cluster.credentials}


def _why_not(url: str, error: Exception, uses_tls: bool) -> ConnectError:
    if "authoriz" in str(error).lower() or "authentic" in str(error).lower():
        mend = "Check credentials, user and password_env, or token_env."
        return ConnectError(f"The NATS server at {url} refused this node's credentials. {mend}", "auth")
    # A server that dislikes our certificate just hangs up.
    hung_up = isinstance(error, BrokenPipeError | ConnectionResetError | nats.errors.Error)
    if isinstance(error, ssl.SSLError) or (uses_tls and hung_up and not isinstance(error, TimeoutError)):
        mend = "Check tls_ca, tls_cert, tls_key and the server's own TLS settings."
        return ConnectError(f"TLS with the NATS server at {url} failed ({_cause(error)}). {mend}", "tls")
    mend = "Check servers, and that it runs."
    return ConnectError(
        f"The NATS server at {url} cannot be reached ({_cause(error)}). {mend}", "unreachable"
    )


def explain(error: BaseException) -> ConnectError:
    """Why a session that was connected has ended."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectError):
        return error
    if isinstance(error, _NO_JETSTREAM):
        mend = "Start the NATS server with --jetstream. Of several, most must be up."
        return ConnectError(f"JetStream does not answer. {mend}", "jetstream")
    if isinstance(error, nats.js.errors.APIError):
        mend = "If this lasts, check stream_mb and stream_replicas against the servers' limits."
        return ConnectError(f"JetStream refused a request ({error.description}). {mend}", "refused")
    if "permissions violation" in str(error).lower():
        return ConnectError(
            f"NATS denies this node's user a subject ({_cause(error)}). Allow it.", "permissions"
        )
    return ConnectError(f"The connection to NATS was lost ({_cause(error)}).", "unreachable")


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, OSError) and error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno)
    return str(error).removeprefix("nats: ") or type(error).__name__
