"""The rows of tables from `datasets`, pandas and Arrow, as the JSON that they were made from."""

from __future__ import annotations

import datetime
import decimal
import importlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._errors import ArgumentError


def _is(value: object, module: str, *classes: str) -> bool:
    """An isinstance that imports nothing: a library that is not loaded has made no objects."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def _unpadded(value: Any, kind: Any = None, *, json_is_text: bool = False) -> Any:
    """Drops the None fields with which Arrow pads a struct to the fields of all rows.

    `kind` is the value's Arrow type, if that is known. A value of the JSON type is not padded.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value) if json_is_text and value is not None else value
    if _is(kind, "pyarrow", "MapType") and isinstance(value, list):
        return {k: _unpadded(v, kind.item_type, json_is_text=json_is_text) for k, v in value}
    if isinstance(value, Mapping):
        kinds = {f.name: f.type for f in kind} if _is(kind, "pyarrow", "StructType") else {}
        return {
            key: _unpadded(item, kinds.get(key), json_is_text=json_is_text)
            for key, item in value.items()
            if item is not None
        }
    if _is(value, "numpy", "ndarray"):
        value = value.tolist()
    if isinstance(value, list) and not all(isinstance(item, int) for item in value):
        item_kind = getattr(kind, "value_type", None)
        return [_unpadded(item, item_kind, json_is_text=json_is_text) for item in value]
    return value


def _check_names(names: Sequence[Any]) -> None:
    if repeated := [name for i, name in enumerate(names) if name in names[:i]]:
        raise ArgumentError(f"the table has two columns named {repeated[0]!r}")


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    # Iterating follows select, shuffle and filter, which the Arrow table beneath does not.
    form = getattr(dataset, "format", None)
    if form is None:
        dataset = dataset.with_format(None)
    elif form["type"] != "custom":
        dataset = dataset.with_format(None, form["columns"], form["output_all_columns"])
    kinds = {field.name: field.type for field in dataset.features.type} if dataset.features else {}
    for row in dataset:
        yield {name: _unpadded(cell, kinds.get(name)) for name, cell in row.items()}


def _frame_rows(frame: Any) -> Iterator[Any]:
    _check_names(list(frame.columns))
    kinds = [getattr(dtype, "pyarrow_dtype", None) for dtype in frame.dtypes]
    for cells in frame.itertuples(index=False, name=None):
        row = {}
        for name, kind, cell in zip(frame.columns, kinds, cells, strict=True):
            # A list from Arrow is a NumPy array or has an Arrow type. Other lists are as given.
            given = (isinstance(cell, list) and kind is None) or _is_missing(cell)
            row[str(name)] = cell if given else _unpadded(cell, kind, json_is_text=True)
        yield row


def _arrow_rows(table: Any) -> Iterator[Any]:
    try:
        pyarrow = importlib.import_module("pyarrow")
    except ImportError as error:
        raise ImportError(f"reading a {type(table).__name__} needs: pip install pyarrow") from error
    reader = pyarrow.RecordBatchReader.from_stream(table)
    _check_names(reader.schema.names)
    kinds = dict(zip(reader.schema.names, reader.schema.types, strict=True))
    for batch in reader:
        for row in batch.to_pylist():
            yield {name: _unpadded(row[name], kinds[name], json_is_text=True) for name in row}


def rows_of(records: Any) -> Iterable[Any]:
    """The rows of a table, since plain iteration gives some tables' columns or column names."""
    if _is(records, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = ", ".join(map(str, records))
        raise ArgumentError(f"choose one split of the {type(records).__name__}: {splits}")
    if isinstance(records, Mapping):
        raise TypeError(f"expected a list of records or a table, not a dict of {list(records)}")
    if _is(records, "datasets", "Dataset", "IterableDataset"):
        return _dataset_rows(records)
    if _is(records, "pandas", "DataFrame"):
        return _frame_rows(records)
    if _is(records, "pyarrow", "Array", "ChunkedArray"):
        return (_unpadded(item, records.type, json_is_text=True) for item in records.to_pylist())
    is_column = len(getattr(records, "shape", ())) == 1
    if hasattr(records, "__arrow_c_stream__") and not is_column:
        return _arrow_rows(records)
    given: Iterable[Any] = records
    return given


def _is_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _plain(value: Any) -> Any:
    """Converts a value that json.dumps does not know, much as reading it from Parquet would."""
    if _is_missing(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    raise TypeError(f"a value of type {type(value).__name__} cannot be part of a record")


def json_of(record: Mapping[str, Any]) -> bytes:
    """A cell that JSON cannot hold, such as an image, matters only if its column is read."""
    cells = []
    for name, cell in record.items():
        try:
            text = json.dumps(cell, default=_plain)
        except TypeError as error:
            if isinstance(cell, list | tuple | Mapping):
                raise TypeError(f"{name}: {error}") from None
            text = json.dumps({"type": type(cell).__name__})
        cells.append(f"{json.dumps(str(name))}:{text}")
    return f"{{{','.join(cells)}}}".encode()
