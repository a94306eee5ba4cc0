"""What the dashboard's tests share: a tree, and the real command with a client for it."""

import contextlib
import http.client
import json
import subprocess
from typing import Any
from urllib.parse import urlencode, urlsplit

from bulkheads import Actor, Child, Park, Reject, Supervisor, handler
from support import until, wait_for_file
from support.cli import COMMAND

HTML = '<img src="/pwned" onerror="window.pwned=1"><script>window.pwned=1</script>'


class Worker(Actor):
    @handler
    def echo(self, value: Any) -> Any:
        return value

    @handler
    def double(self, number: int) -> int:
        return 2 * number

    @handler
    def say(self, text: str) -> None:
        print(text, flush=True)

    @handler
    def fail(self, why: str) -> None:
        raise ValueError(why)

    @handler
    def reject(self, value: Any) -> None:
        raise Reject(value if isinstance(value, str) else "no")

    @handler
    def read(self, path: str) -> str:
        try:
            with open(path) as file:
                return file.read()
        except FileNotFoundError:
            raise Reject("it is not there") from None

    @handler
    def hold(self, path: str) -> None:
        wait_for_file(path)

    @handler
    def park(self) -> None:
        raise Park(until="never")

    @handler
    def ask(self, text: str) -> dict:
        return vars(self.ctx.approval(text, {"diff": text}))

    @handler
    def chain(self, left: int) -> None:
        if left:
            self.ctx.ref(self.ctx.name).send("chain", left - 1)

    @handler
    def think(self, agent: str) -> None:
        tokens = {"input_tokens": 100, "output_tokens": 20, "cache_read_tokens": 300, "cache_write_tokens": 0}
        self.ctx.record("model", "small-model", agent=agent, cost_usd=0.25, shares={"system": 40}, **tokens)
        self.ctx.record("tool", "search", input=agent)
        self.ctx.ref("flaky").send("double", 4)


def tree():
    flaky = Child("flaky", Worker, max_attempts=2, retry_backoff_s=0.001)
    inner = Supervisor("inner", [flaky, Child("slow", Worker, shutdown_s=0)], max_restarts=None)
    return Supervisor(
        "app", [Child("worker", Worker), inner, Child("chat", Worker, keyed=True)], max_restarts=None
    )


class Dashboard:
    def __init__(self, process):
        self.process = process
        self.url = json.loads(process.stdout.readline())["url"]
        parts = urlsplit(self.url)
        self.port, self.token = parts.port, parts.fragment.removeprefix("token=")
        self.origin = f"http://{parts.netloc}"

    def request(self, path, body=None, **headers):
        """The status, the headers and the body. A header that is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            given = {name: value for name, value in headers.items() if value is not None}
            connection.request("GET" if body is None else "POST", path, body, given)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def get(self, route, code=200, **params):
        status, _, body = self.request(f"/api/{route}?{urlencode(params)}")
        assert status == code, body
        return json.loads(body, parse_constant=_refuse)

    def post(self, route, code=200, **fields):
        status, _, body = self.request(f"/api/{route}", json.dumps(fields))
        assert status == code, body
        return json.loads(body)

    def row(self, name, condition):
        """An actor's row in the tree, once it meets the condition."""
        rows = until(
            lambda: [row for row in self.get("tree")["rows"] if row["name"] == name and condition(row)]
        )
        return rows[0]


def _refuse(constant):
    raise AssertionError(f"a browser cannot read {constant} as JSON")


@contextlib.contextmanager
def dashboard(state_dir, *options):
    command = [COMMAND, "dashboard", "--state-dir", state_dir, "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Dashboard(process)
        finally:
            process.kill()
