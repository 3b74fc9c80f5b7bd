"""A posterior of one chosen draw, with no inference to blur a comparison."""

from dataclasses import dataclass

import numpy as np

from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.source import read_source
from bayesuq._predictive.predictive import predictive_of
from bayesuq._queries.new_data import observed, read_future_rows, read_new_rows
from bayesuq._seeds import derive_key


@dataclass
class Fixed:
    bound: BoundModel
    positions: np.ndarray

    def forecast(self, future=None, steps=None):
        rows = read_future_rows(self.bound, future, steps)
        return predictive_of(self.bound, rows, self.positions, key=derive_key(0))

    def predict(self, data=None):
        rows = read_new_rows(self.bound, data)
        return predictive_of(self.bound, rows, self.positions, key=derive_key(0))

    def observed(self, data):
        return observed(self.bound, data)


def fixed(model, data, rows=None, **unconstrained):
    """Sites that are not named are at zero."""
    bound = bind(read_source(model, data, rows=rows))
    position = np.zeros(bound.size)
    for name, value in unconstrained.items():
        position[bound.layout[name].start : bound.layout[name].stop] = np.ravel(value)
    return Fixed(bound, position[None])
