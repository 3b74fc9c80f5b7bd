import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import expit

import bayesuq as bq
from tests.checking.exact import Exact, counts, draw_counts, draw_regression, regression

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

N = 200
X = np.random.default_rng(0).normal(size=N)
GROUP = np.arange(N) % 5


def check_line(noise, **settings):
    data = {"x": X, "y": 1 + 5 * X + noise}
    return bq.fit(regression, data, Exact(draw_regression)).check_predictions(**settings)


def check_counts(y):
    return bq.fit(counts, {"y": y}, Exact(draw_counts)).check_predictions()


@pytest.mark.parametrize(
    ("statistic", "noise", "remedy"),
    [
        ("skew", lambda rng: rng.exponential(size=N), "right"),
        ("curvature", lambda rng: 0.5 * X**2 + rng.normal(size=N), "curved"),
        ("unequal_spread", lambda rng: np.exp(0.6 * X) * rng.normal(size=N), "noise"),
        ("autocorrelation", lambda rng: np.convolve(rng.normal(size=N), [1, 1], "same"), "lag"),
        ("loo_pit", lambda rng: rng.choice([-3, 3], N) + 0.3 * rng.normal(size=N), "likelihood"),
        ("mean_by_group", lambda rng: 0.5 * GROUP + rng.normal(size=N), "effect"),
        ("spread_by_group", lambda rng: (1 + GROUP) * rng.normal(size=N), "its own noise"),
    ],
)
@pytest.mark.slow
def test_each_misfit_of_a_line_is_named(statistic, noise, remedy):
    row = check_line(noise(np.random.default_rng(1)), groups=GROUP).loc[statistic]
    assert row["flagged"]
    assert remedy in row["finding"]


def test_normal_is_flagged_on_heavy_tails():
    row = check_line(np.random.default_rng(1).standard_t(2.5, N)).loc["tails"]
    assert row["flagged"]
    assert "StudentT" in row["finding"]


def test_an_outlier_is_named_by_its_row():
    table = check_line(np.sin(np.arange(N)) + 60 * (np.arange(N) == 7))
    assert "Check row 7," in table.loc["maximum", "finding"]
    assert ("loo_pit" in table.index) != bool(table.attrs["notes"])


def test_poisson_is_flagged_on_overdispersed_counts():
    y = np.random.default_rng(1).negative_binomial(2, 0.4, N)
    table = check_counts(y)
    assert table.loc[["dispersion", "zeros"], "flagged"].all()
    assert table.loc["zeros", "observed"] == pytest.approx(np.mean(y == 0))
    assert table.loc["dispersion", "expected"] == pytest.approx(1, abs=0.02)
    assert "NegativeBinomial2" in table.loc["dispersion", "finding"]


@pytest.mark.slow
def test_right_models_are_seldom_flagged():
    rng = np.random.default_rng(2)
    tables = [check_line(rng.normal(size=N), groups=GROUP) for _ in range(40)]
    tables += [check_counts(rng.poisson(3, N)) for _ in range(40)]
    assert np.mean([table["flagged"].any() for table in tables]) < 0.1


def labels(x, y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 3).expand([2, 3]))
    numpyro.sample("obs", dist.Categorical(logits=weights[0] + x[:, None] * weights[1]), obs=y)


def times(over, y=None):
    rate = numpyro.sample("rate", dist.Gamma(1, 1))
    numpyro.sample("obs", dist.RightCensoredDistribution(dist.Exponential(rate), over), obs=y)


@pytest.mark.slow
def test_classes_and_censored_rows_are_checked():
    rng = np.random.default_rng(3)
    for logits, is_wrong in ((X, False), (X + 2 * X**2 - 2, True)):
        y = np.where(rng.random(N) < 0.2, 2, rng.random(N) < expit(logits))
        table = bq.fit(labels, {"x": X, "y": y}, "laplace").check_predictions()
        assert table["flagged"].any() == is_wrong
    for true, is_wrong in ((rng.exponential(size=N), False), (rng.weibull(4, N), True)):
        data = {"y": true.clip(max=1), "over": true > 1}
        assert bq.fit(times, data, "laplace").check_predictions()["flagged"].any() == is_wrong


@pytest.mark.slow
def test_a_likelihood_without_moments_is_checked():
    def model(x, y=None):
        line = dist.Normal(numpyro.sample("slope", dist.Normal(0, 10)) * x)
        which = dist.Categorical(np.array([0.9, 0.1]))
        numpyro.sample("obs", dist.MixtureGeneral(which, [line, dist.Normal(0, 9)]), obs=y)

    table = bq.fit(model, {"x": X, "y": 5 * X + np.sin(np.arange(N))}, "map").check_predictions()
    assert table.loc["spread", "observed"] == pytest.approx(np.std(5 * X + np.sin(np.arange(N))))
    assert "100 draws" in table.attrs["notes"][0]


@pytest.mark.slow
def test_groups_must_have_a_label_per_row():
    with pytest.raises(bq.DataError, match="each of 200 rows"):
        check_line(np.sin(X), groups=[1, 2])
