"""Reading and printing JSON, and making text harmless."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from bulkheads import Down, InvalidMessage
from bulkheads.cli.common import parse_json, safe
from bulkheads.cli.jsonio import read_payload, to_json


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        (Down("a", "crashed"), {"name": "a", "reason": "crashed", "error": None}),
        ({1: "a", (2, 3): "b", None: "c"}, {"1": "a", "[2, 3]": "b", "null": "c"}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ({1, "a"}, ["a", 1]),
        ([float("-inf"), Decimal("1.10"), timedelta(minutes=1)], ["-Infinity", "1.10", 60]),
        (datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02T00:00:00+00:00"),
        ([10**5000], ["1" + "0" * 5000]),
        ("\udc80\x9b\u202e\n", "\udc80\x9b\u202e\n"),
    ],
    ids=range(8),
)
def test_every_value_prints_as_valid_json(value, printed):
    assert to_json(value).isprintable()
    assert json.loads(to_json(value)) == printed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("hello", "double quotes"),
        ("[1,]", "trailing commas"),
        (" ", "empty"),
        ("NaN", "finite"),
        ("1e999", "finite"),
        ('{"a": 1, "a": 2}', "twice"),
        ("[" * 200_000, "JSON"),
    ],
    ids=range(7),
)
def test_json_that_is_wrong_or_would_change_is_refused(text, said):
    with pytest.raises(InvalidMessage, match=said):
        parse_json(text)


def test_a_huge_integer_is_read_exactly():
    assert parse_json("1" + "0" * 5000) == 10**5000


def test_a_file_may_have_a_byte_order_mark_but_no_other_encoding(tmp_path):
    file = tmp_path / "payload.json"
    file.write_text('"é"\r\n', encoding="utf-8-sig")
    assert read_payload(f"@{file}") == "é"
    file.write_text('\n"é"', encoding="cp1252")
    with pytest.raises(InvalidMessage, match="line 2 is not UTF-8"):
        read_payload(f"@{file}")


def test_controls_are_spelled_out_and_other_text_is_kept():
    assert safe("é数\x1b[0m\r\n\u2066") == "é数\\x1b[0m\\r\\n\\u2066"
    assert safe("a\n\tb\r", multiline=True) == "a\n\tb\\r"
