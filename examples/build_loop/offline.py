"""A scripted model, whose edits and test runs are real. It makes three mistakes for the team to catch.

Its first spec is vague, its first build comes with no evidence, and its code fails on one long word.
"""

import contextlib
import re
from collections.abc import Iterator

from bulkheads.agents.testing import ModelServer, Request, say, use

TEST = """import unittest

from slugs import slugify


class Test(unittest.TestCase):
    def test_it(self):
        self.assertEqual(slugify({}), {!r})
"""
VAGUE = "A slug is at most --max-length characters long."
EXACT = "Whole words are dropped from the end. A first word that is too long is cut."
JOIN = '    return "-".join(words)\n'
DROP = '    while max_length and len("-".join(words)) > max_length:\n        words.pop()\n'
CUT = "    words[:1] = [word[:max_length] for word in words[:1]]\n"
TITLE = '    parser.add_argument("title")\n'
OPTION = '    parser.add_argument("--max-length", type=int)\n'
EXAMPLE = """    hello-world

`--max-length` drops words from the end.

    $ slugs --max-length 12 "Hello, World, Again!"
    hello-world
"""


def edit(old: str, new: str, path: str = "slugs.py") -> object:
    return use("edit_file", path=path, old=old, new=new)


def add_test(path: str, arguments: str, expected: str) -> object:
    return use("write_file", path=path, text=TEST.format(arguments, expected))


CHECKS = use("check", what="tests") + use("check", what="journey")
FEATURE = (
    edit("def slugify(title)", "def slugify(title, max_length=None)")
    + edit(JOIN, DROP + JOIN)
    + edit(TITLE, TITLE + OPTION)
    + add_test("test_length.py", '"one two three", 8', "one-two")
)
ACCENTS = (
    edit("import re\n", "import re\nimport unicodedata\n")
    + edit("title.lower()", 'unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode().lower()')
    + add_test("test_accents.py", '"Caf\\xe9"', "cafe")
)


def build(request: Request) -> object:
    is_bug = "Café" in request.prompt
    if not (is_bug or "no evidence" in request.prompt or "long word" in request.prompt):
        return say({"summary": "It all works, trust me."}) if request.turn else FEATURE
    if request.turn == 0 and "no evidence" in request.prompt:
        return CHECKS
    if request.turn == 0:
        return (ACCENTS if is_bug else edit(DROP, CUT + DROP)) + CHECKS
    tests, journey = (result.text for result in request.tool_results[-2:])
    evidence = {
        "files": ["slugs.py"],
        "tests_passed": int(re.search(r"Ran (\d+)", tests)[1]),
        "exit_code": int(re.search(r"-?\d+", journey)[0]),
    }
    return say({"summary": "Accents are kept as letters." if is_bug else "Added it.", "evidence": evidence})


def attack(request: Request) -> object:
    if request.turn == 0:
        return add_test("test_edges.py", '"Extraordinary", 5', "extra") + use("check", what="tests")
    if request.tool_results[-1].text.startswith("Exit code 0"):
        return say({"approved": True})
    return say({"approved": False, "findings": ["One long word gives an empty slug. See test_edges.py."]})


def script(request: Request) -> object:
    if request.system.startswith("You write the spec"):
        criteria = [VAGUE, EXACT] if "mid-word" in request.prompt else [VAGUE]
        return say({"goal": "Add --max-length.", "criteria": criteria})
    if request.system.startswith("You attack a spec"):
        findings = [] if EXACT in request.prompt else ["Say whether a slug may end mid-word."]
        return say({"approved": not findings, "findings": findings})
    if request.system.startswith("You document"):
        done = say({"summary": "Documented it.", "evidence": {"files": ["README.md"]}})
        return done if request.turn else edit("    hello-world\n", EXAMPLE, "README.md")
    return build(request) if request.system.startswith("You build") else attack(request)


@contextlib.contextmanager
def model() -> Iterator[None]:
    with ModelServer(script) as server, server.sealed():
        yield
