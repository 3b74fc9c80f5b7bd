"""Being taken for a network chooses defaults, `network=` overrides it, and no check is excused."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from tests.modes.multimodal import NOISE, T
from tests.modes.toys import known_noise, known_noise_data
from tests.posterior.test_networks import DATA, saturating

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

SIGNS = saturating(jnp.matmul)


def hinges(t, y=None):
    knots = numpyro.sample("knots", dist.Uniform(0, 10).expand([3]))
    slopes = numpyro.sample("slopes", dist.Normal(0, 3).expand([3]))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("obs", dist.Normal(jnp.maximum(t[:, None] - knots, 0) @ slopes, noise), obs=y)


def test_network_false_brings_back_the_ordinary_defaults_and_checks():
    posterior = bq.fit(SIGNS, DATA, "laplace", network=False)
    assert posterior.info["curvature"] == "hessian"
    assert not any("network" in note for note in posterior.diagnostics.notes)
    assert posterior.diagnostics.verdict == "bad"


@pytest.mark.slow
def test_network_true_chooses_its_defaults_and_says_so():
    posterior = bq.fit(known_noise, known_noise_data(), "laplace", network=True)
    assert posterior.info["curvature"] == "gauss_newton"
    assert any("network, as asked" in note for note in posterior.diagnostics.notes)
    assert posterior.diagnostics.verdict == "unchecked"


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, False])
@pytest.mark.parametrize("method", ["nuts", "pathfinder", "auto"])
def test_knots_that_can_change_places_are_right_or_not_ok(method, network):
    y = np.maximum(T[:, None] / 10 - [2, 5, 8], 0) @ [2, -4, 3] + NOISE / 10
    posterior = bq.fit(hinges, {"t": T / 10, "y": y}, method, network=network)
    means = posterior.draws["knots"].mean(axis=0)
    assert posterior.diagnostics.verdict != "ok" or np.abs(means - 5).max() < 1.2
