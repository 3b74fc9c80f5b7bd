"""A panel whose time is not its first axis, such as (series, steps), as one whose time is."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._errors import BayesuqError
from bayesuq._model.arguments import Model, as_numbers, is_numbers, select
from bayesuq._model.bound import BoundModel, bind


@dataclass(frozen=True, eq=False)
class _TimeFirst:
    """Takes some arguments with time first, and moves it back to where the model has it."""

    __wrapped__: Model
    axes: dict[str, int]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        moved = {name: np.moveaxis(keywords[name], 0, axis) for name, axis in self.axes.items()}
        return self.__wrapped__(*args, **keywords | moved)


def along_time(bound: BoundModel, future: Any, steps: Any) -> tuple[BoundModel, Any]:
    """The model and the future's data, turned if only a later axis of the target is a series."""
    kind = rows_of(bound).kind
    # Without `steps`, independent rows are followed by more of them.
    if kind == "series" or (kind == "independent" and steps is None):
        return bound, future
    if (turned := bound.derived(_time_first)) is None:
        return bound, future
    given = select(bound.source.function, future)[0] if isinstance(future, dict) else {}
    axes: dict[str, int] = turned.source.function.axes  # type: ignore[attr-defined]
    moved = {
        name: np.moveaxis(as_numbers(value), axes[name], 0)
        for name, value in given.items()
        if np.ndim(value) > axes.get(name, np.inf)
    }
    return turned, {**future, **moved} if moved else future


def _time_first(bound: BoundModel) -> BoundModel | None:
    source, held = bound.source, bound.structure.observed_arguments(bound.structure.targets)
    arrays = {
        name: value
        for name, value in bound.arguments.values.items()
        if is_numbers(value) and "." not in name and name not in bound.arguments.static.positional
    }
    if source.weights is not None or not held & arrays.keys():
        return None
    shape = max((arrays[name].shape for name in sorted(held & arrays.keys())), key=len)
    for axis in range(1, len(shape)):
        # Others have time on the same axis, or where broadcasting would put it.
        axes = {
            name: each
            for name, value in arrays.items()
            for each in (axis + value.ndim - len(shape), axis)
            if 0 < each < value.ndim and value.shape[each] == shape[axis]
        }
        values = {name: np.moveaxis(arrays[name], each, 0) for name, each in axes.items()}
        function = _TimeFirst(source.function, axes)
        with suppress(BayesuqError):
            turned = bind(
                replace(source, function=function, values={**source.values, **values}, rows=None)
            )
            if rows_of(turned).kind == "series":
                return turned
    return None
