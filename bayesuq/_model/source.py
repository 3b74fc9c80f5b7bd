"""What the user gave, and the form in which compiled code receives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from bayesuq._errors import DataError
from bayesuq._model.arguments import Arguments, Model, is_frame, require_complete, select
from bayesuq._model.indexes import Dates, is_indexed, read_dates, require_index_of
from bayesuq._model.layers import Mode
from bayesuq._runtime.programs import Shared


@dataclass(frozen=True, eq=False)
class Source:
    """A model, its data and the settings of `fit` that shape them: all that is pickled or saved.

    Attributes:
        function: The user's model.
        values: Its arguments. An entry of a dict argument is named `argument.key`.
        columns: The column names of each argument that was a table.
        target: The observed site that the user chose, if any.
        rows: The per-row arguments that the user named, if any.
        weights: (rows,) multipliers of each row's log likelihood.
        dtype: The name of the precision; `None` until `bind` has chosen one.
        network: Whether the user says that the model is a network; `None` leaves it to a guess.
        ignored: The entries of the data that the model does not take, for messages.
        coords: The labels that the user gave to each plate's members.
        categories: The labels of each argument that now holds their numbers in this list.
        placeholders: The arguments that stand in for a target that was not given.
        mode: How dropout and normalisation layers predict, once a method has trained with them.
        dates: What the data's dates, if it had any, say of the rows' order.
        index: The pandas index of the data's longest column, if any; files do not hold it.
        weighs_factors: Whether weights reach the rows' factors; a saved fit says if they did not.
        carried: The tags of the values without a prior that have a place in the position.
        unused: The data's other columns, to group and weight by. No file or pickle holds them.
        buffers: A ready model's own data as a file held it, in place of what the model holds now.
    """

    function: Model
    values: Mapping[str, Any]
    columns: Mapping[str, list[Any]] = field(default_factory=dict)
    target: str | None = None
    rows: tuple[str, ...] | None = None
    weights: Any = None
    dtype: str | None = None
    network: bool | None = None
    dates: Dates | None = None
    weighs_factors: bool = True
    ignored: tuple[str, ...] = ()
    coords: Mapping[str, list[Any]] = field(default_factory=dict)
    categories: Mapping[str, list[Any]] = field(default_factory=dict)
    placeholders: tuple[str, ...] = ()
    mode: Mode = None
    carried: tuple[str, ...] = ()
    buffers: Any = None
    index: Any = None
    unused: Mapping[str, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"unused": {}}


def read_source(
    model: Model,
    data: Any = None,
    *,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    network: bool | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Source:
    """The arguments of `fit`, checked as far as they can be without running the model."""
    if dtype is not None:
        dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        if dtype not in ("float64", "float32"):
            raise DataError(f"dtype must be 'float64' or 'float32'; got {dtype!r}.")
    if not isinstance(network, bool | None):
        raise DataError(f"network must be True, False or None; got {network!r}.")
    values, ignored = select(model, data)
    require_complete(model, values, ignored)
    if isinstance(weights, str):
        if data is None or weights not in data:
            raise DataError(f"weights= names {weights!r}, which is not in the data.")
        weights = data[weights]
    require_index_of(data, "weights", weights)
    return Source(
        model,
        values,
        columns={name: list(value.columns) for name, value in values.items() if is_frame(value)},
        target=target,
        rows=None if rows is None else (rows,) if isinstance(rows, str) else tuple(rows),
        weights=weights,
        dtype=dtype,
        network=network,
        ignored=tuple(ignored),
        unused={name: data[name].copy() for name in ignored if _is_column(data, name)},
        dates=read_dates(data),
        index=max((v.index for v in values.values() if is_indexed(v)), key=len, default=None),
        coords={} if coords is None else _read_coords(coords),
    )


def _is_column(data: Any, name: str) -> bool:
    value = data.get(name)
    return isinstance(value, list) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "copy"))


def _read_coords(coords: Any) -> dict[str, list[Any]]:
    """Labels as plain numbers or text, which a file can hold."""
    if not isinstance(coords, Mapping):
        raise DataError(f"coords must be a dict of labels by plate; got a {type(coords).__name__}.")
    found = {}
    for plate, given in coords.items():
        labels = list(given) if np.ndim(given) == 1 else []
        labels = [item.item() if isinstance(item, np.number) else item for item in labels]
        if not all(isinstance(label, int | float) for label in labels):
            labels = [str(label) for label in labels]
        if not labels or len(set(labels)) < len(labels):
            raise DataError(f"coords= must give {plate!r} a list of labels that all differ.")
        found[plate] = labels
    return found


def is_text(value: Any) -> bool:
    """Whether it is a list, array or column of strings, some of which may be missing."""
    if not (isinstance(value, list | tuple) or hasattr(value, "dtype")) or isinstance(value, str):
        return False
    if getattr(getattr(value, "dtype", None), "kind", "O") not in "OUT":
        return False
    items = value if isinstance(value, list | tuple) else np.asarray(value, object).flat
    return any(isinstance(item, str) for item in items)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Batch(Shared):
    """A model's arguments and its rows' weights, as a pytree to pass to compiled code.

    `states` holds what the model's rewrites have learnt or summed, one of each type.
    """

    arguments: Arguments
    weights: Any = None
    states: tuple[Any, ...] = ()

    def state(self, kind: type) -> Any:
        """The state of this type, or `None`."""
        return next((state for state in self.states if type(state) is kind), None)

    def reweighted(self, weights: Any) -> Self:
        """Multiply each row's weight by `weights`, (rows,)."""
        return replace(self, weights=weights if self.weights is None else self.weights * weights)

    def unweighted(self) -> Self:
        return replace(self, weights=None)

    def call(self, function: Model) -> Any:
        """Call a guide with the model's arguments."""
        return self.arguments.call(function)
