import numpy as np
import pytest

from bayesuq._predictive.predictive import predictive_of
from bayesuq._queries.new_data import read_new_rows
from bayesuq._seeds import derive_key
from tests.binding import bind_model


@pytest.fixture(scope="session")
def predict():
    """The predictive of chosen unconstrained draws, with no inference to blur the comparison."""

    def build(model, train, positions, test=None, dtype="float64", **linearisation):
        problem = bind_model(model, train, dtype=dtype)
        rows = read_new_rows(problem, train if test is None else test)
        positions = np.reshape(positions, (-1, problem.size))
        return predictive_of(problem, rows, positions, key=derive_key(0), **linearisation)

    return build
