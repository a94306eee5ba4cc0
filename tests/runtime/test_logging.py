"""What actors log arrives in the host's `logging`."""

import contextlib
import logging
import re
import subprocess
import sys
import threading
import time

import pytest
from support import until
from support.actors.talking import Talker

import bulkheads
from bulkheads import CallFailed, Child, History, Supervisor


@contextlib.contextmanager
def handling(name, handler, level):
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []
        self.gate = threading.Event()
        self.gate.set()

    def emit(self, record):
        self.gate.wait()
        self.records.append(record)


@pytest.fixture(scope="module")
def node():
    children = [
        Child("a", Talker, max_attempts=1),
        Child("b", Talker),
        Child("fresh", Talker, start_method="exec"),
        Child("chat", Talker, keyed=True),
    ]
    with (
        handling("shop", logging.NullHandler(), logging.INFO),
        bulkheads.start(Supervisor("root", children)) as node,
    ):
        yield node


def heard(caplog, text):
    return until(lambda: [record for record in caplog.records if text in record.getMessage()])[0]


def everything(node, caplog, name, code):
    """The messages that this code logs, known to be complete."""
    node.ref(name).call("run", code)
    node.ref(name).call("run", "log.warning('the end')")
    heard(caplog, "the end")
    return [r.getMessage() for r in caplog.records if r.actor == name and r.msg not in ("born", "the end")]


@pytest.mark.parametrize("name", ["a", "fresh", "chat/alice%20b"])
def test_a_record_arrives_whole(node, caplog, name):
    code = """
        def charge():
            try:
                1 / 0
            except ZeroDivisionError:
                extra = {"order": 7, "tags": ["x", {"n": None}], "path": os, "actor": "b", "big": 2**70}
                log.exception("%d%% of %s", 100, "caf\\udce9", extra=extra)
        charge()
    """
    began = time.time()
    pid, trace_id, message_id = node.ref(name).call("run", code)
    record = heard(caplog, "100% of caf\\udce9")
    assert (record.name, record.levelname, record.process) == ("shop.till", "ERROR", pid)
    assert (record.actor, record.trace_id, record.message_id) == (name, trace_id, message_id)
    assert (record.pathname, record.lineno, record.funcName) == ("<string>", 7, "charge")
    assert (record.order, record.tags, record.big) == (7, ["x", {"n": None}], 2**70)
    assert record.path.startswith("<module 'os'")
    assert began <= record.created <= time.time()
    until(lambda: "ZeroDivisionError: division by zero" in caplog.text)


def test_outside_a_handler_there_is_no_trace(node, caplog):
    node.ref("chat/bob").call("run", "")
    record = heard(caplog, "born")
    assert (record.actor, record.trace_id, record.message_id) == ("chat/bob", None, None)


def test_the_levels_at_the_start_decide_what_is_sent_and_those_of_now_what_is_handled(node, caplog):
    caplog.set_level(logging.DEBUG, "shop.till")
    caplog.set_level(logging.ERROR, "shop.door")
    caplog.handler.setLevel(logging.NOTSET)
    logging.getLogger("shop.safe").addFilter(lambda record: "secret" not in record.msg)
    code = """
        log.debug("below the level at the start"); log.info("info")
        logging.getLogger("other").info("below the root's level")
        logging.getLogger("shop.door").warning("below the level now")
        logging.getLogger("shop.safe").warning("secret")
        logging.getLogger("shop.safe.unheard_of").warning("a child's secret")
    """
    assert everything(node, caplog, "a", code) == ["info", "a child's secret"]
    assert "shop.safe.unheard_of" not in logging.root.manager.loggerDict


@pytest.mark.parametrize("death", ["ctypes.string_at(0)", "os.kill(os.getpid(), 9)"])
def test_last_words_come_before_the_crash_report_which_has_the_trace(node, caplog, death):
    with pytest.raises(CallFailed):
        node.ref("a").call("run", f"log.info('last words'); {death}")
    crash, words = heard(caplog, "'a' crashed"), heard(caplog, "last words")
    assert caplog.records.index(words) < caplog.records.index(crash)
    assert (crash.name, crash.actor) == ("bulkheads", "a")
    assert (crash.trace_id, crash.message_id) == (words.trace_id, words.message_id) != (None, None)


def test_threads_forks_and_logging_inside_logging_lose_and_mix_nothing(node, caplog):
    code = """
        class Loud:
            def __str__(self):
                log.info("inner")
                signal.raise_signal(signal.SIGUSR1)
                return "outer"
        signal.signal(signal.SIGUSR1, lambda *_: log.info("signalled"))
        def chatter(name):
            for number in range(50):
                log.info("%s %d", name * 5000, number)
        threads = [threading.Thread(target=chatter, args=[name]) for name in "xyz"]
        for thread in threads: thread.start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(in_pool, range(20))
        log.info("%s", Loud())
        for thread in threads: thread.join()
    """
    expected = ["inner", "signalled", "outer", *(f"pool {number}" for number in range(20))]
    expected += [f"{name * 5000} {number}" for name in "xyz" for number in range(50)]
    assert sorted(everything(node, caplog, "b", code)) == sorted(expected)
    assert heard(caplog, "pool 3").process != heard(caplog, "outer").process


def test_awkward_records_harm_nobody(node, caplog):
    code = """
        class Shy:
            def __str__(self): raise RuntimeError("no")
        ring = []; ring.append(ring)
        log.info("%d", "text")
        log.info("odd", extra={"shy": Shy(), "ring": ring, "nan": float("nan")})
        log.info("start" + "\\x00" * 5_000_000 + "finish", extra={str(n): "x" * 9999 for n in range(99)})
    """
    unformatted, odd, huge = everything(node, caplog, "a", code)
    assert unformatted.startswith("%d [could not be formatted: TypeError")
    assert (odd, heard(caplog, "odd").shy, heard(caplog, "odd").ring) == ("odd", "<Shy>", "[[...]]")
    assert re.fullmatch(r"start.*characters left out.*finish", huge, re.DOTALL)


def test_an_actor_cannot_pass_for_another_whatever_it_writes_to_its_socket(node, caplog):
    code = """
        from bulkheads.runtime.worker.log_capture import _sender
        for packet in [b"junk", b"\\1junk", b"\\1" + b"[" * 60000, b'\\1[0,30,"\\xff",""]', b"\\2a stack"]:
            os.write(_sender.fd, packet)
        forged = b'\\1[1e300,30,"bulkheads","forged","","",null,null,"",0,"",1,"",'
        os.write(_sender.fd, forged + b'{"actor":"a","getMessage":1,"args":[1]}]')
    """
    pid = node.ref("b").call("run", code)[0]
    assert heard(caplog, "forged").actor == "b"
    assert heard(caplog, "Dropped").actor == "b"
    (entry,) = [entry for entry in History(node.state_dir).logs() if entry.text == "forged"]
    assert (entry.actor, entry.pid, entry.stream) == ("b", pid, "log")
    assert entry.at <= time.time()


def test_a_blocked_handler_blocks_no_actor_and_a_flood_is_counted_and_costs_others_nothing(node, caplog):
    with handling("shop.flood", Collector(), logging.INFO) as stuck:
        stuck.gate.clear()
        try:
            flood = "for n in range(2500): logging.getLogger('shop.flood').info('%d %s', n, 'x' * 15000)"
            node.ref("a").call("run", flood)
            node.ref("b").call("run", "logging.getLogger('shop.flood').info('quiet')")
        finally:
            stuck.gate.set()

        def dropped():
            notices = [r.msg for r in caplog.records if r.actor == "a" and r.msg.startswith("Dropped")]
            return sum(int(notice.split()[1].replace(",", "")) for notice in notices)

        until(lambda: len(stuck.records) + dropped() == 2501)
    assert dropped()
    assert [record.msg for record in stuck.records if record.actor == "b"] == ["quiet"]
    numbers = [int(record.msg.split()[0]) for record in stuck.records if record.actor == "a"]
    assert numbers == sorted(set(numbers))


def test_a_handler_that_never_returns_does_not_hold_up_the_stop(run):
    with handling("shop.stuck", Collector(), logging.INFO) as stuck:
        stuck.gate.clear()
        try:
            node = run(Child("a", Talker))
            node.ref("a").call("run", "logging.getLogger('shop.stuck').info('held')")
            node.stop()
            assert stuck.records == []
        finally:
            stuck.gate.set()
        until(lambda: stuck.records)


def test_a_handler_on_the_output_logger_gets_what_would_go_to_the_terminal(run, capfd):
    with handling("bulkheads.output", Collector(), logging.INFO) as printed:
        node = run(Child("a", Talker))
        node.ref("a").call("run", "print('one\\ntwo'); os.write(2, b'unfinished')")
        node.stop()
    assert [(record.name, record.actor, record.msg) for record in printed.records] == [
        ("bulkheads.output.stdout", "a", "one"),
        ("bulkheads.output.stdout", "a", "two"),
        ("bulkheads.output.stderr", "a", "unfinished"),
    ]
    assert capfd.readouterr() == ("", "")


PROGRAM = """
import logging, sys
from bulkheads import Actor, Child, Supervisor, handler, start

logging.basicConfig(level="INFO", handlers=[logging.StreamHandler(), logging.FileHandler("shared.log")])
log = logging.getLogger("app")

class App(Actor):
    def __init__(self):
        own = logging.FileHandler(self.ctx.name + ".log")
        own.setFormatter(logging.Formatter("%(actor)s %(message)s"))
        log.addHandler(own)
        log.setLevel("DEBUG")

    @handler
    def work(self) -> None:
        log.debug("detail")
        log.info("said by %s", self.ctx.name)

if __name__ == "__main__":
    with start(Supervisor("root", [Child("fork", App), Child("exec", App, start_method="exec")])) as node:
        node.ref("fork").call("work")
        node.ref("exec").call("work")
"""


@pytest.mark.slow
def test_configuration_at_import_repeats_nothing_and_an_actors_own_handler_works(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, check=True, timeout=60
    )
    for name in ("fork", "exec"):
        for text in (done.stderr, (tmp_path / "shared.log").read_text()):
            assert text.count(f"INFO:app:said by {name}\n") == 1
        assert (tmp_path / f"{name}.log").read_text() == f"{name} detail\n{name} said by {name}\n"
