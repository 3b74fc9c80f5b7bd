import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize

import bayesuq as bq
from bayesuq._methods.optimising.quasi_newton import descend, evaluate
from benchmarks.posteriors import REFERENCES, against_reference, load, reference
from tests.variational import shapes
from tests.variational.shapes import assert_moments, check, exact, linear, linear_data

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")


def test_lbfgs_solves_rosenbrock_past_a_wall():
    def objective(point):
        return optimize.rosen(point) if point.max() < 1.3 else np.nan, optimize.rosen_der(point)

    path = list(descend(objective, evaluate(objective, np.array([-1.2, 1.0, -0.5]))))
    assert np.all(np.diff([iterate.loss for iterate in path]) <= 0)
    np.testing.assert_allclose(path[-1].point, 1, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_each_family_reaches_its_closed_form_at_any_scale(seed):
    data = linear_data(seed)
    mean, sd, narrow = exact(data)
    diagonal, dense = (bq.fit(linear, data, m, seed=seed) for m in ("mean_field", "full_rank"))
    assert_moments(diagonal.draws["w"], mean, narrow)
    assert check(diagonal, "converged").passed
    assert diagonal.diagnostics.verdict == "bad"
    assert_moments(dense.draws["w"], mean, sd)
    assert dense.diagnostics.verdict == "ok"

    # The ELBO of an exact fit is the log evidence.
    x, y = data["x"], data["y"]
    residual = np.sum((y - x @ mean) ** 2) + mean @ mean / shapes.PRIOR_SD**2
    volume = np.linalg.slogdet(shapes.PRIOR_SD**2 * x.T @ x + np.eye(3))[1]
    evidence = -(residual + volume + len(y) * np.log(2 * np.pi)) / 2
    assert dense.info["elbo"] == pytest.approx(evidence, abs=1e-3)


def test_a_skewed_posterior_gets_the_gaussian_that_theory_gives():
    """For Gamma(k, 1) in log space the optimum has variance 1 / k and mean log k - 1 / 2k."""
    posterior = bq.fit(lambda: numpyro.sample("a", dist.Gamma(2.0, 1.0)), {}, "mean_field")
    assert_moments(np.log(posterior.draws["a"]), np.log(2) - 0.25, 0.5**0.5)


@pytest.mark.parametrize("name", ["kidiq", "earnings"])
@pytest.mark.slow
def test_mean_field_on_unscaled_regressions_for_ten_seeds(shared_data, name):
    model, data = load(name)
    truth = reference(name)["beta"]
    theory = np.diag(np.linalg.inv(np.corrcoef(truth.T))) ** -0.5
    if name == "kidiq":
        np.testing.assert_allclose(theory, 0.148, atol=0.003)
    for seed in range(10):
        posterior = bq.fit(model, data, "mean_field", seed=seed)
        assert against_reference(name, posterior.draws)[0].max() < 0.25
        ratios = posterior.draws["beta"].std(axis=0) / truth.std(axis=0)
        np.testing.assert_allclose(ratios, theory, rtol=0.1)
        assert check(posterior, "converged").passed
        assert posterior.diagnostics.verdict == "bad"


@pytest.mark.slow
def test_full_rank_and_pathfinder_match_nuts_on_unscaled_wells(shared_data):
    model, data = load("wells")
    truth = bq.fit(model, data, "nuts").draws
    for method in ("full_rank", "pathfinder"):
        posterior = bq.fit(model, data, method)
        assert posterior.diagnostics.verdict == "ok"
        for site, draws in truth.items():
            assert_moments(posterior.draws[site], draws.mean(0), draws.std(0), tolerance=0.35)


@pytest.mark.slow
def test_a_centred_hierarchy_with_no_mode_is_fitted(shared_data):
    posterior = bq.fit(*load("radon_centred"), "mean_field")
    assert check(posterior, "converged").passed
    assert posterior.draws["sigma_alpha"].mean() == pytest.approx(0.32, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_no_wrong_fit_of_a_reference_posterior_is_ok(shared_data, name):
    for method in ("mean_field", "full_rank", "pathfinder"):
        for seed in range(3):
            posterior = bq.fit(*load(name), method, seed=seed)
            errors, ratios = against_reference(name, posterior.draws)
            is_right = errors.max() < 0.5 and np.abs(np.log(ratios)).max() < np.log(1.5)
            assert is_right or posterior.diagnostics.verdict == "bad"
            assert errors.max() < 0.35 or name == "gp_pois_regr"


def test_minibatches_and_weights_give_the_weighted_posterior():
    data, weights = linear_data(), np.random.default_rng(1).integers(0, 4, 200)
    mean, sd, _ = exact(data, weights)
    posterior = bq.fit(linear, data, bq.FullRank(batch_size=32), weights=weights)
    assert_moments(posterior.draws["w"], mean, sd, tolerance=0.2)
    assert posterior.diagnostics.verdict == "ok"


def jitter(key, batch):
    return {**batch, "x": batch["x"] + jax.random.normal(key, batch["x"].shape)}


def test_augmenting_with_input_noise_is_ridge_regression():
    data = linear_data(spread=0)
    precision = data["x"].T @ data["x"] + 200 * np.eye(3)
    covariance = np.linalg.inv(precision)
    posterior = bq.fit(linear, data, bq.FullRank(augment=jitter))
    mean = covariance @ data["x"].T @ data["y"]
    assert_moments(posterior.draws["w"], mean, np.diag(covariance) ** 0.5, tolerance=0.2)
    assert posterior.diagnostics.verdict == "unchecked"


def test_too_few_steps_are_reported():
    posterior = bq.fit(linear, linear_data(), bq.MeanField(num_steps=1))
    assert not check(posterior, "converged").passed
    assert "num_steps" in check(posterior, "converged").reason


def test_a_second_mode_is_reported():
    fits = [bq.fit(shapes.two_modes, {}, "full_rank", seed=seed) for seed in range(10)]
    assert sum(fit.diagnostics.verdict == "bad" for fit in fits) >= 9


@pytest.mark.long
def test_a_nan_loss_is_an_error():
    with pytest.raises(bq.InferenceError, match="NaN"):
        bq.fit(shapes.undefined_below_zero, {"y": np.zeros(3)}, "mean_field")


def test_an_improper_posterior_is_never_passed():
    def model():
        numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))

    try:
        posterior = bq.fit(model, {}, "mean_field")
    except bq.InferenceError:
        return
    assert not check(posterior, "converged").passed


def test_refusals():
    def wide():
        numpyro.sample("a", dist.Normal(jnp.zeros(2001), 1))

    with pytest.raises(bq.UnsupportedModelError, match=r"2,000.*mean_field"):
        bq.fit(wide, {}, "full_rank")
    with pytest.raises(bq.UnsupportedModelError, match="batch_size"):
        bq.fit(wide, {}, bq.MeanField(batch_size=10))
    with pytest.raises(bq.DataError, match="augment"):
        bq.fit(linear, linear_data(), bq.MeanField(augment="flip"))


@pytest.mark.parametrize(
    "method",
    [
        bq.MeanField(batch_size=50),
        pytest.param(bq.FullRank(), marks=pytest.mark.slow),
        pytest.param(bq.Pathfinder(num_paths=2), marks=pytest.mark.slow),
    ],
    ids=lambda method: method.name,
)
@pytest.mark.slow
def test_a_network_predicts_and_is_not_judged_on_its_weights(method):
    posterior = bq.fit(shapes.network, shapes.wave(), method, dtype="float32")
    test = shapes.wave(seed=1)
    assert np.sqrt(np.mean((posterior.predict(test).mean - test["y"]) ** 2)) < 0.15
    assert posterior.diagnostics.verdict == "unchecked"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mean_field", "full_rank"])
def test_past_the_size_of_dense_curvature(method):
    scales = np.logspace(-3, 3, 600)
    posterior = bq.fit(lambda: numpyro.sample("a", dist.Normal(50 * scales, scales)), {}, method)
    assert_moments(posterior.draws["a"], 50 * scales, scales, tolerance=0.25)
