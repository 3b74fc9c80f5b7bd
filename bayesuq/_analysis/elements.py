"""Which elements of its latents and arguments each of a model's terms reads."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesuq._jaxpr.elements import DATA, FREE, follow_elements, tracked
from bayesuq._jaxpr.origins import Origin
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with

# The latents and arguments that share one numbering, each along an axis. With none, every element
# has its own number; time runs fastest in a latent of `scan`.
Numbering = tuple[tuple[Origin, int | None], ...]


class Reach(NamedTuple):
    """The least and the greatest number that each element reads; `inf` and `-inf` if none."""

    least: np.ndarray
    greatest: np.ndarray

    @property
    def width(self) -> float:
        """How far apart the numbers in any one element are."""
        return float((self.greatest - self.least).max(initial=0))

    @property
    def is_read(self) -> bool:
        return bool(np.isfinite(self.greatest).any())

    def by_row(self) -> "Reach":
        """Of all the elements in each entry of the first axis."""
        least, greatest = (each.reshape(len(each), -1) for each in self)
        return Reach(least.min(axis=1), greatest.max(axis=1))


def reaches(
    bound: BoundModel,
    numberings: Sequence[Numbering],
    sites: Collection[str],
    part: str = "log_prob",
    *,
    arguments: Arguments | None = None,
    for_any_data: bool = False,
) -> list[dict[str, Reach]]:
    """For each numbering, the reach of these sites' `log_prob` or `value`, in its shape.

    An index in the data picks what it picks now, unless the answer must hold `for_any_data`.
    """
    inputs = np.zeros(bound.structure.size, bound.dtype), arguments or bound.arguments
    settings = {"numberings": tuple(numberings), "sites": tuple(sites), "part": part}
    freedom = FREE if for_any_data else DATA
    spans = bound.compile(_spans, *inputs, quick=True, freedom=freedom, **settings).numpy(*inputs)
    return [
        {name: Reach(-span[2 * index], span[2 * index + 1]) for name, span in spans.items()}
        for index in range(len(numberings))
    ]


def _spans(
    bound: BoundModel,
    position: Any,
    arguments: Arguments,
    *,
    numberings: tuple[Numbering, ...],
    sites: tuple[str, ...],
    part: str,
    freedom: float,
) -> dict[str, Any]:
    def numbered(array: Any, origin: Origin, freedom: float) -> Any:
        is_scanned = origin.kind == "latent" and bound.structure.sites[origin.name].scanned
        numbers = [
            _numbers(array.shape, axes[origin], is_scanned) if origin in axes else None
            for axes in map(dict, numberings)
        ]
        return tracked(array, numbers, freedom)

    def parts(blocks: dict[str, Any], traced: Arguments) -> dict[str, Any]:
        found = sites_with(bound.source.function, blocks, traced)
        return {name: getattr(found[name], part) for name in sites}

    layout = bound.structure.layout
    blocks = {n: numbered(b.read(position), Origin("latent", n), FREE) for n, b in layout.items()}
    arrays = {n: numbered(a, Origin("argument", n), freedom) for n, a in arguments.arrays.items()}
    rest = replace(arguments, arrays={})
    rest = jax.tree.map(lambda array: numbered(array, Origin("buffer"), freedom), rest)
    return follow_elements(parts, blocks, replace(rest, arrays=arrays))


def _numbers(shape: tuple[int, ...], axis: int | None, is_scanned: bool) -> np.ndarray:
    if axis is None:
        return np.arange(np.prod(shape, dtype=int)).reshape(shape, order="F" if is_scanned else "C")
    return np.indices(shape, sparse=True)[axis]
