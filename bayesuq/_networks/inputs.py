"""A network's input: an array, or a dict of arrays with the same rows."""

from typing import Any

import jax

from bayesuq._errors import DataError
from bayesuq._model.arguments import as_numbers, is_numbers


def as_inputs(x: Any) -> Any:
    """As NumPy arrays, each (rows, ...)."""
    x = {name: as_numbers(part) for name, part in x.items()} if type(x) is dict else as_numbers(x)
    parts = list(x.values()) if type(x) is dict else [x]
    if not (parts and all(is_numbers(part) and part.ndim and len(part) for part in parts)):
        raise DataError(
            "Network needs the data as {'x': (rows, ...), 'y': (rows,)}, in numbers. x may also "
            "be a dict of such arrays."
        )
    if len({len(part) for part in parts}) > 1:
        lengths = {name: len(part) for name, part in x.items()}
        raise DataError(f"The arrays in x must have the same rows; their lengths are {lengths}.")
    return x


def count_rows(x: Any) -> int:
    return len(jax.tree.leaves(x)[0])


def rows_at(x: Any, rows: Any) -> Any:
    return jax.tree.map(lambda part: part[rows], x)
