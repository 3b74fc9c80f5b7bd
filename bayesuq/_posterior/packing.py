"""Named values as a data set of arrays and a JSON record, and back."""

import datetime
import decimal
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas
import xarray

from bayesuq._model.arguments import is_numbers
from bayesuq._model.source import is_text
from bayesuq._posterior.arviz import as_dataset, variable_names

# How each kind of object is written, and read again. A subclass comes before its base.
_OBJECTS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "timestamp": (pandas.Timestamp, pandas.Timestamp.isoformat, pandas.Timestamp),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "duration": (pandas.Timedelta, str, pandas.Timedelta),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "complex": (complex, str, complex),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "list": (list, lambda items: pack_items(items), lambda items: unpack_items(items)),
    "tuple": (tuple, lambda items: pack_items(items), lambda items: tuple(unpack_items(items))),
    "dict": (dict, lambda each: pack_items(each.items()), lambda pairs: dict(unpack_items(pairs))),
    "array": (
        np.ndarray,
        lambda array: pack_items([array.tolist()]),
        lambda one: np.array(*unpack_items(one)),
    ),
    # Only a pickle could keep the rest. Their text does for a column that the model never reads.
    "other": (object, str, str),
}


def pack_items(items: Iterable[Any]) -> list[Any]:
    """The cells of a table's column, as JSON can hold them."""

    def packed(item: Any) -> Any:
        item = item.item() if isinstance(item, np.generic) else item
        if isinstance(item, int | float | str | None):
            return item
        name = next(name for name, (kind, _, _) in _OBJECTS.items() if isinstance(item, kind))
        return [name, _OBJECTS[name][1](item)]

    return [packed(item) for item in items]


def unpack_items(items: Iterable[Any]) -> list[Any]:
    return [_OBJECTS[item[0]][2](item[1]) if isinstance(item, list) else item for item in items]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, bool | int | float | str)


def pack(values: Mapping[str, Any]) -> tuple[xarray.Dataset, dict[str, Any]]:
    """Arrays as variables, and a record of each value: its variable, itself, or that it is code."""
    arrays = {
        name: value for name, value in values.items() if is_numbers(value) or _is_bytes(value)
    }
    safe = variable_names(arrays)

    def entry(name: str, value: Any) -> dict[str, Any]:
        value = value.item() if isinstance(value, np.generic) else value
        if is_text(value) and not _is_plain(value):
            return {"value": np.asarray(value, str).tolist(), "tuple": False, "array": True}
        if name in arrays:
            return {"variable": safe[name]}
        return {"value": value, "tuple": isinstance(value, tuple)} if _is_plain(value) else {}

    return as_dataset(arrays), {name: entry(name, value) for name, value in values.items()}


def _is_bytes(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "u"


def unpack(tree: xarray.DataTree, group: str, record: Mapping[str, Any]) -> dict[str, Any]:
    def value(entry: Mapping[str, Any]) -> Any:
        if "variable" in entry:
            return tree[group][entry["variable"]].values
        if entry.get("array"):
            return np.array(entry["value"])
        return tuple(entry["value"]) if entry["tuple"] else entry["value"]

    return {name: value(entry) for name, entry in record.items() if entry}
