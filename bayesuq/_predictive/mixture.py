"""The equal mixture over a fit's draws, on all rows, a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bayesuq._predictive.components import Components
from bayesuq._predictive.family import Family
from bayesuq._predictive.labels import LabelMixture
from bayesuq._predictive.numbers import NumberMixture
from bayesuq._predictive.rescaled import StretchedNumbers, TemperedLabels

Kind = Literal["continuous", "count", "categorical"]
# A mixture with at most this many components by rows keeps them between calls.
_KEPT_ELEMENTS = 2**22


@dataclass(frozen=True, eq=False)
class DrawMixture:
    """What a `Predictive` holds. `family` is None for labels.

    `factor` is the temperature of labels, or the scale of numbers.
    """

    components: Components
    family: Family | None
    factor: float = 1.0
    kept: dict[int, Any] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        if self.family is None:
            return "categorical"
        return "count" if self.family.discrete else "continuous"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.components.rows.num_rows, *self.components.rows.shape)

    @property
    def num_draws(self) -> int:
        return len(self.components.positions)

    def chunks(self) -> Iterator[tuple[Any, slice]]:
        """Each chunk of rows' mixture, whose methods are named as `Predictive`'s, and its rows."""
        components, family = self.components, self.family
        keeps = family is None or components.count * math.prod(self.shape) <= _KEPT_ELEMENTS
        for rows in components.chunks():
            chunk: Any = self.kept.get(rows.start) or (
                LabelMixture(components, rows)
                if family is None
                else NumberMixture(components, family, rows)
            )
            if keeps:
                self.kept[rows.start] = chunk
            rescale = TemperedLabels if family is None else StretchedNumbers
            yield chunk if self.factor == 1 else rescale(chunk, self.factor), rows

    def collect(self, function: Callable[[Any, slice], np.ndarray], axis: int = 0) -> np.ndarray:
        return np.concatenate([function(*pair) for pair in self.chunks()], axis=axis)

    @cached_property
    def log_probs(self) -> np.ndarray:
        return self.collect(lambda chunk, _: chunk.log_probs)

    @cached_property
    def limits(self) -> np.ndarray:
        return self.collect(lambda chunk, _: chunk.limits(), axis=1)
