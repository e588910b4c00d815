"""Rows as Python programs hold them, turned into the JSON that the library reads."""

import ctypes
import datetime
import json
import math
import mmap
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from .errors import InputError

Row: TypeAlias = Mapping[str, Any] | str | Iterable[int]
Rows: TypeAlias = Iterable[Row | os.PathLike[str]] | Mapping[str, Any] | str | os.PathLike[str]

_LIST_FIELDS = ("input_ids", "messages", "conversations")
_TEXT_FIELDS = ("text", "prompt", "instruction")
_ROWS_BETWEEN_RELEASES = 1024


def plain(value: Any) -> Any:
    """The value in types that JSON has, or None if there is no such form."""
    if hasattr(value, "tolist"):  # an array, a tensor, or a scalar of either
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a Pydantic model
        return value.model_json_schema()
    return os.fspath(value) if isinstance(value, os.PathLike) else None


def _cell(value: Any) -> Any:
    """Converts a row's value of a type that JSON lacks; never to null, which means no field."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' other blank cells
        return math.nan
    if (converted := plain(value)) is not None:
        return converted
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    # Harmless in a column that is not used, and refused by the field's name in one that is.
    return {"type": type(value).__name__}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _batch_size(fields: Mapping[str, Any]) -> int | None:
    """How many rows a mapping of columns holds, as a tokenizer gives it. None for a single row."""
    for name in (*_LIST_FIELDS, *_TEXT_FIELDS):
        column: Any = fields.get(name)
        if _is_list(column) and len(column):
            first = next(iter(column))
            if _is_list(first) or (name in _TEXT_FIELDS and not isinstance(first, Mapping)):
                return len(column)
    return None


def _mapped_rows(dataset: Any) -> Iterator[Any]:
    """A `datasets.Dataset` maps its files, whose pages would stay resident once they are read."""
    files = {os.path.realpath(each["filename"]) for each in dataset.cache_files}
    release = ctypes.CDLL(None).madvise
    release.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for index, row in enumerate(dataset, 1):
        yield row
        if index % _ROWS_BETWEEN_RELEASES:
            continue
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n"):
            fields = line.split(maxsplit=5)
            if fields and fields[-1] in files and "w" not in fields[1]:
                start, end = (int(each, 16) for each in fields[0].split("-"))
                release(start, end - start, mmap.MADV_DONTNEED)


def _each_row(rows: Any) -> Iterable[Any]:
    if isinstance(rows, str):
        return [rows]
    if type(rows).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise InputError(f"choose one of the dataset's splits: {', '.join(map(str, rows))}")
    if getattr(rows, "cache_files", None):
        return _mapped_rows(rows)
    if hasattr(rows, "itertuples"):  # iterating over a DataFrame gives the names of its columns
        return (dict(zip(rows.columns, row, strict=True)) for row in rows.itertuples(index=False))
    if not isinstance(rows, Mapping):
        return (row for row in rows)
    size = _batch_size(rows)
    if size is None:
        return [rows]
    columns = {name: column for name, column in rows.items() if _is_list(column)}
    for name, column in columns.items():
        if len(column) != size:
            raise InputError(f"the batch has {size} rows, but its {name!r} has {len(column)}")
    shared = dict(rows)  # what is no column, such as one system prompt, goes to every row
    cells = zip(*columns.values(), strict=True)
    return (shared | dict(zip(columns, row, strict=True)) for row in cells)


def _encode(row: Any, text_field: str) -> bytes:
    if isinstance(row, str):
        row = {text_field: row}
    elif _is_list(row) and len(row) and isinstance(row[0], Mapping):
        row = {"messages": row}
    elif _is_list(row) or isinstance(row, range):
        row = {"input_ids": row}
    elif not isinstance(row, Mapping):
        raise InputError(f"a row is a mapping, a text or a list, and not {row!r:.80}")
    # A lone surrogate is passed on, so that the library can name the row in its error.
    return json.dumps(row, ensure_ascii=False, default=_cell).encode(errors="surrogatepass")


def paths_in(rows: Rows) -> list[str]:
    """Those of a `Path`, or of a list of them; otherwise none."""
    items: Iterable[Any] = rows if isinstance(rows, list | tuple) else [rows]
    are_paths = all(isinstance(each, os.PathLike) for each in items)
    return [os.fsdecode(each) for each in items] if are_paths else []


def json_rows(rows: Rows, text_field: str) -> Iterator[bytes]:
    """One row at a time. A row that is only a string becomes its `text_field`."""
    return (_encode(row, text_field) for row in _each_row(rows))
