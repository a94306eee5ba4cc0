"""Write what 0.1.0 did, and what is new: `python -m journals.write_0_2_0 NEW_ARCHIVE.tar.xz`."""

import json
import shutil
import sys
import time
from pathlib import Path

from journals import cast_0_1_0, cast_0_2_0 as cast, write_0_1_0

from bulkheads import connect, start
from bulkheads.agents.testing import ModelServer


def write(folder):
    state_dir, kept = folder / "state", folder / "kept"
    with ModelServer(write_0_1_0.script) as server, server.sealed():
        with start(cast.tree("old"), state_dir=state_dir) as node:
            ids = write_0_1_0.finish_some(node, cast_0_1_0)
        with start(cast.tree("old"), state_dir=state_dir) as node:
            ids |= write_0_1_0.leave_some(node, cast_0_1_0, server) | leave_more(node)
            write_0_1_0.copy_as_killed(node, kept)
    assert not server.violations
    with connect(state_dir, offline=True) as handle:
        ids["spooled"] = handle.ref("chat", "offline").send("write", "spooled")
    shutil.copytree(state_dir / "spool", kept / "state" / "spool")
    (kept / "ids.json").write_text(json.dumps(ids, indent=2))


def leave_more(node):
    store, counter, limited = map(node.ref, ("store", "counter", "limited"))
    store.call("put", cast.PAGES)
    store.call("unpack", cast.CRATE)
    limited.call("write", "within the limit")
    node.pause("counter")
    burst = [counter.send("count", number) for number in cast.BURST]
    ids = {
        "in a run": burst[300],
        "mapping": store.send("sum_up", [1000, 2000]),
        "limited": limited.send("write", "past the limit"),
        "cron": node.ref("chat", "calendar").cron("0 0 29 2 *", "write", "leap day", tz="Europe/Paris"),
    }
    while node.info(ids["mapping"]).state != "parked":
        time.sleep(0.01)
    node.flush()
    return ids


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write(Path(sys.argv[2]))
    else:
        write_0_1_0.main(sys.argv[1], __file__)
