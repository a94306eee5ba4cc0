"""The examples run as they are written."""

import contextlib
import shutil
import subprocess
import sys

import pytest
from support import ROOT, until
from support.cli import Project

EXAMPLES = ROOT / "examples"


def test_the_counter_prints_four():
    done = subprocess.run([sys.executable, EXAMPLES / "counter.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\n", "")


def test_the_counter_runs_from_its_toml_twin(tmp_path):
    with contextlib.closing(Project(tmp_path)) as cli:
        cli.detach(EXAMPLES / "counter.toml", "--state-dir", cli.state_dir)
        cli("send", "counter", "add", 1)
        assert cli("call", "counter", "add", 2).stdout == "4\n"
        cli("stop")


@pytest.mark.slow
def test_the_pipeline_is_traced_fixed_and_replayed_from_stage_four(tmp_path):
    leftovers = shutil.ignore_patterns(".bulkheads", "report.txt", "__pycache__")
    folder = shutil.copytree(EXAMPLES / "pipeline", tmp_path / "pipeline", ignore=leftovers)
    with contextlib.closing(Project(folder)) as cli:
        cli.detach()
        cli("send", "read", "run", '"orders.csv"')
        (failed,) = until(lambda: cli.json("trace")["failed"], 60)
        *upstream, culprit = cli.json("trace", failed["id"])
        assert [span["state"] for span in upstream] == ["handled"] * 3
        assert (culprit["recipient"], culprit["state"]) == ("convert", "dead")
        assert "KeyError: 'usd'" in culprit["error"]
        assert not (folder / "report.txt").exists()

        code = folder / "stages.py"
        code.write_text(code.read_text().replace("[order.currency]", "[order.currency.upper()]"))
        (folder / "orders.csv").unlink()  # so the first stage could not run again
        cli("reload")
        replay = cli.json("replay", culprit["id"])

        until(lambda: cli.json("status")["report"]["handled"], 60)
        spans = cli.json("trace", replay["id"])
        assert [span["recipient"] for span in spans] == ["convert", "total", "report"]
        assert spans[0]["replay_of"] == culprit["id"]
        actors = [entry for entry in cli.json("status").values() if entry["kind"] == "actor"]
        assert [entry["handled"] for entry in actors] == [1] * 6
        report = (folder / "report.txt").read_text()
        assert report == "north: 166.00 EUR\nsouth: 115.00 EUR\nwest: 23.00 EUR\n"
        cli("stop")
