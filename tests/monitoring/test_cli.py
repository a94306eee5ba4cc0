"""`health`, `metrics`, and what `run` tells Prometheus, an OTLP receiver and systemd."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
import support.actors.monitoring
from prometheus_client.parser import text_string_to_metric_families
from support import ROOT, is_alive, kill, until
from support.actors.monitoring import Receiver, get
from support.cli import ACTORS, COMMAND, Project, family, read_until

import bulkheads
from bulkheads.cli import systemd as cli_systemd

no_ambient_settings = support.actors.monitoring.no_ambient_settings
TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "app").write()
    yield project
    project.close()


def value_of(name, text):
    families = text_string_to_metric_families(text)
    (value,) = [sample.value for family in families for sample in family.samples if sample.name == name]
    return value


@pytest.mark.slow
def test_run_serves_metrics_and_exports_the_trace_of_a_command(project):
    with Receiver() as receiver:
        host = project.spawn("run", "--metrics-port", "0", "--otlp", receiver.open().url)
        url = re.search(r"(http://127.0.0.1:\d+)/metrics", read_until(host.stderr, "Serving"))[1]
        read_until(host.stderr, "The tree is up")
        project("call", "worker", "chain", 1, env={"TRACEPARENT": f"00-{TRACE}-{SPAN}-01"})
        first, second = receiver.trace(TRACE, 2)
        assert (first.parent_span_id.hex(), second.parent_span_id) == (SPAN, first.span_id)
        assert receiver.resource["service.name"] == "bulkheads"
        assert value_of("bulkheads_messages_handled_total", get(f"{url}/metrics")[1]) == 2
        assert value_of("bulkheads_messages_handled_total", project("metrics").stdout) == 2
        assert get(f"{url}/healthz")[0] == 200
        assert project("health").stdout == "healthy\n"

        taken = project.refusal("run", "--state-dir", "other", "--metrics-port", url.rpartition(":")[2])
        assert "Choose another" in taken
        assert not (project.folder / "other" / "journal.db").exists()

        with bulkheads.connect(project.state_dir) as node:
            (last := node.ref("worker").submit("echo", 1)).result(30)
        host.terminate()
        assert host.wait(30) == 0
        assert receiver.of(last.message_id)


def test_a_detached_run_exports_what_an_earlier_one_was_not_asked_to(project):
    with Receiver() as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.open().url}
        project.detach(env=env)
        with bulkheads.connect(project.state_dir) as node:
            (reply := node.ref("worker").submit("echo", 1)).result(30)
        project("stop")
        assert receiver.requests == []
        project.detach("--otlp", env=env)
        assert receiver.span(reply.message_id).name == "worker echo"
        project("stop")


@pytest.mark.slow
def test_spans_that_a_killed_host_had_not_sent_are_sent_by_the_next(project):
    with Receiver() as receiver:
        host = project.detach("--otlp", receiver.url)
        message_id = project.json("send", "worker", "echo", 1)["id"]
        until(lambda: bulkheads.History(project.state_dir).message(message_id).state == "handled")
        pids = family(host)
        kill(host)
        until(lambda: not any(map(is_alive, pids)))
        project.detach("--otlp", receiver.open().url)
        assert receiver.span(message_id).name == "worker echo"
        project("stop")


def test_without_a_node(project):
    assert value_of("bulkheads_up", project("metrics").stdout) == 0
    health = project.json("health", code=1)
    assert (health["healthy"], "No node is running" in health["reasons"][0]) == (False, True)
    assert "over 0" in project.refusal("health", "--timeout", "0", code=2)
    assert "Put FILE before --otlp" in project.refusal("run", "--otlp", "bulkheads.toml", code=2)
    server = project.spawn("metrics", "--port", "0")
    assert value_of("bulkheads_up", get(server.stdout.readline().split()[1])[1]) == 0
    server.terminate()
    assert server.wait(30) == 0


class Manager:
    """The socket that systemd would listen on."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(30)
        self.heard = []

    def hear(self, text=""):
        while True:
            self.heard.append(self.socket.recv(4096).decode())
            if text in self.heard[-1]:
                return self.heard[-1].splitlines()


@pytest.mark.slow
def test_systemd_hears_of_the_start_reloads_and_the_stop_and_is_fed_only_by_a_live_supervisor(project):
    with tempfile.TemporaryDirectory() as folder, (systemd := Manager(f"{folder}/notify")).socket:
        variables = {"NOTIFY_SOCKET": f"{folder}/notify", "WATCHDOG_USEC": "400000", "WATCHDOG_PID": ""}
        host = project.spawn("run", env=os.environ | variables)
        assert systemd.hear() == ["READY=1", "STATUS=The tree is up."]
        with bulkheads.connect(project.state_dir, wait_s=0) as node:
            assert {status.state for status in node.status().values()} == {"running"}
            node.ref("worker").call("echo", 1)
            supervisor = node.pid
        assert systemd.hear("1 handled")[0] == "WATCHDOG=1"
        for pid in family(host.pid)[1:]:
            assert not variables.keys() & psutil.Process(pid).environ().keys()

        kill(supervisor, signal.SIGSTOP)
        try:
            systemd.hear("does not answer")
            assert systemd.hear() == ["STATUS=The supervisor process does not answer."]
        finally:
            kill(supervisor, signal.SIGCONT)
        systemd.hear("WATCHDOG=1")

        for actors, status in (("def (", "The reload failed"), (ACTORS, "Reloaded")):
            project.write(actors=actors)
            host.send_signal(signal.SIGHUP)
            assert re.fullmatch(r"MONOTONIC_USEC=\d+", systemd.hear("RELOADING=1")[1])
            assert status in systemd.hear("READY=1")[1]

        (project.folder / "slow-stop").touch()
        host.terminate()
        systemd.hear("STOPPING=1")
        until((project.folder / "stop-gate.held").exists)
        (project.folder / "stop-gate").touch()
        assert host.wait(30) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")
@pytest.mark.parametrize("is_ours", [True, False])
def test_the_watchdog_is_fed_only_by_the_process_that_it_watches(run, monkeypatch, is_ours):
    address = f"@bulkheads-test-{os.urandom(8).hex()}"
    monkeypatch.setattr(cli_systemd, "_STATUS_EVERY_S", 0.1)
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() if is_ours else os.getppid()))
    with (systemd := Manager(address)).socket, cli_systemd.Notifier().serving(run()):
        assert ("WATCHDOG=1" in systemd.hear("0 handled")) == is_ours


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_sample_unit(tmp_path):
    text = (ROOT / "examples" / "bulkheads.service").read_text()
    text = text.replace("/opt/app/venv/bin/bulkheads", COMMAND)
    (unit := tmp_path / "bulkheads.service").write_text(text.replace("/bin/kill", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert (done.returncode, "bulkheads.service" in done.stderr) == (0, False), done.stderr
