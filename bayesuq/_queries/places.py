"""Where a model puts each element of its target's argument, if it splits or reshapes that."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.untraced import marked_places, markers, outcomes_in, with_outcomes
from bayesuq._jaxpr.elements import DATA, follow_elements, tracked
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._queries.window import Window


def every_row(bound: BoundModel, window: Window) -> np.ndarray:
    """What `Window.wanted` must be for all the rows that the target has in this window."""
    rows = rows_of(bound)
    if rows.is_rearranged:
        return _places(bound, window)
    length = len(window.arguments.values[rows.arguments.arrays[0]])
    return np.arange(length - rows.size + bound.structure.sites[rows.target].shape[0])


def _places(bound: BoundModel, window: Window) -> np.ndarray:
    name = _argument(bound, window)
    shape = outcomes_in(bound, window.target, window.arguments).shape
    is_traced, marks = name in window.arguments.arrays, markers(shape)
    marked = (
        window.arguments
        if is_traced
        else with_outcomes(bound, window.target, window.arguments, marks)
    )
    inputs = (
        np.zeros(bound.size, bound.dtype),
        Window(window.targets, marked, latents=window.latents),
    )
    found = bound.astype("float64").compile(_sources, *inputs, quick=True, name=name).numpy(*inputs)
    places = np.full((len(found), marks.size), -1)
    for own, sources in zip(places, found, strict=True):
        sources = (
            sources.ravel().astype(int) if is_traced else marked_places(sources.ravel(), marks)
        )
        if sources.min(initial=0) < 0 or len(np.unique(sources)) < len(sources):
            raise _UNTOLD.refusal(f"Cannot tell the rows of {window.target!r} apart, since")
        own[sources] = np.arange(len(sources))
    if (places >= 0).sum(axis=0).max() > 1:
        raise _UNTOLD.refusal(f"Cannot tell the rows of {window.target!r} apart, since")
    return np.moveaxis(places.reshape(-1, *shape), 0, 1)


_UNTOLD = Finding(
    "rows",
    "its values are not its argument's elements, each once",
    remedy="Reshape or summarise the data outside the model, and pass one entry per row",
)


def _argument(bound: BoundModel, window: Window) -> str:
    held = bound.structure.observed_arguments(window.targets)
    numbers = [n for n in sorted(held) if n in window.arguments.arrays] or sorted(held)
    if len(numbers) != 1:
        raise _UNTOLD.refusal(f"Cannot tell the rows of {window.target!r} apart, since")
    return numbers[0]


def _sources(bound: BoundModel, position: Any, window: Window, *, name: str) -> list[Any]:
    """For each target, the flat index in the argument of each element; or, if untraced, itself."""

    def values(arguments: Arguments) -> list[Any]:
        sites = Window(window.targets, arguments, latents=window.latents).sites(bound, position)
        return [jnp.asarray(sites[target].value) for target in window.targets]

    if name not in window.arguments.arrays:
        return values(window.arguments)
    array = window.arguments.arrays[name]
    spans = follow_elements(
        lambda array: values(window.arguments.updated({name: array})),
        tracked(array, [np.arange(array.size).reshape(array.shape)], DATA),
    )
    return [jnp.where(span[0] + span[1] == 0, span[1], -1) for span in spans]
