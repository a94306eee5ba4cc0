"""Trees and payloads as editors save them and as people type them. A misspelt key is never ignored."""

import codecs
import io
import sys
import unicodedata

import pytest

from bulkheads import Actor, CallFailed, Child, InvalidMessage, InvalidSpec, StartFailed, check, handler
from bulkheads.agents import SimpleAgent, Workflow
from bulkheads.agents.settings import check_settings
from bulkheads.cli.jsonio import read_payload
from bulkheads.supervisor.host.configfile import read_config
from bulkheads.testing import Harness

TREE = """\
# Grüße
name = "app"
strategy = "one_for_all"
fsync = true

[cluster]
node = "a"
servers = "nats://ann:hunter2@127.0.0.1:4222"

[[children]]
name = "café"
actor = "MODULE:Greeter"
restart = "transient"
env = { KEY = "hunter2" }
sandbox = { network = true }
args.greeting = '''
Grüße,
世界 ✅'''

[[children]]
name = "inner"
max_restarts = 5
children = [
    { name = "inbox", actor = "bulkheads:Router", args.rules = [{ when = { n = { gte = 7 } }, to = "x" }] },
]
""".replace("MODULE", __name__)
PAYLOAD = '{\n  "text": "Grüße, 世界 ✅",\n  "sizes": [1, 2.5]\n}\n'
VALUE = {"text": "Grüße, 世界 ✅", "sizes": [1, 2.5]}

SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "no last line end": lambda text: text.rstrip().encode(),
}
each_way_of_saving = pytest.mark.parametrize("save", SAVED.values(), ids=list(SAVED))


class Greeter(Actor):
    def __init__(self, greeting: str = "") -> None:
        self.greeting = greeting

    @handler
    def greet(self, name: str) -> str:
        return f"{self.greeting} {name}"


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "bulkheads.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def refusal(path):
    with pytest.raises(InvalidSpec) as caught:
        check(path)
    return str(caught.value)


@each_way_of_saving
def test_a_tree_is_the_same_however_it_is_saved(file, save):
    tree, settings = read_config(file(save(TREE)))
    assert (tree.children[0].name, tree.children[0].args) == ("café", {"greeting": "Grüße,\n世界 ✅"})
    assert (tree, settings) == read_config(file(TREE))


@each_way_of_saving
def test_a_payload_is_the_same_however_it_is_saved(tmp_path, monkeypatch, save):
    (tmp_path / "é (2).json").write_bytes(save(PAYLOAD))
    assert read_payload(f"@{tmp_path}/é (2).json") == VALUE
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(save(PAYLOAD)), encoding="ascii"))
    assert read_payload("-") == VALUE


def test_an_argument_may_have_a_byte_order_mark_and_crlf():
    assert read_payload("\ufeff" + PAYLOAD.replace("\n", "\r\n")) == VALUE


def test_an_argument_is_read_as_utf_8_where_the_locale_could_not_read_it():
    assert read_payload(PAYLOAD.encode().decode("ascii", "surrogateescape")) == VALUE
    with pytest.raises(InvalidMessage, match="The payload: line 2 is not UTF-8"):
        read_payload(b'\n"caf\xe9"'.decode("ascii", "surrogateescape"))


def test_a_payload_in_utf_16_with_no_mark_is_told_to_be_utf_8(tmp_path):
    (tmp_path / "payload.json").write_bytes("[1]".encode("utf-16-le"))
    with pytest.raises(InvalidMessage, match="Save it as UTF-8"):
        read_payload(f"@{tmp_path}/payload.json")


@pytest.mark.parametrize("typed", [" one_for_all ", "One_For_All", "ONE_FOR_ALL\t", "one_for_all\xa0"])
def test_spaces_and_case_in_a_strategy_make_no_difference(file, typed):
    assert read_config(file(TREE.replace("one_for_all", typed)))[0].strategy == "one_for_all"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TREE.replace("one_for_all", "one for all"), "Did you mean 'one_for_all'?"),
        (TREE.replace("one_for_all", "OneForAll"), "Did you mean 'one_for_all'?"),
        (TREE.replace('"app"', "“app”"), r"line 2, column 8): 'name = \u201capp\u201d'"),
        (TREE.replace("name = ", "name =\xa0"), r"""'name =\xa0"app"'"""),
        (unicodedata.normalize("NFD", TREE), "has an accent stored apart from its letter"),
        ('name = "app"\n# café'.encode("cp1252"), "line 2 is not UTF-8"),
        (codecs.BOM_UTF8 + b'name = "app"\n#\xe9', "line 2 is not UTF-8"),
        ('name = "app"'.encode("utf-16-le"), "Save the file as UTF-8"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_gets_its_cause(file, content, said):
    assert said in refusal(file(content))


@pytest.mark.parametrize("name", ["世界", "हिन्दी", "น้ำ"])
def test_a_name_may_be_in_any_script(file, name):
    with Harness(file(f'name = "app"\n[[children]]\nname = "{name}"\nactor = "{__name__}:Greeter"')) as node:
        assert node.ref(name).call("greet", "Ann") == " Ann"


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("strategy", "stratgy"),
        ("strategy", "Strategy"),
        ("fsync", "fsnyc"),
        ("cluster", "clustr"),
        ("servers", "srevers"),
        ("children", "childen"),
        ("actor", "actr"),
        ("restart", "restrat"),
        ("env", "evn"),
        ("sandbox", "sandbx"),
        ("network", "netwrok"),
        ("args", "arg"),
        ("greeting", "greting"),
        ("max_restarts", "max-restarts"),
        ("when", "wen"),
        ("gte", "gtee"),
    ],
)
def test_a_misspelt_key_is_named_and_its_value_is_not_shown(file, key, typed):
    said = refusal(file(TREE.replace(key, typed, 1)))
    assert repr(typed) in said
    assert f"Did you mean {key!r}?" in said
    assert "hunter2" not in said


def test_a_misspelt_key_is_named_before_those_that_it_puts_out_of_place(file):
    said = refusal(file(TREE.replace("children = [", "childen = [")))
    assert "child 'inner': 'childen' is not a setting here. Did you mean 'children'?" in said


@pytest.mark.parametrize(
    ("actor", "args", "typed"),
    [
        ("bulkheads:Router", '{ rules = [{ to = "a" }], rulse = [] }', "rulse"),
        ("SimpleAgent", '{ sytem = "Be brief." }', "sytem"),
        ("Budget", "{ max_spend = 1 }", "max_spend"),
        ("Budget", "{ prices = { m = { input = 1, output = 2, cache_raed = 0 } } }", "cache_raed"),
        ("McpServer", '{ command = ["true"], pass_evn = ["KEY"] }', "pass_evn"),
        ("Program", '{ command = ["true"], ok_code = [1] }', "ok_code"),
        ("Observer", "{ bonds = {} }", "bonds"),
        ("Observer", '{ bounds = { "review.max_lops" = [1, 2] } }', "max_lops"),
        ("Workflow", '{ stages = [{ name = "a", type = "sign_off" }], subset = {} }', "subset"),
        ("Workflow", '{ stages = [{ name = "a", type = "sign_off", questoin = "?" }] }', "questoin"),
        (
            "Workflow",
            '{ stages = [{ name = "a", type = "parallel", tracks.b = [{ name = "c", too = "d" }] }] }',
            "too",
        ),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_misspelt_key_of_a_built_in_actor_fails_the_start(file, actor, args, typed):
    actor = actor if ":" in actor else f"bulkheads.agents:{actor}"
    path = file(f'name = "app"\n[[children]]\nname = "one"\nactor = "{actor}"\nargs = {args}')
    with pytest.raises((InvalidSpec, StartFailed), match=rf"\b{typed}\b"):
        Harness(path).stop()


@pytest.mark.parametrize(
    ("setting", "value", "typed"),
    [
        ("price", {"input": 1, "output": 2, "cache_wirte": 0}, "cache_wirte"),
        ("mcp", [{"server": "files", "aproval": True}], "aproval"),
    ],
)
def test_a_misspelt_key_inside_an_agents_setting_is_refused(setting, value, typed):
    """By the check that a start runs, since a start would take seconds to import the SDK."""
    agent = SimpleAgent.__new__(SimpleAgent)
    vars(agent).update({setting: value, "ctx": None})
    with pytest.raises(InvalidSpec, match=typed):
        check_settings(agent)


def test_a_misspelt_argument_of_a_stage_is_named_by_the_first_run_at_the_latest():
    stage = {"name": "a", "actor": f"{__name__}:Greeter", "args": {"greting": ""}}
    with (
        pytest.raises((StartFailed, CallFailed), match="no argument 'greting'"),
        Harness(Child("flow", Workflow, args={"stages": [stage]})) as node,
    ):
        node.ref("flow").call("run", "Ann")
