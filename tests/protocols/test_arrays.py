"""NumPy's values, and the tables of pandas, Polars and Arrow, arrive equal."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from datetime import date
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.typing import NDArray
from pydantic import BaseModel

from bulkheads import InvalidMessage
from bulkheads.cli.dashboard.excerpts import excerpt
from bulkheads.cli.jsonio import to_json
from bulkheads.protocols import codec
from bulkheads.runtime.usercode.validator import Validator

DAYS = pd.date_range("2026-03-07", periods=3, tz="America/New_York", name="day")
FRAME = pd.DataFrame(
    {
        "n": [1, 2, 3],
        "x": np.float32([0.5, np.nan, 2]),
        "text": ["a", None, "c"],
        "boxed": pd.array(["a", None, "c"], dtype=object),
        "mixed": [[1], {"a": Decimal(1)}, date(2026, 1, 2)],
        "maybe": pd.array([1, None, 3], dtype="Int64"),
        "kind": pd.Categorical(["b", "a", "b"], ["b", "a", "z"], ordered=True),
        "at": DAYS,
        "span": pd.to_timedelta([1, 2, None], "s"),
        "month": pd.period_range("2026-01", periods=3, freq="M"),
        "bin": pd.cut([1, 2, 3], 2),
        "arrow": pd.array([1, None, 3], dtype="int8[pyarrow]"),
        7: [True, False, True],
    }
)
FRAME.attrs = {"unit": ("m", 2)}
POLARS = pl.DataFrame({"n": [1, None], "tags": [["a"], []], "day": [date(2026, 1, 2), None]}).with_columns(
    kind=pl.lit("a").cast(pl.Enum(["a", "b"]))
)
TABLE = pa.table({"n": [1, None], "text": ["a", "b"]}, metadata={"unit": "m"})


def travel(value, annotation=Any):
    arrived = Validator(annotation, "payload").load(codec.encode(value), 0)
    assert type(arrived) is type(value)
    return arrived


@pytest.mark.parametrize(
    "value",
    [
        np.int64(2**62 + 1),
        np.float32(1.5),
        np.float64(0.1),
        np.True_,
        np.str_("a"),
        np.datetime64("2026-01-02T03:04:05.000000006"),
        np.arange(6.0).reshape(2, 3).T,
        np.arange(10)[::3],
        np.array(5),
        np.zeros((0, 2), ">i2"),
        np.array([(1, "a")], [("n", "i1"), ("text", "U2")]),
    ],
    ids=repr,
)
def test_numpy(value):
    arrived = travel(value)
    np.testing.assert_array_equal(arrived, value, strict=True)
    assert arrived.flags.writeable or np.isscalar(value)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index(DAYS),
        FRAME.set_index(["kind", "text"]),
        FRAME.iloc[:0],
        FRAME.iloc[::-1],
        FRAME[[]],
        FRAME[["n", "n"]],
        FRAME.groupby("text")[["n", "x"]].agg(["sum", "max"]),
        pd.DataFrame(),
        pd.DataFrame(np.eye(2)),
    ],
)
def test_a_pandas_frame(frame):
    arrived = travel(frame, pd.DataFrame)
    pd.testing.assert_frame_equal(arrived, frame, check_exact=True, check_index_type=True)
    assert arrived.attrs == frame.attrs
    if frame.size:
        arrived.iloc[0, 0] = arrived.iloc[-1, 0]


def test_other_values_of_pandas():
    for series in (FRAME["at"], FRAME["mixed"], pd.Series([1], index=["a"]), FRAME["bin"].value_counts()):
        pd.testing.assert_series_equal(travel(series, pd.Series), series)
    for scalar in (
        DAYS[0] + pd.Timedelta(1, "ns"),
        pd.Timedelta(3, "ns"),
        pd.Period("2026-01"),
        pd.NaT,
        pd.NA,
    ):
        assert repr(travel(scalar)) == repr(scalar)
    assert (travel(DAYS[0]) + pd.Timedelta(days=2)).utcoffset() == DAYS[2].utcoffset()


@pytest.mark.parametrize(
    "value", [POLARS, POLARS["tags"], TABLE, TABLE.to_batches()[0], TABLE["n"], pa.array([1.5])]
)
def test_polars_and_arrow(value):
    arrived = travel(value, type(value))
    assert arrived.equals(value) and getattr(arrived, "schema", None) == getattr(value, "schema", None)


class Sample(BaseModel, arbitrary_types_allowed=True):
    weights: NDArray[np.float64]
    table: pd.DataFrame


def test_they_serve_as_fields_and_for_plain_numbers():
    arrived = travel(Sample(weights=np.ones(2), table=FRAME), Sample)
    assert arrived.weights.tolist() == [1, 1] and arrived.table.equals(FRAME)
    numbers = Validator(tuple[int, float, bool], "payload").load(
        codec.encode((np.int64(2**62 + 1), np.float32(1.5), np.True_)), 0
    )
    assert repr(numbers) == repr((2**62 + 1, 1.5, True))


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (np.array([{}]), r"payload\['it'\]: an array of dtype object"),
        (np.ma.array([1], mask=[True]), r"payload\['it'\]: the type MaskedArray"),
        (pd.DataFrame({"a": [object()]}), r"payload\['it'\]: the type object"),
        (pd.DataFrame({"a": pd.arrays.SparseArray([1])}), r"payload\['it'\]: Arrow cannot hold"),
        (pl.DataFrame({"a": [object()]}), r"payload\['it'\]\['a'\]: a column of dtype Object"),
    ],
)
def test_what_would_need_pickle_is_refused(value, fault):
    with pytest.raises(InvalidMessage, match=fault):
        codec.encode({"it": value})


def test_the_commands_and_the_dashboard_show_their_data():
    value = [np.arange(2), np.float32(0.5), FRAME[["n", "maybe"]][:2], POLARS[["n"]], TABLE["text"]]
    shown = [
        [0, 1],
        0.5,
        [{"n": 1, "maybe": 1}, {"n": 2, "maybe": None}],
        [{"n": 1}, {"n": None}],
        ["a", "b"],
    ]
    assert json.loads(to_json(value)) == json.loads(excerpt(value)["text"]) == shown
    assert not excerpt(value)["exact"] and excerpt(np.zeros(10**6))["cut"]
    assert json.loads(excerpt([Counter("a"), urlsplit("/a"), defaultdict(list)])["text"])[0] == {"a": 1}


def test_none_of_the_libraries_is_needed_until_a_value_is():
    code = """
import sys
from bulkheads.protocols import codec
codec.plain({"a": (1, 2)})
assert not {"numpy", "pandas", "polars", "pyarrow"} & sys.modules.keys()
sys.modules["numpy"] = None
codec.decode(sys.stdin.buffer.read())
"""
    done = subprocess.run([sys.executable, "-c", code], input=codec.encode(np.ones(1)), capture_output=True)
    assert b"by way of numpy, which is not installed here" in done.stderr
