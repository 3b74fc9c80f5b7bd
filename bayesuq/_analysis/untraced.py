"""What a model does with a target that it reads by NumPy or pandas, and so holds as constants."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.row_traces import RowArguments
from bayesuq._families.wrappers import unwrap
from bayesuq._jaxpr.graph import trace
from bayesuq._model.arguments import Arguments, is_frame
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_at
from bayesuq._model.row_tables import observed_columns
from bayesuq._model.sites import log_joint
from bayesuq._runtime.code_hash import as_numpy
from bayesuq._runtime.programs import tracing


def _holder(bound: BoundModel, target: str) -> str:
    """Of the arguments that the target is computed from, one may only choose its rows."""
    held = bound.structure.observed_arguments([target])
    return min(held & bound.arguments.arrays.keys() or held)


def outcomes_in(bound: BoundModel, target: str, arguments: Arguments) -> np.ndarray:
    """The array that the target is computed from: its argument, or its columns of a table."""
    name = _holder(bound, target)
    if not is_frame(value := arguments.values[name]):
        return np.asarray(value)
    columns = observed_columns(bound.structure, target, name, value)
    return value[columns[0] if len(columns) == 1 else columns].to_numpy()


def with_outcomes(
    bound: BoundModel, target: str, arguments: Arguments, outcomes: np.ndarray
) -> Arguments:
    """The arguments with another array in the place of `outcomes_in`."""
    name = _holder(bound, target)
    if not is_frame(value := arguments.values[name]):
        return arguments.updated({name: outcomes})
    table, columns = value.copy(), observed_columns(bound.structure, target, name, value)
    for column, values in zip(columns, outcomes.reshape(len(table), -1).T, strict=True):
        table[column] = values
    return arguments.updated({name: table})


def markers(shape: tuple[int, ...]) -> np.ndarray:
    """Whole numbers that data are unlikely to hold, by which to recognise each element."""
    return 3_141_593.0 + 2 * np.arange(np.prod(shape, dtype=int)).reshape(shape)


def marked_places(values: Any, marks: np.ndarray) -> np.ndarray:
    """For each of `values`, its index among the rising or falling `marks`; or -1."""
    order = np.argsort(marks.ravel())
    ordered = marks.ravel()[order]
    nearest = np.searchsorted((ordered[1:] + ordered[:-1]) / 2, values)
    return np.where(np.isclose(ordered[nearest], values, 1e-12, 0), order[nearest], -1)


def reads_past_untraced(bound: BoundModel, target: str, rows: RowArguments) -> bool:
    """Whether reordering the outcomes changes a constant behind their own distribution."""
    held = bound.structure.observed_arguments([target])
    if len(held) != 1 or not held <= set(rows.arrays) - set(bound.arguments.arrays):
        return False

    def parameters(arguments: Arguments) -> Any:
        position = jnp.zeros(bound.structure.size)
        site = sites_at(bound.source.function, bound.structure.layout, position, arguments)[target]
        value = site.bounded_value[0] if not site.scanned else site.value
        distribution = site.outcome[0] if not site.scanned else unwrap(site.distribution)[0]
        return distribution.log_prob(jnp.zeros(jnp.shape(value), jnp.result_type(value)))

    rolled = np.roll(outcomes_in(bound, target, bound.arguments), 1, axis=0)
    before, after = (
        _constants(bound, parameters, arguments)
        for arguments in (bound.arguments, with_outcomes(bound, target, bound.arguments, rolled))
    )
    return len(before) == len(after) and any(
        old.shape == new.shape and not np.allclose(old, new, equal_nan=True)
        for old, new in zip(before, after, strict=True)
    )


def scalar_constants(bound: BoundModel) -> list[float]:
    """The single numbers in the model's code and settings, such as a limit or a placeholder."""

    def density(arguments: Arguments) -> Any:
        position = jnp.zeros(bound.structure.size)
        return log_joint(
            sites_at(bound.source.function, bound.structure.layout, position, arguments)
        )

    held = [*_constants(bound, density, bound.arguments), *bound.arguments.arrays.values()]
    found = {abs(float(each.item())) for each in held if each.size == 1 and each.dtype.kind in "if"}
    return sorted({sign * each for each in found for sign in (1, -1) if np.isfinite(each)})


def _constants(bound: BoundModel, function: Callable[..., Any], arguments: Arguments) -> list[Any]:
    with tracing(bound.dtype):
        return [as_numpy(value.constant) for value in trace(function, arguments)[0].constants()]
