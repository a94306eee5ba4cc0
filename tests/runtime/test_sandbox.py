"""Each rule of the sandbox, tried by a confined actor, and by a free one to show that the try can succeed."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import is_alive, kill, pid_of, until
from support.actors.sandbox import Listener, Trier
from support.machine import can_confine

from bulkheads import (
    CallFailed,
    Child,
    ChildError,
    InvalidSpec,
    Node,
    Sandbox,
    StartFailed,
    Supervisor,
    start,
)
from bulkheads.agents.testing import ModelServer

DENIED = "PermissionError"


@dataclass
class Scene:
    node: Node
    home: Path

    def tries(self, name, code):
        return self.node.ref(name).call("attempt", code.replace("~", str(self.home)), timeout_s=60)

    def heard(self, name):
        self.node.drain(60)
        return self.node.ref(name).call("take")


pytestmark = pytest.mark.cold  # what /proc says of a process's environment is part of these tests


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    home = tmp_path_factory.mktemp("sandbox")
    for folder in ("data", "out", "project"):
        (home / folder).mkdir()
    for file in ("data/report", "secret", "project/.env", "project/helper.py"):
        (home / file).write_text("VALUE = 7")
    strict = Sandbox(pass_env=["GIVEN_*"], read=[home / "data"], write=[home / "out"], recipients=["friend"])
    loose = Sandbox(read=[home], network=True, topics=["news.*"])
    children = [
        Child("friend", Listener, subscribe=["news.*", "orders"]),
        Child("stranger", Listener),
        Child("free", Trier),
        Child("strict", Trier, sandbox=strict, env={"OWN": "1"}, max_attempts=1),
        Child("loose", Trier, sandbox=loose),
        Child("keyed", Trier, sandbox=Sandbox(recipients=[]), keyed=True),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIVEN_KEY", "given")
        patch.setenv("WITHHELD_KEY", "withheld-dummy")
        patch.syspath_prepend(home / "project")
        with start(Supervisor("root", children, max_restarts=None), state_dir=home / "state") as node:
            yield Scene(node, home)


@can_confine
@pytest.mark.slow
def test_it_has_only_the_variables_that_it_was_given(scene):
    code = "[os.environ.get(name) for name in ('GIVEN_KEY', 'WITHHELD_KEY', 'OWN')]"
    assert scene.tries("strict", code) == ["given", None, "1"]
    assert scene.tries("free", code) == ["given", "withheld-dummy", None]
    assert scene.tries("strict", "b'withheld' in Path('/proc/self/environ').read_bytes()") is False


@can_confine
@pytest.mark.slow
def test_proc_does_not_give_away_the_others_even_where_all_may_be_read(scene, run):
    code = "b'withheld' in Path('/proc/%d/environ').read_bytes()"
    stats = scene.node.stats()
    for pid in (stats.supervisor_pid, stats.fork_server_pid, pid_of(scene.node, "free")):
        assert scene.tries("free", code % pid) is True
        assert scene.tries("strict", code % pid) == DENIED
    node = run(Child("reader", Trier, sandbox=Sandbox(read=["/"])))
    reader = node.ref("reader")
    assert reader.call("attempt", f"bool(Path('/proc/{node.pid}/stat').read_text())") is True
    for path in (f"/proc/{node.pid}/environ", f"/proc/{node.pid}/mem", node.state_dir / "journal.db"):
        assert reader.call("attempt", f"open({str(path)!r}, 'rb').close()") == DENIED
    assert (
        reader.call("attempt", f"open('/proc/{node.pid}/root{node.state_dir}/journal.db').close()") == DENIED
    )


@can_confine
@pytest.mark.parametrize(
    "code",
    [
        "Path('~/secret').read_text()",
        "Path('~/project/.env').read_text()",
        "os.listdir('~')",
        "Path('~/data/new').write_text('x')",
        "os.truncate('~/data/report', 9)",
        "open('~/project/helper.py', 'a').close()",
        "Path('~/state/journal.db').read_bytes()[:1]",
        "Path('~/state/node.json').read_text()",
        "self.in_thread('open(\"~/secret\").read()')",
        "self.in_subprocess('open(\"~/secret\")')",
    ],
)
def test_files_that_it_was_not_given_are_denied(scene, code):
    assert scene.tries("strict", code) == DENIED
    assert scene.tries("free", code) != DENIED


@can_confine
def test_it_can_use_what_it_was_given_and_its_own_workspace(scene):
    assert scene.tries("strict", "Path('~/data/report').read_text()") == "VALUE = 7"
    assert scene.tries("strict", "Path('~/out/made').write_text('x')") == 1
    assert scene.tries("strict", "__import__('helper').VALUE") == 7
    assert scene.tries("strict", "(self.ctx.workspace / 'note').write_text('xy')") == 2
    assert scene.tries("strict", "tempfile.mkdtemp()").startswith(str(scene.home / "state/workspaces/strict"))
    assert scene.tries("strict", "self.in_subprocess('open(\"~/data/report\")')") == "allowed"
    assert scene.tries("strict", "asyncio.run(asyncio.sleep(0, 5))") == 5
    assert scene.tries("strict", "self.ctx.step('one', lambda: 1)") == 1


@can_confine
def test_a_folder_that_holds_the_state_directory_is_readable_around_it(scene):
    scene.tries("strict", "(self.ctx.workspace / 'note').write_text('xy')")
    assert scene.tries("loose", "Path('~/secret').read_text()") == "VALUE = 7"
    for path in ("journal.db", "journal.db-wal", "workspaces/strict/note"):
        assert scene.tries("loose", f"Path('~/state/{path}').read_bytes()") == DENIED


@can_confine
@pytest.mark.slow
def test_a_link_that_it_plants_leads_nowhere_then_or_after_a_restart(scene):
    scene.tries("strict", "os.symlink('~/state/journal.db', '~/out/link.py')")
    assert scene.tries("strict", "os.link('~/state/journal.db', '~/out/hard')") in (DENIED, "OSError")
    for _ in range(2):
        assert scene.tries("strict", "Path('~/out/link.py').read_bytes()") == DENIED
        scene.node.restart("strict")


@can_confine
def test_keys_are_kept_from_each_other(scene):
    path = scene.tries("keyed/ann", "(p := self.ctx.workspace / 'note').write_text('x') and str(p)")
    assert scene.tries("keyed/ann", f"Path({path!r}).read_text()") == "x"
    assert scene.tries("keyed/bob", f"Path({path!r}).read_text()") == DENIED
    assert scene.tries("keyed/bob", "self.ctx.ref('keyed', 'ann').call('attempt', '1')") == "forbidden"


@can_confine
def test_the_network_is_off_unless_asked_for(scene):
    with socket.create_server(("127.0.0.1", 0)) as server:
        tcp = f"socket.create_connection({server.getsockname()}).close()"
        udp = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {server.getsockname()})"
        assert [scene.tries("loose", code) for code in (tcp, udp)] == [None, 1]
        for code in (tcp, udp, f"self.in_thread({tcp!r})", f"self.in_subprocess({tcp!r})"):
            assert scene.tries("strict", code) == DENIED


@can_confine
def test_local_sockets_are_denied_even_with_the_network_on(scene):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"\0bulkheads-test-{os.getpid()}")
        server.listen()
        code = f"socket.socket(socket.AF_UNIX).connect({address!r})"
        assert (scene.tries("free", code), scene.tries("loose", code)) == (None, DENIED)
    assert scene.tries("loose", "len(socket.socketpair(type=socket.SOCK_DGRAM))") == DENIED
    assert scene.tries("loose", "connect('~/state', wait_s=0).stop()") == "NodeDown"


@can_confine
def test_it_can_signal_its_own_subprocesses_and_no_neighbour(scene):
    for pid in (pid_of(scene.node, "friend"), pid_of(scene.node, "loose"), scene.node.pid):
        for code in (
            f"os.kill({pid}, 0)",
            f"resource.prlimit({pid}, 0)",
            f"os.setpriority(0, {pid}, {os.nice(0)})",
        ):
            assert scene.tries("strict", code) == DENIED
            assert scene.tries("free", code) != DENIED
    assert scene.tries("strict", "(p := subprocess.Popen(['sleep', '100'])).kill() or p.wait()") == -9


@can_confine
def test_it_has_no_privileges_and_leaves_no_orphan(scene):
    status = scene.tries("strict", "subprocess.Popen(['sleep', '100'], start_new_session=True).pid")
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{status}/status").read_text()
    kill(pid_of(scene.node, "strict"))
    until(lambda: not is_alive(status))


@can_confine
def test_it_reaches_only_its_recipients(scene):
    assert scene.tries("strict", "self.ctx.ref('friend').call('who')") == "strict"
    assert scene.node.ref("strict").call("pass_on", "friend") == "strict"
    assert scene.tries("loose", "self.ctx.ref('stranger').call('who')") == "loose"
    assert scene.tries("strict", "self.ctx.ref('stranger').call('hear', 1)") == "forbidden"
    with pytest.raises(CallFailed, match="does not list 'stranger'"):
        scene.node.ref("strict").call("pass_on", "stranger")
    sent = [
        scene.tries("strict", code)
        for code in (
            "self.ctx.ref('stranger').send('hear', 2)",
            'self.in_thread(\'self.ctx.ref("stranger").send("hear", 3)\')',
            "self.ctx.ref('stranger').every(0.01, 'hear', 4)",
            "self.ctx.ref('friend').send('hear', 5, reply_to=('stranger', 'hear'))",
            "self.ctx.publish('news.today', 'hear', 6)",
        )
    ]
    assert scene.heard("stranger") == scene.heard("friend") == []
    assert set(sent) <= {letter.id for letter in scene.node.dead_letters(reason="forbidden")}


@can_confine
@pytest.mark.slow
def test_a_retry_delivers_what_was_forbidden_only_once_the_sandbox_allows_it(run):
    def tree(**rules):
        return Supervisor(
            "root", [Child("other", Listener, subscribe=["news"]), Child("box", Trier, sandbox=rules)]
        )

    def retry_all():
        for letter in node.dead_letters():
            node.retry_dead_letter(letter.id)
        node.drain(60)
        return node.ref("other").call("take"), len(node.history.timers()), len(node.dead_letters())

    node = run(tree(recipients=[]))
    for code in (
        "ref('other').send('hear', 1)",
        "publish('news', 'hear', 2)",
        "ref('other').every(999, 'who')",
    ):
        node.ref("box").call("attempt", f"self.ctx.{code}")
    assert retry_all() == ([], 0, 3)
    assert len(node.events(kind="forbidden", name="box")) == 3
    node.reload(tree(recipients=["other"], topics=["news"]))
    assert retry_all() == ([["box", 1], ["box", 2]], 1, 0)


@can_confine
def test_it_cannot_slow_a_neighbour_down(scene):
    """The neighbour is confined too, since a process with more privileges is safe anyway."""
    pid = pid_of(scene.node, "loose")
    assert scene.tries("strict", f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))") == DENIED
    assert (
        scene.tries("strict", f"kernel.syscall(kernel.numbers()['ioprio_set'], 1, {pid}, 3 << 13)") == DENIED
    )
    scene.tries("strict", f"os.sched_setscheduler({pid}, os.SCHED_IDLE, os.sched_param(0))")
    assert os.sched_getscheduler(pid) != os.SCHED_IDLE
    assert scene.tries("strict", "os.sched_setaffinity(0, os.sched_getaffinity(0))") is None


@can_confine
@pytest.mark.slow
def test_an_agent_keeps_its_base_url_and_is_told_if_it_has_no_network(run, tmp_path):
    def agent(**rules):
        return Child(
            "agent", "bulkheads.agents:SimpleAgent", sandbox={"pass_env": ["ANTHROPIC_API_KEY"], **rules}
        )

    with ModelServer(["confined"]) as server, server.sealed():
        node = run(Child("box", Trier, sandbox={"network": True}))
        assert node.ref("box").call("attempt", "os.environ.get('ANTHROPIC_BASE_URL')") == server.url
        with pytest.raises(ChildError, match="network = true"):
            node.start_child("root", agent())
        node.start_child("root", agent(network=True))
        assert node.ref("agent").call("run", "Are you?") == "confined"


@can_confine
def test_it_publishes_only_its_topics(scene):
    scene.tries("loose", "[self.ctx.publish(topic, 'hear', topic) for topic in ('orders', 'news.today')]")
    assert scene.heard("friend") == [["loose", "news.today"]]


@can_confine
def test_it_cannot_pose_as_another(scene):
    scene.tries("strict", "self.forge(sender='free')")
    assert scene.heard("friend") == [["strict", "forged"]]


@can_confine
@pytest.mark.parametrize(
    "forgery", ["id=%r", "reply_to=%r[:12]", "{'answers': %r}", "{'keyed': True}, id=%r"]
)
def test_a_forged_message_ends_the_process_and_goes_nowhere(scene, forgery):
    others = scene.node.ref("stranger").send("who")
    with pytest.raises(CallFailed, match="malformed frame"):
        scene.tries("strict", f"self.forge({forgery % others})")
    assert scene.heard("friend") == []


@can_confine
def test_its_idempotency_keys_are_its_own(scene):
    scene.node.ref("friend").call("hear", "another's", idempotency_key="order-1")
    for payload in ("mine", "again"):
        code = f"self.ctx.ref('friend').call('hear', {payload!r}, idempotency_key='order-1')"
        assert scene.tries("strict", code) == "mine"
    assert [what for _, what in scene.heard("friend")] == ["another's", "mine"]


@can_confine
@pytest.mark.parametrize("on_line", [True, False])
def test_it_can_give_no_commands(scene, on_line):
    waiting = scene.node.ref("stranger").send("who", delay_s=1000)
    for request in (
        "Shutdown()",
        "GetStatus()",
        "ChangeChild('terminate', 'friend')",
        "InjectFault('kill', 'friend')",
        "Reload()",
        "Wake('signal')",
        "Watch('stranger', 'attempt')",
        f"SaveStep({waiting!r}, 'step', b'')",
    ):
        assert scene.tries("strict", f"self.command(frames.{request}, {on_line})") == "forbidden"
    assert scene.tries("loose", "self.ctx.spawn(Child('escape', type(self)), now=True)") == "forbidden"
    scene.tries("strict", f"self.command(frames.Cancel({waiting!r}), {on_line})")  # only its own calls
    assert scene.node.cancel(waiting)
    assert scene.node.status()["friend"].restarts == 0


@can_confine
@pytest.mark.slow
def test_it_is_still_confined_after_a_reload_and_a_new_supervisor_process(run, tmp_path):
    node = run(Child("confined", Trier, sandbox={}))
    code = f"open({str(tmp_path / 'state/journal.db')!r}).close()"
    node.reload()
    assert node.ref("confined").call("attempt", code) == DENIED
    kill(node.pid)
    assert node.ref("confined").call("attempt", code) == DENIED


@can_confine
@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"write": ["."]}, "holds the state directory"),
        ({"read": ["state"]}, "is in the state"),
        ({"read": ["nil"]}, "not exist"),
    ],
)
@pytest.mark.slow
def test_rules_that_would_not_confine_fail_the_start(run, tmp_path, rules, words):
    sandbox = {key: [tmp_path / path for path in paths] for key, paths in rules.items()}
    with pytest.raises(StartFailed, match=f"^confined failed to start: (read|write) = .*{words}"):
        run(Child("confined", Trier, sandbox=sandbox))


@can_confine
@pytest.mark.parametrize(("version", "words"), [(0, "has no Landlock"), (5, "can block signals")])
@pytest.mark.slow
def test_a_kernel_that_cannot_enforce_it_fails_the_start_before_any_code_runs(run, tmp_path, version, words):
    """The actor's interpreter is made to find an older kernel."""
    (tmp_path / "sitecustomize.py").write_text(
        f"from bulkheads.runtime.sandbox import landlock\nlandlock.version = lambda: {version}\n"
    )
    (tmp_path / "eager.py").write_text("print('it ran', file=__import__('sys').stderr)")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with pytest.raises(StartFailed, match=words) as raised:
        run(Child("confined", "eager:Eager", sandbox={}, env=env))
    assert "it ran" not in str(raised.value)


@can_confine
@pytest.mark.slow
def test_paths_in_toml_are_from_its_folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/report").write_text("fine")
    (tmp_path / "tree.toml").write_text(
        'name = "app"\n[[children]]\nname = "a"\nactor = "support.actors.sandbox:Trier"\n'
        'sandbox = { read = ["data"] }\n'
    )
    with start(tmp_path / "tree.toml") as node:
        read = [
            node.ref("a").call("attempt", f"open('{tmp_path}/{f}').read()")
            for f in ("data/report", "tree.toml")
        ]
    assert read == ["fine", DENIED]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sandbox": {"netwrok": True}}, "Did you mean 'network'"),
        ({"sandbox": {"read": "data"}}, "must be a list"),
        ({"sandbox": {"pass_env": ["KEY=value"]}}, "name of a variable"),
        ({"sandbox": True}, "must be Sandbox"),
        ({"sandbox": {}, "start_method": "fork"}, "cannot use one"),
    ],
)
def test_wrong_rules_are_refused(settings, words):
    with pytest.raises(InvalidSpec, match=words):
        Child("confined", Trier, **settings)
