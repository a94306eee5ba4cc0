"""Filters, factories and queues that a program sets up, in whichever process each exists."""

import json
import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
import atexit, logging, logging.handlers, queue, sys
from contextvars import ContextVar
from bulkheads import Actor, Child, Supervisor, handler, start

REQUEST = ContextVar("request", default="-")
log, out = logging.getLogger("shop"), logging.StreamHandler(sys.stdout)

def label(record):
    record.msg = f"[{{REQUEST.get()}}] {{record.msg}}"
    return REQUEST.get() != "health"

def factory(*args, **options):
    label(record := logging.LogRecord(*args, **options))
    return record

def through_a_queue(*filters):
    listener = logging.handlers.QueueListener(records := queue.Queue(), out)
    listener.start()
    atexit.register(listener.stop)
    log.addHandler(front := logging.handlers.QueueHandler(records))
    front.filters += filters

log.setLevel("INFO")
{at_import}

class Till(Actor):
    @handler
    def charge(self, request: str) -> None:
        REQUEST.set(request)
        log.info("charged")

if __name__ == "__main__":
    {in_host}
    with start(Supervisor("app", [Child("till", Till)])) as node:
        for request in ("r1", "health", "r2"):
            node.ref("till").call("charge", request)
"""
FILTERED = ["[r1] charged", "[r2] charged"]
LABELLED = ["[r1] charged", "[health] charged", "[r2] charged"]
SETUPS = {
    "handler filter": ("out.addFilter(label); log.addHandler(out)", FILTERED),
    "logger filter": ("log.addFilter(label); log.addHandler(out)", FILTERED),
    "factory": ("logging.setLogRecordFactory(factory); log.addHandler(out)", LABELLED),
    "queue": ("through_a_queue(label)", FILTERED),
}


def lines_of(tmp_path, at_import="pass", in_host="pass"):
    (tmp_path / "program.py").write_text(
        textwrap.dedent(PROGRAM).format(at_import=at_import, in_host=in_host)
    )
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("where", ["at_import", pytest.param("in_host", marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", SETUPS)
def test_it_runs_once_for_each_record_in_the_handlers_context(tmp_path, setup, where):
    code, expected = SETUPS[setup]
    assert lines_of(tmp_path, **{where: code}) == expected


@pytest.mark.parametrize("owner", ["log", "out"])
def test_a_filter_can_set_the_attributes_that_the_node_sets(tmp_path, owner):
    code = f"""
def relabel(record):
    record.trace_id, record.levelname = len(REQUEST.get()), record.actor
    return True
out.setFormatter(logging.Formatter("%(levelname)s %(trace_id)d"))
log.addHandler(out)
{owner}.addFilter(relabel)"""
    assert lines_of(tmp_path, code) == ["till 2", "till 6", "till 2"]


def test_a_filter_spares_the_other_handlers(tmp_path):
    code = "log.addHandler(logging.StreamHandler(sys.stdout)); log.addHandler(out)\n"
    code += "out.addFilter(lambda record: REQUEST.get() == 'r1')"
    assert lines_of(tmp_path, code) == ["charged"] * 4


def test_a_queue_that_only_the_actor_has_does_not_repeat_the_console(tmp_path):
    assert (
        lines_of(tmp_path, "__name__ == '__main__' or through_a_queue()", "log.addHandler(out)")
        == ["charged"] * 3
    )


def test_the_main_scripts_logger_is_the_one_that_the_host_set_up(tmp_path):
    in_host = "log.addHandler(out); log.setLevel('INFO')"
    assert lines_of(tmp_path, "log = logging.getLogger(__name__)", in_host) == ["charged"] * 3


def test_structlog_renders_an_actors_event_and_its_exception(tmp_path):
    code = """
import structlog
from structlog.stdlib import LoggerFactory, ProcessorFormatter
structlog.configure([ProcessorFormatter.wrap_for_formatter], logger_factory=LoggerFactory())
steps = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
out.setFormatter(ProcessorFormatter(processors=[ProcessorFormatter.remove_processors_meta, *steps]))
log.addHandler(out)
class log:
    def info(event):
        try:
            1 / 0
        except Exception:
            structlog.get_logger("shop").exception(event, cents=[5])"""
    first = json.loads(lines_of(tmp_path, code)[0])
    assert first.pop("exception").endswith("ZeroDivisionError: division by zero")
    assert first == {"event": "charged", "cents": [5]}
