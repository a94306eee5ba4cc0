"""What a type checker makes of the public API, and the classes that no other process could import."""

import subprocess
import sys

import pytest
from support import ROOT
from support.actors.streams import Source

from bulkheads import Actor, CallFailed, Child, InvalidSpec, Supervisor

EXAMPLE = ROOT / "examples" / "typed.py"
WAYS = ["call", "send", "submit", "stream", "astream"] + [
    f"await a{way}" for way in ("call", "send", "submit")
]
WRONG = ['Shop.buy, "tea"', "Shop.buy", "Shop.sold, 1", 'Shop.receipts_after, "1"', "Shop.sales, 1"]


def test_the_typed_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "receipt 2 of 2\ntea\njam\n5\n", "")


@pytest.mark.slow
def test_the_typed_example_passes_mypy_and_each_wrong_payload_fails_it(tmp_path):
    uses = [f"{way}({arguments})" for way in WAYS for arguments in WRONG]
    uses += [f"{way}(1, {arguments})" for way in ("every", "await aevery") for arguments in WRONG]
    uses += [f"{way}('@daily', {arguments})" for way in ("cron", "await acron") for arguments in WRONG]
    uses += ['map(Shop.buy, ["tea"])', 'await amap(Shop.buy, ["tea"])']
    lines = ["from typed import Shop", "from bulkheads import Ref", "async def use(ref: Ref) -> None:"]
    lines += [f"    await ref.{use[6:]}" if use.startswith("await") else f"    ref.{use}" for use in uses]
    (tmp_path / "wrong.py").write_text("\n".join(lines))
    (tmp_path / "typed.py").write_text(EXAMPLE.read_text())
    # Away from the repository, so that it finds the installed package and none of our settings.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "typed.py", "wrong.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    blamed = {tuple(line.split(":")[:2]) for line in output.splitlines() if ": error:" in line}
    assert blamed == {("wrong.py", str(number + 4)) for number in range(len(uses))}, output
    of_a_wrong_payload = [line for line in output.splitlines() if line.startswith("wrong.py:4:")]
    assert "Never" not in "".join(of_a_wrong_payload), output


def test_a_class_from_inside_a_function_is_refused_with_the_mend(run):
    class Local(Actor):
        pass

    mend = "inside a function. Move it to the top level"
    with pytest.raises(InvalidSpec, match=mend):
        Child("local", Local)  # so no spec for start, start_child or reload can hold one
    node = run(Supervisor("root", [Child("source", Source, max_attempts=1)]))
    with pytest.raises(CallFailed, match=mend):
        node.ref("source").call("spawn_local")


REPL = """
import bulkheads as b
class Typed(b.Actor): pass

def attempt(use):
    try: use()
    except b.BulkheadsError as error: print(type(error).__name__, str(error).replace("\\n", " "))

node = b.start(b.Supervisor("root"))
for actor in (Typed, "__main__:Typed"):
    attempt(lambda: b.start(b.Supervisor("root", [b.Child("a", actor)])))
    attempt(lambda: node.start_child("root", b.Child("a", actor)))
    attempt(lambda: node.reload(b.Supervisor("root", [b.Child("a", actor)])))

node.stop()
"""


@pytest.mark.slow
def test_a_class_from_a_repl_is_refused_with_the_mend():
    done = subprocess.run([sys.executable, "-i"], input=REPL, capture_output=True, text=True)
    refusals = done.stdout.splitlines()
    assert len(refusals) == 6, done.stderr
    assert all("REPL" in refusal and ".py file" in refusal for refusal in refusals), refusals
