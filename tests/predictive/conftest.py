import pytest

import bayesuq as bq
from tests.series.fixed import Fixed


@pytest.fixture(scope="session")
def predict():
    """The predictive of chosen unconstrained draws, with no inference to blur the comparison."""

    def build(model, train, positions, test=None, dtype="float64", **linearisation):
        posterior = bq.fit(model, train, Fixed(positions, **linearisation), dtype=dtype)
        return posterior.predict(train if test is None else test, units="new")

    return build
