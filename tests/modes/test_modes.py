import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.optimize import root
from scipy.special import expit
from sklearn.linear_model import Lasso

import bayesuq as bq
from bayesuq._methods.optimising.modes import NEWTON_LIMIT, minimise, search
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._seeds import derive_key
from tests.binding import bind_model
from tests.modes import toys


def test_map_leaves_out_the_jacobian_and_the_mode_keeps_it():
    posterior = bq.fit(toys.gamma, {}, "map")
    assert posterior.draws["value"] == pytest.approx([2.0], abs=1e-5)
    assert posterior.diagnostics.verdict == "unchecked"
    mode = search(bind_model(toys.gamma, {}), derive_key(0), Loss())
    assert np.exp(mode.position) == pytest.approx([3.0], abs=1e-5)
    assert mode.precision[0, 0] == pytest.approx(3.0, abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_mle_is_least_squares_in_any_units(seed):
    random, data = np.random.default_rng(seed), toys.regression_data(seed)
    units = 10 ** random.uniform(-5, 5, 3)
    x = data["x"] + random.choice([0, 1000], 3)
    y = data["y"] * 10 ** random.uniform(-4, 6)
    beta, squares, *_ = np.linalg.lstsq(x, y)
    sigma = np.sqrt(squares[0] / len(y))
    posterior = bq.fit(toys.learnt_noise, {"x": x * units, "y": y}, "mle", seed=seed)
    assert posterior.diagnostics.verdict == "unchecked"
    assert np.linalg.norm(x @ (posterior.draws["beta"][0] * units - beta)) < 0.01 * sigma
    assert posterior.draws["sigma"][0] == pytest.approx(sigma, rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_mle_is_logistic_regression_in_any_units(seed):
    random, x = np.random.default_rng(seed), toys.regression_data(seed)["x"]
    y, units = (random.random(len(x)) < expit(x[:, 0])).astype(int), 10 ** random.uniform(-3, 5, 3)
    expected = root(lambda beta: x.T @ (y - expit(x @ beta)), np.zeros(3)).x
    posterior = bq.fit(toys.logistic, {"x": x * units, "y": y}, "mle", seed=seed)
    assert posterior.draws["beta"][0] * units == pytest.approx(expected, abs=1e-3)


def test_separable_classes_have_no_mle():
    x = toys.regression_data()["x"]
    toys.fit_bad("'beta'", toys.logistic, {"x": x, "y": (x[:, 0] > 0).astype(int)}, "mle")


def test_collinear_columns_have_no_single_mle():
    data = toys.regression_data()
    data["x"][:, 2] = 3 * data["x"][:, 0]
    toys.fit_bad("levels off along 'beta'", toys.learnt_noise, data, "mle")


def test_a_funnel_has_no_mode():
    toys.fit_bad("no finite mode.*'tau'", toys.funnel, toys.FUNNEL_DATA, "map")
    with pytest.raises(bq.InferenceError, match=r"no finite mode.*nested_laplace"):
        bq.fit(toys.funnel, toys.FUNNEL_DATA, bq.Laplace(reparameterize=False, marginalize=False))


def test_a_saddle_is_left():
    def product():
        a = numpyro.sample("a", dist.Normal(0, 1).expand([2]))
        numpyro.sample("obs", dist.Normal(a[0] * a[1], 0.1), obs=1.0)

    objective = Objective(bind_model(product, {}), Loss())
    optima = minimise(objective, np.zeros((1, 2)), np.zeros(1, int))
    assert optima.status[0] == Status.CONVERGED
    assert np.abs(optima.positions[0]) == pytest.approx([0.99**0.5] * 2, abs=1e-5)


def lasso(x, y=None):
    beta = numpyro.sample("beta", dist.Laplace(0, 0.02).expand([x.shape[1]]).to_event(1))
    numpyro.sample("obs", dist.Normal(x @ beta, 1.0), obs=y)


@pytest.mark.parametrize("seed", range(3))
def test_map_on_kinks_is_the_lasso(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(100, 12))
    y = x[:, :3] @ [2, -1.5, 1] + random.normal(size=100)
    expected = Lasso(0.5, fit_intercept=False, tol=1e-12).fit(x, y).coef_
    posterior = bq.fit(lasso, {"x": x, "y": y}, "map", seed=seed)
    assert (expected == 0).sum() >= 5
    assert posterior.diagnostics.verdict == "unchecked"
    assert posterior.draws["beta"][0] == pytest.approx(expected, abs=2e-3)


def test_a_region_without_density_is_stepped_round():
    def walled():
        value = numpyro.sample("value", dist.StudentT(3, 1.0, 0.1))
        numpyro.factor("wall", jnp.where(value > 1.05, -jnp.inf, 0.0))

    for seed in range(4):
        assert bq.fit(walled, {}, "map", seed=seed).draws["value"] == pytest.approx([1.0], abs=1e-5)


@pytest.mark.parametrize("method", ["map", "laplace", "deep_ensemble", "laplace_mixture"])
def test_a_loss_that_turns_nan_is_an_error(method):
    with pytest.raises(bq.InferenceError, match="NaN"):
        bq.fit(toys.turns_nan, {}, method)


def test_a_large_unscaled_model_is_solved_without_a_hessian():
    random, size = np.random.default_rng(0), NEWTON_LIMIT + 20
    units = 10 ** random.uniform(-2, 3, size)
    x = random.normal(size=(1000, size))
    data = {"x": x * units, "y": x[:, 0] + random.normal(size=1000), "prior": np.ones(size)}
    mean, covariance = toys.exact_posterior(data)
    mode = search(bind_model(toys.known_noise, data), derive_key(0), Loss())
    assert mode.converged
    assert mode.precision is None
    assert np.abs((mode.position - mean) / np.sqrt(np.diag(covariance))).max() < 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: bq.MAP(validation_fraction=0.9),
        lambda: bq.MLE(num_steps=0),
        lambda: bq.DeepEnsemble(augment=3),
        lambda: bq.Laplace(structure="banded"),
        lambda: bq.Laplace(structure="kronecker", curvature="hessian"),
        lambda: bq.Laplace(rank=0),
        lambda: bq.LaplaceMixture(weighting="best"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(bq.DataError):
        make()
