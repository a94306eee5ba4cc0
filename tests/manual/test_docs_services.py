"""The recipes of docs/services.md, as files of a project, with the real libraries and a real daemon."""

import contextlib
import json
import socket
import subprocess
import sys
from collections import Counter

import httpx
import pytest
import sqlalchemy
from support import until
from support.cli import Project
from support.docs import DOCS, blocks
from support.postgres import postgres
from support.web import is_listening

import bulkheads

pytestmark = pytest.mark.slow

FILES = {block.file_name: block.text for block in blocks(DOCS / "services.md", language="python")}


@pytest.fixture(scope="module")
def database():
    with postgres() as url:
        yield url


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as cli:
        yield cli


def write(project, tree, recipes, **files):
    project.write(f'name = "app"\n{tree}')
    for name, text in (
        {name: FILES[name] for name in recipes} | {f"{k}.py": v for k, v in files.items()}
    ).items():
        (path := project.folder / name.replace("__", "/")).parent.mkdir(exist_ok=True)
        path.write_text(text)


def child(name, actor, more=""):
    return f'[[children]]\nname = "{name}"\nactor = "{actor}"\nretry_backoff_s = 0\n{more}\n'


def query(url, statement):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        result = connection.execute(sqlalchemy.text(statement))
        return result.all() if result.returns_rows else None


def cut_connections(url):
    others = (
        "FROM pg_stat_activity WHERE usename = 'test' AND pid != pg_backend_pid() AND datname IS NOT NULL"
    )
    return len(query(url, f"SELECT pg_terminate_backend(pid, 30000) {others}"))


def test_each_recipe_is_used_here():
    assert FILES.keys() == {"jobs.py", "shop/orders.py", "web.py", "accounts.py", "reporting.py"}


SETTINGS = "import pathlib\nBASE_DIR = pathlib.Path(__file__).parent.parent\nINSTALLED_APPS = ['shop']"
PLACE_ORDERS = """
import jobs
from django.db import connection, transaction
from shop.models import Order
from shop.orders import node, place_order

with connection.schema_editor() as editor:
    editor.create_model(Order)
for _ in range(20):
    place_order()
with transaction.atomic():
    place_order()
    transaction.set_rollback(True)
"""


def test_django(project, database):
    host = sqlalchemy.make_url(database).query["host"]
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "test", "HOST": host}
    default |= {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
    write(
        project,
        child("orders", "jobs:Orders", "replicas = 2"),
        ["jobs.py", "shop/orders.py"],
        shop__settings=f"{SETTINGS}\nDATABASES = { {'default': default} }",
        shop__models="from django.db import models\nclass Order(models.Model):\n"
        "    confirmed = models.BooleanField(default=False)",
        place=PLACE_ORDERS,
    )
    subprocess.run([sys.executable, "place.py"], cwd=project.folder, check=True)  # before any node has run
    project.detach()
    with bulkheads.connect(project.state_dir) as node:
        node.drain()
        assert query(database, "SELECT count(*) FROM shop_order WHERE confirmed") == [(20,)]
        assert (node.count(), cut_connections(database) > 0) == (20, True)
        assert [r.reason for r in node.ref("orders").map("confirm", [1, 2, 3, 999])] == [None] * 3 + [
            "rejected"
        ]
        assert node.events(kind="crashed") == []


WORKER = """
from bulkheads import Actor, handler

class Worker(Actor):
    @handler
    def run(self, number: int) -> None: ...
"""


@pytest.mark.parametrize("options", [["--threads", "3"], ["--preload"]], ids=["threads", "preload"])
def test_flask_under_gunicorn(project, options):
    write(project, child("worker", "work:Worker"), ["web.py"], work=WORKER)
    project.detach()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "web:app",
        "--workers",
        "3",
        "--max-requests",
        "10",
        *options,
    ]
    with subprocess.Popen([*command, "--bind", f"127.0.0.1:{port}"], cwd=project.folder) as server:

        def ask(method, path, **body):
            with contextlib.suppress(httpx.TransportError):  # a worker that is being replaced may drop one
                return httpx.request(method, f"http://127.0.0.1:{port}{path}", timeout=60, **body).json()

        try:
            until(lambda: is_listening(port), 60)
            ids = [until(lambda n=n: ask("POST", "/jobs", json=n))["id"] for n in range(15)]
            project("stop")
            ids += [until(lambda n=n: ask("POST", "/jobs", json=n))["id"] for n in range(15)]
            assert until(lambda: ask("GET", f"/jobs/{ids[-1]}"))["state"] == "queued"
            project.detach()
            for job in ids:
                until(lambda job=job: ask("GET", f"/jobs/{job}") == {"state": "handled", "progress": None})
        finally:
            server.terminate()


@pytest.mark.parametrize("more", ["replicas = 2", "concurrency = 4"])
def test_sqlalchemy(project, database, more):
    query(database, "DROP TABLE IF EXISTS credits; CREATE TABLE credits (id text PRIMARY KEY, cents int)")
    write(project, child("accounts", "accounts:Accounts", more), ["accounts.py"])
    project.detach(env={"DATABASE_URL": database})
    with bulkheads.connect(project.state_dir) as node:
        assert [r.ok for r in node.ref("accounts").map("credit", [*range(50), -5])] == [True] * 50 + [False]
        assert cut_connections(database) > 0
        node.ref("accounts").call("credit", 1000)
        assert node.events(kind="crashed") == []
    assert query(database, "SELECT count(*), sum(cents) FROM credits") == [(51, 2225)]


TRANSPORT = """
import json, sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

class ToFile(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("events.jsonl", "a") as file:
                file.write(json.dumps(event) + "\\n")

OPTIONS = {"transport": ToFile, "integrations": [LoggingIntegration(event_level=40)]}
"""

FAILING = """
import ctypes, logging, time
from bulkheads import Actor, Park, Reject, handler, start
from reporting import Reported

class Failing(Reported, Actor):
    @handler
    def divide(self, by: int) -> float:
        return 1 / by

    @handler(max_attempts=1)
    def segfault(self) -> None:
        ctypes.string_at(0)

    @handler(max_attempts=1, timeout_s=0.5)
    def hang(self) -> None:
        time.sleep(100)

    @handler
    def refuse(self) -> None:
        raise Reject("no")

    @handler
    def park(self) -> None:
        raise Park(until="never")

    @handler
    def log(self) -> None:
        logging.getLogger("app").error("logged")

if __name__ == "__main__":
    with start("bulkheads.toml") as node:
        calls = [("log",), ("divide", 0), ("divide", 1), ("segfault",), ("hang",), ("refuse",), ("park",)]
        print(*(node.ref("failing").send(*call) + "=" + call[0] for call in calls))
        node.drain()
"""


def test_sentry(project):
    (reporter,) = blocks(DOCS / "services.md", language="toml")
    write(
        project, reporter.text + child("failing", "failing:Failing"), [], failing=FAILING, transport=TRANSPORT
    )
    mocked = 'sentry_sdk.init("http://key@127.0.0.1:9/1", **__import__("transport").OPTIONS, '
    (project.folder / "reporting.py").write_text(FILES["reporting.py"].replace("sentry_sdk.init(", mocked))
    sent = subprocess.check_output([sys.executable, "failing.py"], cwd=project.folder, text=True)
    kinds = dict(pair.split("=") for pair in sent.split())
    events = [json.loads(line) for line in (project.folder / "events.jsonl").read_text().splitlines()]
    told = [(kinds[e["tags"]["message_id"]], e.get("fingerprint", ["in the actor"])[0]) for e in events]
    assert Counter(told) == {
        ("log", "in the actor"): 1,
        ("divide", "in the actor"): 3,
        **{(kind, "crashed"): 1 for kind in ("hang", "segfault")},
        **{(kind, "dead_letter"): 1 for kind in ("divide", "hang", "refuse", "segfault")},
    }
    raised = events[told.index(("divide", "in the actor"))]["exception"]["values"][0]
    assert (raised["type"], raised["stacktrace"]["frames"][-1]["function"]) == ("ZeroDivisionError", "divide")
    assert "in segfault" in events[told.index(("segfault", "crashed"))]["extra"]["traceback"]
