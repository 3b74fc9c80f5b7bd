"""Named values as a data set of arrays and a JSON record, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray

from bayesuq._model.arguments import is_numbers
from bayesuq._model.source import is_text
from bayesuq._posterior.arviz import as_dataset, variable_names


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
