"""A predictive distribution on all rows, evaluated a chunk at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bayesuq._predictive.components import Components
from bayesuq._predictive.family import Family
from bayesuq._predictive.labels import LabelMixture, Labels, normalise
from bayesuq._predictive.numbers import NumberMixture
from bayesuq._predictive.rescaled import StretchedNumbers, TemperedLabels

Kind = Literal["continuous", "count", "categorical"]
# A mixture with at most this many components by rows keeps them between calls.
_KEPT_ELEMENTS = 2**22


class Mixture(ABC):
    """What a `Predictive` holds. It has `kind`, `shape`, `num_draws` and `factor`.

    `factor` is the temperature of labels, or the scale of numbers.
    """

    @abstractmethod
    def chunks(self) -> Iterator[tuple[Any, slice]]:
        """Each chunk of rows' mixture, whose methods are named as `Predictive`'s, and its rows."""

    def collect(self, function: Callable[[Any, slice], np.ndarray], axis: int = 0) -> np.ndarray:
        return np.concatenate([function(*pair) for pair in self.chunks()], axis=axis)

    @cached_property
    def log_probs(self) -> np.ndarray:
        return self.collect(lambda chunk, _: chunk.log_probs)

    @cached_property
    def limits(self) -> np.ndarray:
        return self.collect(lambda chunk, _: chunk.limits(), axis=1)

    @cached_property
    def summary(self) -> dict[str, np.ndarray]:
        parts = [chunk.summary() for chunk, _ in self.chunks()]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True, eq=False)
class DrawMixture(Mixture):
    """The equal mixture over a fit's draws. `family` is None for labels."""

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


@dataclass(frozen=True, eq=False)
class WholeMixture(Mixture):
    """One chunk that holds all rows: a stack of models, or another library's predictions."""

    whole: Any
    kind: Kind
    shape: tuple[int, ...]
    num_draws: int = 1
    factor: float = 1.0

    def chunks(self) -> Iterator[tuple[Any, slice]]:
        rows = slice(0, self.shape[0])
        if self.factor == 1:
            yield self.whole, rows
        elif self.kind == "categorical":
            yield Labels(normalise(self.whole.log_probs / self.factor)), rows
        else:
            yield StretchedNumbers(self.whole, self.factor), rows
