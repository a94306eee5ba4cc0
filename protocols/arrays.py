"""NumPy's values in its own format, and tables in Arrow's. No library is imported until a value needs it."""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Callable
from typing import Any

from .paths import NotRoundTrippable


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        library = name.partition(".")[0]
        raise NotRoundTrippable(
            f"it travels by way of {library}, which is not installed here. Install it"
        ) from None


# NumPy


def _write_array(array: Any) -> bytes:
    if array.dtype.hasobject:
        raise NotRoundTrippable(f"an array of dtype {array.dtype} holds pointers. Send its tolist()")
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
        raise NotRoundTrippable("a column of dtype Object holds pointers. Cast it", f"[{objects[0]!r}]")
    return frame.write_ipc_stream(None).getvalue()  # type: ignore[no-any-return]


def _read_polars(data: bytes) -> Any:
    return _library("polars").read_ipc_stream(io.BytesIO(data))


# pandas. Arrow would change labels and columns of objects, so those travel as values of their own.


def _write_columns(frame: Any) -> list[Any]:
    """Without their labels and their index."""
    columns = dict(enumerate(column.reset_index(drop=True) for _, column in frame.items()))
    objects = {place: column.tolist() for place, column in columns.items() if column.dtype == object}
    typed = {str(place): column for place, column in columns.items() if place not in objects}
    (typed_frame := _library("pandas").DataFrame(typed, copy=False)).attrs = {}
    arrow = _library("pyarrow")
    try:
        table = arrow.Table.from_pandas(typed_frame, preserve_index=False, nthreads=1)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise NotRoundTrippable(
            f"Arrow cannot hold one of its columns ({error}). Convert that column"
        ) from None
    return [_write_table(table), objects]


def _split_categories(frame: Any) -> tuple[Any, dict[int, Any]]:
    """With codes in place of each categorical column, since Arrow keeps only some kinds of category."""
    found = {place: dtype for place, dtype in enumerate(frame.dtypes) if dtype.name == "category"}
    frame = frame.copy(deep=False) if found else frame
    for place in found:
        frame.isetitem(place, frame.iloc[:, place].cat.codes)
    return frame, {place: [dtype.categories, dtype.ordered] for place, dtype in found.items()}


def _write_values(frame: Any) -> list[Any]:
    frame, categories = _split_categories(frame)
    flat = [*_write_columns(frame), categories]
    # Only a trial tells which of its many dtypes Arrow gives back, and a table with no rows is trial enough.
    empty = _from_arrow(_library("pyarrow").ipc.open_stream(flat[0]).schema.empty_table())
    for place, dtype in empty.dtypes.items():
        if dtype != (own := frame.dtypes.iloc[int(place)]):
            why = f"its dtype {own} would arrive as {dtype}. Convert it with astype"
            raise NotRoundTrippable(why, f"[{frame.columns[int(place)]!r}]")
    return flat


def _from_arrow(table: Any) -> Any:
    return table.to_pandas(use_threads=False)


def _read_values(flat: list[Any]) -> dict[int, Any]:
    data, objects, categories = flat
    pandas = _library("pandas")
    columns = {int(place): column for place, column in _from_arrow(_read_table(data)).items()}
    columns |= {place: pandas.Series(values, dtype=object) for place, values in objects.items()}
    for place, (known, is_ordered) in categories.items():
        columns[place] = pandas.Series(pandas.Categorical.from_codes(columns[place], known, is_ordered))
    return dict(sorted(columns.items()))


def _write_frame(frame: Any) -> list[Any]:
    return [_write_values(frame), frame.index, frame.columns, frame.attrs]


def _read_frame(flat: list[Any]) -> Any:
    values, index, labels, attrs = flat
    # A copy, since what Arrow gives cannot be written to.
    frame = _library("pandas").DataFrame(_read_values(values), index=range(len(index)), copy=True)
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
    return [
        "values",
        index.name,
        _write_values(pandas.Series(index, dtype=index.dtype).to_frame(0)),
        frequency,
    ]


def _read_index(flat: list[Any]) -> Any:
    pandas, (form, name, *rest) = _library("pandas"), flat
    if form == "range":
        return pandas.RangeIndex(*rest, name=name)
    if form == "levels":
        return pandas.MultiIndex(*rest, names=name)
    values = _read_values(rest[0])[0]
    index = pandas.Index(values, dtype=values.dtype, tupleize_cols=False)
    index.name = name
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


def as_lists(value: Any, most_rows: int | None = None) -> Any:
    """For JSON: an array as lists, and a table as a dict for each row. Any other value as it is."""
    name = format_of(value.__class__) or ""
    if name.startswith("numpy."):
        value = value.astype(str) if value.dtype.kind in "Mm" else value  # else they would be bare counts
        return value[:most_rows].tolist() if value.ndim else value.tolist()
    if name == "pandas.DataFrame":
        rows = value.iloc[:most_rows]
        has_labels = type(rows.index).__name__ != "RangeIndex"
        return (rows.reset_index(allow_duplicates=True) if has_labels else rows).to_dict("records")
    if name == "pandas.Series":
        return value.iloc[:most_rows].tolist()
    if name in ("pandas.NAType", "pandas.NaTType"):
        return None
    method = next(
        (each for each in ("to_pylist", "to_dicts", "to_list") if name and hasattr(value, each)), None
    )
    return getattr(value[:most_rows], method)() if method else value


def is_mutable(cls: type) -> bool:
    return format_of(cls) in _MUTABLE


def flatten(value: Any) -> list[Any]:
    name = format_of(value.__class__)
    assert name
    return [name, _FORMATS[name][0](value)]


def restore(flat: list[Any]) -> Any:
    return _FORMATS[flat[0]][1](flat[1])
