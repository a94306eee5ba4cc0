"""A NATS server of the test's own, on loopback, and nodes that meet through it."""

import asyncio
import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request
import warnings

import nats
import nkeys
import pytest

import bulkheads
from bulkheads import Cluster, Supervisor
from support import until


def server_program():
    if path := shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    why = "The cluster's tests need `nats-server` on PATH."
    if os.environ.get("BULKHEADS_REQUIRE_NATS"):
        pytest.fail(why)
    warnings.warn(f"Skipped. {why}", stacklevel=1)  # pytest prints warnings, but not reasons for skips
    return pytest.skip(why)


class Server:
    def __init__(self, folder, config="", jetstream=True):
        self._program, self._folder, self._jetstream = server_program(), folder, jetstream
        self.store = folder / "store"
        folder.mkdir()
        self.configure(config)
        # Held for the whole test, so that nothing else takes the port while the server is down.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        self.process = None

    def configure(self, config):
        (self._folder / "nats.conf").write_text(config)

    def start(self):
        log = self._folder / "log"
        command = [self._program, "-c", self._folder / "nats.conf", "-a", "127.0.0.1", "-p", str(self.port)]
        with log.open("w") as file:
            stored = ["--jetstream", "--store_dir", self.store] * self._jetstream
            self.process = subprocess.Popen([*command, *stored], stderr=file)
        until(lambda: "Server is ready" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        return self

    def has_caught_up(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            opener.open(f"http://127.0.0.1:{self.http_port}/healthz", timeout=5),
        ):
            return True
        return False

    def stored(self, stream):
        async def count():
            async with await nats.connect(self.url) as client:
                with contextlib.suppress(nats.js.errors.NotFoundError):
                    return (await client.jetstream().stream_info(stream)).state.messages

        return asyncio.run(count())

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.kill()
        self._reserved.close()


class Site:
    """Starts nodes by name. Each name keeps its state directory."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._servers = folder, stack, 0
        self._nodes = contextlib.ExitStack()
        self.server = None

    def serve(self, config="", start=True, **options):
        self._servers += 1
        self.server = Server(self._folder / f"nats{self._servers}", config, **options)
        self._stack.callback(self.server.close)
        return self.server.start() if start else self.server

    def serve_three(self):
        servers = [self.serve(start=False) for _ in range(3)]
        ports = [self.serve(start=False).port for _ in servers]  # only to reserve them
        routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports])
        for server, port in zip(servers, ports, strict=True):
            server.http_port = self.serve(start=False).port
            cluster = f"cluster {{ name: c, listen: '127.0.0.1:{port}', routes: {routes} }}"
            server.configure(f"server_name: s{port}\nhttp: '127.0.0.1:{server.http_port}'\n{cluster}")
            server.start()
        until(lambda: all(server.has_caught_up() for server in servers), 60)
        return servers

    def node(self, name, *children, home=None, settings=None, **cluster):
        cluster = {"servers": (self.server or self.serve()).url, "timeout_s": 30} | cluster
        tree, state_dir = Supervisor("root", children, max_restarts=None), self._folder / (home or name)
        node = bulkheads.start(
            tree, state_dir=state_dir, cluster=Cluster(node=name, **cluster), **settings or {}
        )
        return self._nodes.enter_context(node)


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        made = Site(tmp_path, stack)
        with made._nodes:
            yield made


def state_of(node, other):
    return next((status.state for status in node.nodes() if status.name == other), None)


def meet(*nodes):
    """Wait until each of these has seen the others."""
    names = [node.nodes()[0].name for node in nodes]
    until(lambda: all(state_of(node, name) == "up" for node in nodes for name in names))


def waiting(node):
    return sum(status.waiting for status in node.nodes())


def toml(name, url, actors, **cluster):
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in cluster.items())
    children = "".join(
        f'[[children]]\nname = "{child}"\nactor = "{actor}"\n' for child, actor in actors.items()
    )
    return f'name = "root"\n[cluster]\nnode = "{name}"\nservers = "{url}"\n{table}{children}'


def operator_setup():
    """A server's configuration for JWT authentication, and the credentials file of its one user."""

    def text(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    def jwt(issuer, subject, **about):
        claims = {"iat": 1, "iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": about | {"version": 2}})
        signed = ".".join(text(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{text(issuer.sign(signed.encode()))}"

    prefixes = (nkeys.PREFIX_BYTE_OPERATOR, *[nkeys.PREFIX_BYTE_ACCOUNT] * 2, nkeys.PREFIX_BYTE_USER)
    operator, system, account, user = (
        nkeys.from_seed(nkeys.encode_seed(os.urandom(32), p)) for p in prefixes
    )
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = free | dict.fromkeys(("conn", "streams", "consumer", "mem_storage", "disk_storage"), -1)
    config = f"""
        operator: {jwt(operator, operator, type="operator")}
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload {{
            {system.public_key.decode()}: {jwt(operator, system, type="account")}
            {account.public_key.decode()}: {jwt(operator, account, type="account", limits=limits)}
        }}
    """
    blocks = {"NATS USER JWT": jwt(account, user, type="user", **free), "USER NKEY SEED": user.seed.decode()}
    return config, "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n\n" for k, v in blocks.items())
