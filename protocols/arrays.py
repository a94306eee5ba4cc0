"""NumPy's values in its own format, and tables in Arrow's. No library is imported until a value needs it."""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Callable
from typing import Any

from .paths import Unfaithful


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unfaithful(f"it travels by way of {name}, which is not installed here. Install it") from None


# NumPy


def _write_array(array: Any) -> bytes:
    if array.dtype.hasobject:
        raise Unfaithful(f"an array of dtype {array.dtype} holds pointers. Send its tolist()")
    _library("numpy.lib.format").write_array(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _read_array(data: bytes) -> Any:
    return _library("numpy.lib.format").read_array(io.BytesIO(data), allow_pickle=False)


# Arrow


def _write_table(table: Any) -> bytes:
    with _library("pyarrow").ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return file.getvalue()


def _read_table(data: bytes) -> Any:
    table = _library("pyarrow").ipc.open_stream(data).read_all()
    table.validate(full=True)  # offsets that point outside their buffer would crash whoever used it
    return table


def _write_column(column: Any) -> bytes:
    return _write_table(_library("pyarrow").table([column], names=[""]))


def _read_batch(data: bytes) -> Any:
    table = _read_table(data)
    columns = [column.combine_chunks() for column in table.columns]
    return _library("pyarrow").record_batch(columns, schema=table.schema)


# Polars


def _write_polars(frame: Any) -> bytes:
    if objects := [name for name, dtype in frame.schema.items() if dtype.is_object()]:
        raise Unfaithful("a column of dtype Object holds pointers. Cast it", f"[{objects[0]!r}]")
    return frame.write_ipc_stream(None).getvalue()  # type: ignore[no-any-return]


def _read_polars(data: bytes) -> Any:
    return _library("polars").read_ipc_stream(io.BytesIO(data))


# pandas. Arrow would change labels and columns of objects, so those travel as values of their own.


def _write_frame(frame: Any) -> list[Any]:
    columns = frame.set_axis([str(place) for place in range(frame.shape[1])], axis=1).reset_index(drop=True)
    columns.attrs = {}
    objects = {place: column.tolist() for place, column in columns.items() if column.dtype == object}
    typed = columns.drop(columns=list(objects))
    try:
        table = _library("pyarrow").Table.from_pandas(typed, preserve_index=False)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unfaithful(f"Arrow cannot hold one of its columns ({error}). Convert that column") from None
    # Only dtypes other than NumPy's need the trial, and a few rows show the dtype that would arrive.
    for place, dtype in _from_arrow(table.slice(0, 1)).dtypes.items():
        if dtype != typed[place].dtype:
            why = f"its dtype {typed[place].dtype} would arrive as {dtype}. Convert it with astype"
            raise Unfaithful(why, f"[{frame.columns[int(place)]!r}]")
    return [_write_table(table), objects, frame.index, frame.columns, frame.attrs]


def _from_arrow(table: Any) -> Any:
    return table.to_pandas(use_threads=False)


def _read_frame(flat: list[Any]) -> Any:
    data, objects, index, labels, attrs = flat
    pandas = _library("pandas")
    columns = dict(_from_arrow(_read_table(data)).items())
    columns |= {place: pandas.Series(values, dtype=object) for place, values in objects.items()}
    # A copy, since what Arrow gives cannot be written to.
    frame = pandas.DataFrame(
        {place: columns[str(place)] for place in range(len(labels))}, index=range(len(index)), copy=True
    )
    frame.index, frame.columns, frame.attrs = index, labels, attrs
    return frame


def _read_series(flat: list[Any]) -> Any:
    series = flat[0].iloc[:, 0]
    series.name = flat[1]
    return series


def _write_index(index: Any) -> list[Any]:
    pandas = _library("pandas")
    if isinstance(index, pandas.RangeIndex):
        return ["range", index.name, index.start, index.stop, index.step]
    if isinstance(index, pandas.MultiIndex):
        return ["levels", list(index.names), list(index.levels), list(index.codes)]
    frequency = None if isinstance(index, pandas.PeriodIndex) else getattr(index, "freqstr", None)
    return ["values", index.name, pandas.Series(index, dtype=index.dtype).rename(None), frequency]


def _read_index(flat: list[Any]) -> Any:
    pandas, (form, name, *rest) = _library("pandas"), flat
    if form == "range":
        return pandas.RangeIndex(*rest, name=name)
    if form == "levels":
        return pandas.MultiIndex(*rest, names=name)
    index = pandas.Index(rest[0], dtype=rest[0].dtype, name=name, tupleize_cols=False)
    if rest[1]:
        index.freq = rest[1]
    return index


def _read_timestamp(flat: list[Any]) -> Any:
    stamp = _library("pandas").Timestamp(flat[0])
    return stamp if flat[1] is None else stamp.tz_localize("UTC").tz_convert(flat[1])


_FORMATS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "numpy.ndarray": (_write_array, _read_array),
    "numpy.generic": (lambda value: _write_array(value.__array__()), lambda data: _read_array(data)[()]),
    "pyarrow.Table": (_write_table, _read_table),
    "pyarrow.RecordBatch": (_write_table, _read_batch),
    "pyarrow.ChunkedArray": (_write_column, lambda data: _read_table(data).column(0)),
    "pyarrow.Array": (_write_column, lambda data: _read_table(data).column(0).combine_chunks()),
    "polars.DataFrame": (_write_polars, _read_polars),
    "polars.Series": (lambda value: _write_polars(value.to_frame()), lambda d: _read_polars(d).to_series()),
    "pandas.DataFrame": (_write_frame, _read_frame),
    "pandas.Series": (lambda value: [value.to_frame(0), value.name], _read_series),
    "pandas.Index": (_write_index, _read_index),
    "pandas.Timestamp": (lambda value: [value.asm8, value.tz], _read_timestamp),
    "pandas.Timedelta": (lambda value: value.asm8, lambda flat: _library("pandas").Timedelta(flat)),
    "pandas.Period": (
        lambda value: [value.ordinal, value.freqstr],
        lambda flat: _library("pandas").Period(ordinal=flat[0], freq=flat[1]),
    ),
    "pandas.NaTType": (lambda _: None, lambda _: _library("pandas").NaT),
    "pandas.NAType": (lambda _: None, lambda _: _library("pandas").NA),
}
"""The journal stores these names."""
_FAMILIES = ("numpy.generic", "pyarrow.Array", "pandas.Index")
"""The library's own subclasses of these travel as themselves too."""
_MUTABLE = ("numpy.ndarray", "pandas.DataFrame", "pandas.Series", "polars.DataFrame", "polars.Series")


@functools.lru_cache(maxsize=1024)
def format_of(cls: type) -> str | None:
    library = cls.__module__.partition(".")[0]
    if (own := f"{library}.{cls.__name__}") in _FORMATS:
        return own
    return next((name for base in cls.__mro__ if (name := f"{library}.{base.__name__}") in _FAMILIES), None)


def is_mutable(cls: type) -> bool:
    return format_of(cls) in _MUTABLE


def flatten(value: Any) -> list[Any]:
    name = format_of(value.__class__)
    assert name
    return [name, _FORMATS[name][0](value)]


def restore(flat: list[Any]) -> Any:
    return _FORMATS[flat[0]][1](flat[1])
