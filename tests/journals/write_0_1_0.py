"""Write a state directory that holds one of each thing: `python write_0_1_0.py NEW_ARCHIVE.tar.xz`."""

import getpass
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import bulkheads
from bulkheads import Child, start
from bulkheads.agents.testing import ModelServer, broken, refuse, say, use

WRITTEN_AT = 1_704_067_200  # 1 January 2024
HERE = Path(__file__).absolute().parent

# For each process of the node: a clock that is set back, and tracebacks that name no folder.
SITE = f"""
import re, time, traceback
now, frame = time.time, traceback.StackSummary.format_frame_summary
time.time = lambda: now() - {time.time() - WRITTEN_AT}
traceback.StackSummary.format_frame_summary = lambda *a, **k: re.sub('File ".*/', 'File "', frame(*a, **k))
"""


def main(archive, program):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SITE)
        env = {"PYTHONPATH": f"{folder}:{HERE.parent}", "CANARY": "a-value-from-the-environment"}
        subprocess.run([sys.executable, "-P", program, "--write", folder], env=env, check=True)
        files = {
            str(path.relative_to(f"{folder}/kept")): path.read_bytes()
            for path in sorted(Path(folder, "kept").rglob("*"))
            if path.is_file()
        }

    places = [folder, HERE.parent, Path(bulkheads.__file__).parent, sys.prefix, sys.base_prefix, Path.home()]
    private = [*map(str, places), *env, *env.values(), socket.gethostname(), getpass.getuser(), "127.0.0.1"]
    if leaks := [(name, text) for name, data in files.items() for text in private if text.encode() in data]:
        sys.exit(f"These tell of this machine: {leaks}")
    with tarfile.open(archive, "x:xz") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime, entry.mode = len(data), WRITTEN_AT, 0o600
            tar.addfile(entry, io.BytesIO(data))


def script(request):
    """The first task is answered. The second is refused once, then uses a tool, and then is cut off."""
    if "Which era" not in json.dumps(request.messages):
        reply = say("Hello, Ann.")
    elif "Earlier attempts" not in json.dumps(request.messages):
        reply = refuse()
    elif not request.tool_results:
        reply = use("read_era")
    else:
        return broken("no_response")
    return reply.with_usage(output_tokens=1)


def write(folder):
    from journals import cast_0_1_0 as cast

    state_dir, kept = folder / "state", folder / "kept"
    with ModelServer(script) as server, server.sealed():
        with start(cast.tree("old"), state_dir=state_dir) as node:
            ids = finish_some(node, cast)
        with start(cast.tree("old"), state_dir=state_dir) as node:
            ids |= leave_some(node, cast, server)
            copy_as_killed(node, kept)
    assert not server.violations
    (kept / "ids.json").write_text(json.dumps(ids, indent=2))


def copy_as_killed(node, kept):
    os.kill(node.pid, signal.SIGSTOP)
    try:
        for pattern in ("journal.db", "journal.db-wal", "journal.mark", "journal.large/*", "node.logs/*"):
            for path in node.state_dir.glob(pattern):
                copy = kept / path.relative_to(node.state_dir.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(path.read_bytes())
    finally:
        os.kill(node.pid, signal.SIGCONT)


def finish_some(node, cast):
    """The first node stops in order, so this lies behind a checkpoint."""
    diary, courier, desk = node.ref("diary"), node.ref("courier"), node.ref("desk")
    diary.call("write", "first", idempotency_key="first")
    node.ref("chat", "b/ü").call("write", [{3, 4}, *cast.VALUES["times"]])
    node.ref("analyst").call("run", "I am Ann.")
    node.start_child("shop", Child("added", cast.Diary, args={"title": "added at run time"}))
    node.ref("added").call("write", "kept")
    node.ref("added").call("watch", "budget")
    ids = {
        "announced": courier.send("announce", "Grüße"),
        "crashed": courier.send("drop", {"eggs", "milk"}),
        "rejected": courier.send("refuse"),
        "approved": desk.send("run", "Prologue"),
    }
    node.drain()
    node.approve(node.approvals()[0].id, by="ann")
    node.result(ids["approved"])
    ids["overdue"] = desk.send("run", "Chapter")
    ids["parked"] = courier.send("refund", 500)
    node.drain()
    node.pause("diary")
    diary.send("write", "low", priority="low")
    diary.send("describe", cast.VALUES)
    diary.send("write", cast.LARGE)
    return ids


def leave_some(node, cast, server):
    """The second is copied as it runs, so this lies after the checkpoint, in SQLite's write-ahead log."""
    diary, later = node.ref("diary"), node.ref("chat", "later")
    node.drain()
    ids = {
        "keyed": diary.send("write", "once", idempotency_key="second"),
        "expired": diary.send("write", "stale", ttl_s=3600),
        "cancelled": diary.send("write", "withdrawn"),
        "fresh": diary.send("write", "fresh", ttl_s=cast.CENTURIES_S),
        "published": node.publish("news.local", "write", "published"),
        "high": diary.send("write", "high", priority="high"),
        "urgent": diary.send("write", "urgent", priority="urgent"),
        "due second": later.send("write", "two hours", delay_s=7200),
        "due first": later.send("write", "one hour", delay_s=3600),
        "not due": later.send("write", "centuries", delay_s=cast.CENTURIES_S),
        "timer": node.ref("chat", "clock").every(86_400, "write", "tick"),
        "retrying": node.ref("courier").send("deliver"),
        "interrupted": node.ref("analyst").send("run", "Which era is it?", reply_to="chat/answers"),
    }
    node.flush()
    assert node.cancel(ids["cancelled"])
    server.wait_for(4)
    while not node.trace(ids["retrying"])[0].failures:
        time.sleep(0.01)
    node.flush()
    return ids


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write(Path(sys.argv[2]))
    else:
        main(sys.argv[1], __file__)
