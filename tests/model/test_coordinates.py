"""A method may work in other coordinates, and nothing downstream knows."""

from dataclasses import dataclass, replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._methods.problem import as_problem, bound_model
from bayesuq._model.coordinates import Coordinates
from bayesuq._model.evaluation import in_model_coordinates


@dataclass(frozen=True)
class ShiftedAndScaled(Coordinates):
    shift: float
    scale: float

    def to_model(self, model, position, key, data):
        return self.shift + self.scale * position, 0.0

    def sites(self, model, position, data):
        return super().sites(model, self.to_model(model, position, None, data)[0], data)


@dataclass(frozen=True, kw_only=True)
class MovedNUTS(bq.NUTS):
    def run(self, problem, key):
        bound = bound_model(problem)
        moved = replace(bound, coordinates=ShiftedAndScaled(bound.layout, 40.0, 0.01))
        answer = super().run(as_problem(moved), key)
        assert answer.positions.mean() < -3000
        return replace(answer, positions=in_model_coordinates(moved, answer.positions, key)[0])


def model(x, y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("slope", dist.Normal(0, 1)) * x, 1), obs=y)


@pytest.mark.long
def test_nuts_in_shifted_and_scaled_coordinates_matches_the_closed_form(tmp_path):
    x, y = np.array([1.0, 2, 3]), np.array([2.0, 3, 7])
    variance = 1 / (1 + x @ x)
    mean = variance * x @ y
    bq.fit(model, {"x": x, "y": y}, MovedNUTS()).save(tmp_path / "fit.nc")
    posterior = bq.load(tmp_path / "fit.nc", model)
    error = 4 * np.sqrt(variance / 1000)

    assert posterior.diagnostics.verdict == "ok"
    np.testing.assert_allclose(posterior.draws["slope"].mean(), mean, atol=error)
    np.testing.assert_allclose(posterior.draws["slope"].std(), np.sqrt(variance), atol=error)
    np.testing.assert_allclose(posterior.predict({"x": [2.0]}).mean, 2 * mean, atol=2 * error)
