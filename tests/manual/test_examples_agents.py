"""The examples with agents, run offline as their READMEs say."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from bulkheads import History
from bulkheads.agents import usage

pytestmark = pytest.mark.sdk

EXAMPLES = ROOT / "examples"


def python(folder, *args, code=0):
    done = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True, timeout=100)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_the_orchestrator_redoes_failed_tests_and_a_refused_review(tmp_path):
    shown = python(tmp_path, EXAMPLES / "orchestrator" / "build.py", "--offline").stdout
    assert "Ran 2 tests" in python(tmp_path / "out", "-m", "unittest").stderr
    check = "import slugs, words; print(slugs.slugify('A B'), words.count_words('a\\n b  c'))"
    assert python(tmp_path / "out", "-c", check).stdout == "a-b 3\n"

    (root,) = History(tmp_path / ".bulkheads" / "offline").trace(shown.split()[-1])
    slugs, words = (
        [span.reason or span.kind for span in feature.children]
        for feature in root.children
        if feature.kind == "deliver"
    )
    assert slugs == ["write", "tests_failed", "write", "test", "review"]
    assert words == ["write", "test", "changes_requested", "write", "test", "review"]


@pytest.mark.slow
def test_extraction_pauses_at_its_cap_resumes_and_pays_for_nothing_twice(tmp_path):
    folder = shutil.copytree(EXAMPLES / "extraction" / "invoices", tmp_path / "invoices")
    script, out = EXAMPLES / "extraction" / "extract.py", tmp_path / "invoices.jsonl"
    history = History(tmp_path / ".bulkheads" / "offline")

    paused = python(tmp_path, script, folder, "--offline", "--cap", "0.002", code=3).stdout
    left = int(re.search(r"Paused at the spend cap of \$0.002, with (\d) to go", paused)[1])
    assert 0 < len(out.read_text().splitlines()) == 8 - left == usage(history)["extractor"].requests < 8

    (folder / "letter.txt").write_text("This is no invoice.")
    done = python(tmp_path, script, folder, "--offline", "--cap", "1", code=1)
    assert "9/9" in done.stdout
    assert re.search(r"'letter.txt' failed: .*refus", done.stderr)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["file"] for row in rows] == [f"0{number}.txt" for number in range(1, 9)]
    assert (rows[1]["vendor"], rows[1]["total"], rows[1]["currency"]) == ("Example Freight", 360, "USD")
    assert sorted(used.requests for used in usage(history, by="trace").values()) == [1] * 8 + [3]
