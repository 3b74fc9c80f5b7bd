"""New groups, whose entries are appended to an array, must not move the fitted ones."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq

LEVEL, GROUP = np.array([1.0, 0, -1]), np.arange(12) % 3
TRAIN = {"group": GROUP, "level": LEVEL, "y": LEVEL[GROUP]}
NEW = {"group": [0, 3], "level": [*LEVEL, 8.0]}


def in_the_mean(prepare):
    def model(group, level, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        numpyro.sample("obs", dist.Normal(slope * prepare(level)[group], 0.1), obs=y)

    return model


def in_a_prior(prepare):
    def model(group, level, y=None):
        effect = numpyro.sample("effect", dist.Normal(prepare(level), 0.1))
        numpyro.sample("obs", dist.Normal(effect[group], 0.1), obs=y)

    return model


@pytest.mark.long
@pytest.mark.parametrize("form", [in_the_mean, pytest.param(in_a_prior, marks=pytest.mark.slow)])
def test_a_statistic_over_the_groups_is_refused_and_the_remedy_works(form):
    with pytest.raises(bq.UnsupportedModelError, match="appended to 'level'"):
        bq.fit(form(lambda level: level - level.mean()), TRAIN, "map").predict(NEW)
    predictive = bq.fit(form(lambda level: level), TRAIN, "map").predict(NEW)
    np.testing.assert_allclose(predictive.mean, [1, 8], atol=0.02)
