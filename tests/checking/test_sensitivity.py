import arviz_stats
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from tests.checking.exact import Exact

X = np.tile([-1.0, 1.0], 20)
Y = 0.1 + 3 * X + np.random.default_rng(0).normal(size=40)


def line(x, widths, y=None):
    level = numpyro.sample("level", dist.Normal(0, widths[0]))
    slope = numpyro.sample("slope", dist.Normal(0, widths[1]))
    numpyro.sample("obs", dist.Normal(level + slope * x), obs=y)


def draw(rng, count, x, widths, y):
    precision = widths**-2 + np.array([len(x), x @ x])
    return rng.normal(np.array([y.sum(), x @ y]) / precision, precision**-0.5, (count, 2))


def fitted(widths):
    return bq.fit(line, {"x": X, "y": Y, "widths": np.array(widths)}, Exact(draw, 4000))


def test_wide_priors_are_not_flagged():
    assert not fitted([10.0, 10.0]).sensitivity()["flagged"].any()


def test_the_site_in_conflict_is_named():
    table = fitted([10.0, 0.5]).sensitivity()
    assert list(table["site"][table["flagged"]].items()) == [("slope", "slope")]
    assert "different ways" in table.loc["slope", "finding"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_figures_are_those_of_arviz():
    posterior = fitted([10.0, 0.5])
    table, tree = posterior.sensitivity(), posterior.to_arviz()
    for group in ("prior", "likelihood"):
        expected = arviz_stats.psense(tree, group=group)["slope"].item()
        assert table.loc["slope", group] == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
def test_the_prior_has_no_sensitivity_and_no_loo():
    prior = bq.fit(line, {"x": X, "y": Y, "widths": np.ones(2)}, "prior")
    for check in (prior.sensitivity, prior.loo):
        with pytest.raises(bq.UnsupportedModelError, match="draws from the prior"):
            check()
