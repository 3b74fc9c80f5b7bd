import numpy as np
import pytest
from scipy import stats

from bayesuq._diagnostics.outlying_mass import outlying_mass_check


@pytest.mark.parametrize("seed", range(5))
def test_a_thin_plateau_that_doubles_an_sd_is_found(seed):
    def log_density(points):
        plateau = stats.uniform.logpdf(points[:, 0], 5, 15) + np.log(0.02)
        first = np.logaddexp(stats.norm.logpdf(points[:, 0]) + np.log(0.98), plateau)
        return first + stats.norm.logpdf(points[:, 1])

    random = np.random.default_rng(seed)
    check = outlying_mass_check(random.normal(size=(4000, 2)), log_density, 10_000, str, random)
    assert not check.passed
    assert 0.01 < check.value < 0.022


@pytest.mark.parametrize("family", [stats.norm(), stats.t(3), stats.cauchy(), stats.loggamma(0.3)])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_exact_draws_pass_however_heavy_their_tails(family, size):
    random = np.random.default_rng(size)
    for _ in range(5):
        draws = family.rvs((2000, size), random_state=random)
        assert not outlying_mass_check(
            draws, lambda x: family.logpdf(x).sum(1), 10_000, str, random
        )
