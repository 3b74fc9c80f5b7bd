"""DataFrames that a model reads by column, as arrays and JSON, and back."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bayesuq._model.arguments import is_frame
from bayesuq._posterior.packing import pack_items, unpack_items


def split_tables(values: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays in the tables among `values`, and a record of each table."""
    arrays: dict[str, np.ndarray] = {}
    record = {}
    for name, table in values.items():
        if is_frame(table):
            record[name] = {
                "index": _split_index(table.index, arrays),
                "labels": _split_index(table.columns, arrays),
                "columns": [_split(column, arrays) for _, column in table.items()],
            }
    return arrays, record


def joined_tables(arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> dict[str, Any]:
    """The tables that `split_tables` took apart."""
    import pandas as pd

    return {
        name: pd.DataFrame(dict(enumerate(_joined(each, arrays) for each in entry["columns"])))
        .set_axis(_joined_index(entry["index"], arrays))
        .set_axis(_joined_index(entry["labels"], arrays), axis=1)
        for name, entry in record.items()
    }


def _split_index(index: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    return {"names": pack_items(index.names), "levels": [_split(level, arrays) for level in levels]}


def _joined_index(entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Any:
    import pandas as pd

    levels = [_joined(level, arrays) for level in entry["levels"]]
    names = unpack_items(entry["names"])
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0]).rename(names[0])


def _split(column: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    import pandas as pd

    def kept(array: np.ndarray) -> str:
        arrays[name := f"array_{len(arrays)}"] = array
        return name

    dtype, items = column.dtype, column.array
    if isinstance(dtype, pd.CategoricalDtype):
        labels = _split(dtype.categories, arrays)
        return {"codes": kept(items.codes), "categories": labels, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.IntervalDtype):
        ends = [_split(end, arrays) for end in (items.left, items.right)]
        return {"ends": ends, "closed": dtype.closed}
    if isinstance(dtype, pd.PeriodDtype | pd.DatetimeTZDtype) and _named_dtype(str(dtype)) == dtype:
        return {"dtype": str(dtype), "ticks": kept(items.asi8)}
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return {"dtype": str(dtype), "ticks": kept(items.asi8)}
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return {"dtype": str(dtype), "numbers": kept(column.to_numpy())}
    present = [None if gap else item for item, gap in zip(items, pd.isna(items), strict=True)]
    return {"dtype": str(dtype), "items": pack_items(present)}


def _joined(entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Any:
    import pandas as pd

    if "codes" in entry:
        labels = pd.Index(_joined(entry["categories"], arrays))
        return pd.Series(
            pd.Categorical.from_codes(arrays[entry["codes"]], labels, entry["ordered"])
        )
    if "ends" in entry:
        left, right = (_joined(end, arrays) for end in entry["ends"])
        return pd.Series(pd.arrays.IntervalArray.from_arrays(left, right, entry["closed"]))
    # Only pandas 3 has a type of text named "str"; before it, the name turns gaps into words.
    dtype = _named_dtype(entry["dtype"])
    dtype = object if dtype == np.dtype(str) else dtype
    if "items" in entry:
        return pd.Series(unpack_items(entry["items"]), dtype=dtype)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.Series(pd.arrays.PeriodArray(arrays[entry["ticks"]], dtype=dtype))
    if isinstance(dtype, pd.DatetimeTZDtype):
        moments = pd.Series(arrays[entry["ticks"]].view(f"datetime64[{dtype.unit}]"))
        return moments.dt.tz_localize("UTC").dt.tz_convert(dtype.tz)
    if "ticks" in entry:
        return pd.Series(arrays[entry["ticks"]].view(dtype))
    return pd.Series(arrays[entry["numbers"]], dtype=dtype)


def _named_dtype(name: str) -> Any:
    """The type of this name, or `object` where there is none, as for some time zones."""
    import pandas as pd

    with suppress(TypeError, NotImplementedError):
        return pd.api.types.pandas_dtype(name)
    return np.dtype(object)
