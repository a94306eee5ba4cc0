"""What the model is given, and what is taken from it."""

import dataclasses
import email
import functools
import itertools
import json
import sqlite3
from typing import Annotated

import jsonschema
import numpy
import pandas
import polars
import pyarrow
import pytest
import support.agents
from pydantic import BaseModel, Field
from support.actors.agents import Chat, Plain, Worker
from typing_extensions import TypedDict

from bulkheads import ChildError
from bulkheads.agents import tool
from bulkheads.agents.output import InvalidOutput, OutputSchema
from bulkheads.agents.testing import empty, fail, say, use
from bulkheads.agents.testing.schemas import tool_schema_faults
from bulkheads.agents.tools.schemas import accepted

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig


def test_a_chat_message_goes_as_it_was_written_and_a_long_answer_is_kept(rig):
    assert rig.add(Chat, ["word " * 9_000]).call("run", "Hello!") == "word " * 9_000
    assert [request.prompt for request in rig.server.requests] == ["Hello!"]


def test_an_empty_reply_is_answered_with_a_continuation(rig):
    reply = rig.add(Worker, [use("add", a=1), empty(), "two"]).submit("run", "Add.")
    assert (reply.result(), rig.failures(reply)) == ("two", [])
    assert rig.server.requests[2].last_text.endswith("Continue.")


@pytest.mark.parametrize(
    "words", ["The compiled grammar is too large.", "Schema is too complex for compilation."]
)
def test_a_schema_that_the_api_will_not_enforce_goes_in_the_prompt_alone(rig, words):
    script = [fail(400, message=words), use("add", a=1), {"score": 1}]
    assert rig.add(Worker, script).call("shaped", "Analysis") == {"score": 1}
    assert ["output_config" in request.body for request in rig.server.requests] == [True, False, False]


def rows(columns="1 as n"):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    found = db.execute(f"select {columns}").fetchall()
    db.close()
    return found


async def pages():
    yield "a"
    yield "b"


MANY = list(range(200))
RESULTS = {
    "rows": (rows, [{"n": 1}]),
    "joined rows": (lambda: rows("1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
    "groups": (lambda: itertools.groupby("aab"), [["a", ["a", "a"]], ["b", ["b"]]]),
    "mail": (lambda: email.message_from_string("Subject: hi\n\nbody"), "the type Message is not data"),
    "async generator": (pages, ["a", "b"]),
    "generator": (lambda: (n for n in [1, 2]), [1, 2]),
    "inner generator": (lambda: {"n": iter([1]), "keys": {"a": 1}.keys()}, {"n": [1], "keys": ["a"]}),
    "numpy": (lambda: [numpy.arange(2_000)[:200], numpy.int8(1)], [MANY, 1]),
    "pandas": (lambda: pandas.DataFrame({"n": MANY}), {"columns": ["n"], "data": [[n] for n in MANY]}),
    "pandas with an index and gaps": (
        lambda: pandas.Series(pandas.to_datetime(["2020-01-02", None]), index=["a", "b"], name="at"),
        {"index": ["a", "b"], "columns": ["at"], "data": [["2020-01-02T00:00:00"], [None]]},
    ),
    "polars": (lambda: polars.DataFrame({"n": MANY}), [{"n": n} for n in MANY]),
    "arrow": (lambda: pyarrow.table({"n": MANY}), [{"n": n} for n in MANY]),
    "failing generator": (lambda: (1 / n for n in [0]), "ZeroDivisionError"),
    "endless generator": (lambda: iter(int, 1), "over 1,000,000 items"),
    "object": (lambda: [object()], "the type object is not data"),
}


class Librarian(Plain):
    @tool
    def fetch(self, name: str):
        return RESULTS[name][0]()

    @tool
    def search(
        self,
        top: Annotated[int, Field(alias="$top", description="How many.")],
        skip: Annotated[int, Field(5)],
    ):
        return [top, skip]


def test_a_tools_result_is_its_data_or_an_error(rig):
    calls = functools.reduce(lambda a, b: a + b, (use("fetch", name=name) for name in RESULTS))
    rig.add(Librarian, [calls, "done"]).call("run", "Go.")
    for (name, (_, wanted)), result in zip(RESULTS.items(), rig.server.requests[1].tool_results, strict=True):
        if isinstance(wanted, str):
            assert (name, result.is_error, wanted in result.text) == (name, True, True)
        else:
            assert (name, json.loads(result.text)) == (name, wanted)


def test_an_annotated_field_reaches_the_schema_under_a_name_that_the_api_takes(rig):
    def script(request):
        if request.turn:
            return request.last_text
        schema = request.body["tools"][1]["input_schema"]
        (name,) = schema["required"]
        assert schema["properties"][name]["description"] == "How many."
        return use("search", **{name: 3})

    assert rig.add(Librarian, script).call("run", "Go.") == "[3,5]"


class Invoice(BaseModel):
    total: int | None = Field(None, alias="sum")


@dataclasses.dataclass
class Line:
    total: int = 0


class Partial(TypedDict, total=False):
    total: int


class Folder(BaseModel):
    invoices: dict[str, list[Invoice]]


@pytest.mark.parametrize(
    ("output", "wrong", "right"),
    [
        (Invoice, {"invoice": {"sum": 1}}, {"sum": 1, "more": 2}),
        (Invoice, {"Sum": 1}, {}),
        (Line, {"Total": 1}, {"total": 1}),
        (Partial, {"Total": 1}, {"total": 1}),
        (Folder, {"invoices": {"a": [{"Sum": 1}]}}, {"invoices": {"a": [{"sum": 1}]}}),
    ],
)
def test_a_reply_that_fills_no_field_and_has_other_keys_is_invalid(output, wrong, right):
    assert OutputSchema(output).read(json.dumps(right), None) is not None
    with pytest.raises(InvalidOutput, match="is a field of its schema"):
        OutputSchema(output).read(json.dumps(wrong), None)


class Instructed(Plain):
    instructions = "Be kind."


class Warm(Plain):
    def __init__(self):
        self.temperature = 0


def shouted(agent):
    return agent.instructions.upper()


class Reading(Instructed):
    def __init__(self):
        self.system = shouted(self)


class Copying(Plain):
    system_prompt = "Be kind."
    system = system_prompt + " And brief."


def test_an_attribute_of_another_framework_fails_the_start_unless_the_class_reads_it(rig):
    for agent, told in (
        (Instructed, r"instructions is not a setting.*`system`"),
        (Warm, "temperature is not a"),
    ):
        with pytest.raises(ChildError, match=told):
            rig.add(agent)
    for agent in Reading, Copying:
        rig.add(agent, say("hi")).call("run", "Go.")
    assert [request.system for request in rig.server.requests] == ["BE KIND.", "Be kind. And brief."]


TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.mark.parametrize(
    ("old", "valid", "invalid"),
    [
        ({"properties": {"filter[id]": TEXT, "filter_id": NUMBER}}, {"filter[id]": "a"}, {"filter[id]": 1}),
        ({"properties": {"x" * 65: TEXT}, "required": ["x" * 65]}, {"x" * 65: "a"}, {}),
        ({"properties": {"n": NUMBER | {"minimum": 0, "exclusiveMinimum": True}}}, {"n": 1}, {"n": 0}),
        ({"properties": {"n": NUMBER | {"maximum": 0, "exclusiveMaximum": False}}}, {"n": 0}, {"n": 1}),
        ({"properties": {"required": TEXT | {"required": True}}}, {"required": "a"}, {}),
        (
            {"properties": {"at": {"items": [TEXT], "additionalItems": False}}},
            {"at": ["a"]},
            {"at": ["a", 1]},
        ),
        ({"properties": {"id": {"type": "STRING", "nullable": True}}}, {"id": None}, {"id": 1}),
        ({"properties": {"a": {"type": "any"}}, "dependencies": {"a": "b"}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"allOf": [{"$ref": "#/definitions/a"}], "definitions": {"a": {"required": ["a"]}}}, {"a": 1}, {}),
        (
            {"oneOf": [{"properties": {"a": TEXT}, "required": ["b"]}, {"properties": {"a": NUMBER}}]},
            {"a": 1},
            {"a": None},
        ),
    ],
)
def test_a_schema_that_the_api_refuses_is_made_one_that_it_takes_and_that_means_the_same(old, valid, invalid):
    schema, own_names = accepted(old)
    assert list(tool_schema_faults(old)) and not list(tool_schema_faults(schema))
    jsonschema.Draft202012Validator.check_schema(schema)
    names = {own: offered for offered, own in own_names.items()}
    given = [{names.get(key, key): value for key, value in each.items()} for each in (valid, invalid)]
    assert [jsonschema.Draft202012Validator(schema).is_valid(each) for each in given] == [True, False]
