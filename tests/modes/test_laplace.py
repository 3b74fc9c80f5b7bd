import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoLaplaceApproximation
from scipy import stats
from sklearn.linear_model import BayesianRidge

import bayesuq as bq
from bayesuq._methods.optimising.modes import search
from bayesuq._methods.optimising.objective import Loss
from bayesuq._seeds import derive_key
from benchmarks.posteriors import against_reference, load
from tests.binding import bind_model
from tests.modes import toys


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
def test_the_gaussian_is_numpyros():
    data = toys.regression_data()
    mode = search(bind_model(toys.learnt_noise, data), derive_key(0), Loss())
    guide, mean = AutoLaplaceApproximation(toys.learnt_noise), mode.position

    @jax.jit
    def theirs(params):
        def loss(params):
            return Trace_ELBO().loss(jax.random.key(0), params, toys.learnt_noise, guide, **data)

        return jax.grad(loss)(params)["auto_loc"], guide.get_posterior(params).covariance_matrix

    with jax.enable_x64(True):
        numpyro.handlers.seed(guide, 0)(**data)
        gradient, covariance = jax.device_get(theirs({"auto_loc": mean}))
    assert gradient @ covariance @ gradient < 1e-10
    assert np.linalg.inv(mode.precision) == pytest.approx(covariance, rel=1e-6)
    draws = bq.fit(toys.learnt_noise, data, bq.Laplace(num_draws=20_000)).draws
    ours = np.column_stack([draws["beta"], np.log(draws["sigma"])])
    white = np.linalg.solve(np.linalg.cholesky(covariance), (ours - mean).T)
    assert white.mean(axis=1) == pytest.approx(0, abs=0.03)
    assert np.cov(white) == pytest.approx(np.eye(4), abs=0.04)


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
def test_the_jacobian_is_kept():
    draws = bq.fit(toys.gamma, {}, bq.Laplace(num_draws=10_000)).draws["value"]
    assert np.log(draws).mean() == pytest.approx(np.log(3), abs=0.025)


@pytest.mark.parametrize("curvature", ["hessian", "gauss_newton"])
@pytest.mark.parametrize("structure", ["full", "low_rank"])
def test_a_linear_gaussian_model_is_exact_with_its_evidence(curvature, structure):
    data = toys.known_noise_data()
    method = bq.Laplace(curvature=curvature, structure=structure, num_draws=10_000)
    posterior = bq.fit(toys.known_noise, data, method)
    mean, covariance = toys.exact_posterior(data)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (posterior.draws["beta"] - mean).T)
    assert np.cov(white) == pytest.approx(np.eye(3), abs=0.06)
    marginal = stats.multivariate_normal(cov=data["x"] @ data["x"].T + 0.25 * np.eye(toys.ROWS))
    assert posterior.info["log_evidence"] == pytest.approx(marginal.logpdf(data["y"]), abs=1e-6)
    assert posterior.diagnostics.verdict == "ok"


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("curvature", ["hessian", "gauss_newton"])
def test_the_diagonal_has_the_conditional_variances(curvature):
    data = toys.known_noise_data()
    method = bq.Laplace(curvature=curvature, structure="diagonal", num_draws=10_000)
    draws = bq.fit(toys.known_noise, data, method).draws["beta"]
    precision = np.linalg.inv(toys.exact_posterior(data)[1])
    assert draws.std(axis=0) == pytest.approx(np.diag(precision) ** -0.5, rel=0.03)


def test_too_low_a_rank_is_bad():
    method = bq.Laplace(structure="low_rank", rank=2)
    toys.fit_bad("Raise rank", toys.known_noise, toys.known_noise_data(), method)


@pytest.mark.parametrize("name", ["kidiq", "earnings"])
def test_unscaled_regressions_are_right_from_every_seed(name, shared_data):
    model, data = load(name)
    for seed in range(10):
        posterior = bq.fit(model, data, "laplace", seed=seed)
        errors, ratios = against_reference(name, posterior.draws)
        assert errors[:-1].max() < 0.15
        assert np.abs(ratios[:-1] - 1).max() < 0.1
        assert posterior.diagnostics.verdict == "ok"


def test_non_centred_radon_is_bad(shared_data):
    toys.fit_bad("", *load("radon"), "laplace")


@pytest.mark.slow
def test_wells_matches_nuts(shared_data):
    def flat(method):
        draws = bq.fit(*load("wells"), method).draws
        return np.column_stack([draws["alpha"], draws["beta"]])

    truth = flat("nuts")
    for method in ("laplace", "laplace_mixture", "sample_then_optimize"):
        draws = flat(method)
        assert np.abs((draws.mean(axis=0) - truth.mean(axis=0)) / truth.std(axis=0)).max() < 0.35
        assert draws.std(axis=0) == pytest.approx(truth.std(axis=0), rel=0.25)


def ridge(x, y=None, *, centred):
    flat = dist.LogNormal(0, 100)
    scale, sigma = numpyro.sample("scale", flat), numpyro.sample("sigma", flat)
    beta = numpyro.sample("beta", dist.Normal(0, scale if centred else 1).expand([x.shape[1]]))
    numpyro.sample("obs", dist.Normal(x @ (beta if centred else scale * beta), sigma), obs=y)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.slow
def test_tuned_scales_are_those_of_bayesian_ridge(centred):
    random = np.random.default_rng(0)
    x = random.normal(size=(50, 25))
    y = x @ random.normal(0, 0.3, 25) + 0.7 * random.normal(size=50)
    expected = BayesianRidge(fit_intercept=False, tol=1e-10).fit(x, y)
    posterior = bq.fit(ridge, {"x": x, "y": y, "centred": centred}, bq.Laplace(tune_scales=True))
    assert posterior.draws["scale"] == pytest.approx(expected.lambda_**-0.5, rel=5e-3)
    assert posterior.draws["sigma"] == pytest.approx(expected.alpha_**-0.5, rel=5e-3)
    covariance = x @ x.T / expected.lambda_ + np.eye(50) / expected.alpha_
    exact = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert posterior.info["log_evidence"] == pytest.approx(exact, abs=0.01)
    assert posterior.diagnostics.verdict == "unchecked"


def test_a_narrowed_prior_reports_its_own_evidence():
    data = toys.known_noise_data(prior=50.0)
    plain = bq.fit(toys.known_noise, data, "laplace")
    tuned = bq.fit(toys.known_noise, data, bq.Laplace(tune_prior=True))
    gram = data["x"] @ data["x"].T
    best = max(
        stats.multivariate_normal(cov=scale**2 * gram + 0.25 * np.eye(toys.ROWS)).logpdf(data["y"])
        for scale in np.geomspace(0.5, 50, 60)
    )
    assert plain.info["log_evidence"] + 1 < tuned.info["log_evidence"] < best + 0.01
    assert tuned.diagnostics.verdict == "unchecked"


def test_a_dense_precision_past_the_limit_is_refused():
    def wide():
        numpyro.sample("value", dist.Normal(0, 2.0).expand([6000]))

    with pytest.raises(bq.UnsupportedModelError, match=r"5,000.*kronecker"):
        bq.fit(wide, {}, bq.Laplace(structure="full"))


def two_modes():
    value = numpyro.sample("value", dist.Normal(0, 10))
    each = dist.Normal(jnp.array([-4.0, 4.0]), jnp.array([0.5, 1.0])).log_prob(value)
    numpyro.factor("modes", jax.nn.logsumexp(each, b=jnp.array([0.2, 0.8])))


def test_one_mode_of_two_is_bad():
    posterior = toys.fit_bad("other modes", two_modes, {}, "laplace")
    check = next(check for check in posterior.diagnostics.checks if check.name == "mass_elsewhere")
    assert check.value == pytest.approx(0.2, abs=0.01)


def test_the_mixture_weights_modes_by_evidence_or_equally():
    masses = np.array([0.2, 0.8]) * stats.norm.pdf(4, 0, np.hypot(10, [0.5, 1]))
    posterior = bq.fit(two_modes, {}, "laplace_mixture")
    assert np.sort(posterior.info["mode_weights"]) == pytest.approx(masses / masses.sum(), abs=1e-4)
    assert posterior.info["log_evidence"] == pytest.approx(np.log(masses.sum()), abs=1e-4)
    assert (posterior.draws["value"] < 0).mean() == pytest.approx(0.2, abs=0.04)
    assert posterior.diagnostics.verdict == "ok"
    equal = toys.fit_bad("moves a mean", two_modes, {}, bq.LaplaceMixture(weighting="equal"))
    assert (equal.draws["value"] < 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "prior", [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal().mask(False)]
)
def test_an_improper_prior_has_no_evidence(prior):
    def model():
        numpyro.sample("obs", dist.Normal(numpyro.sample("level", prior), 1), obs=3.0)

    posterior = bq.fit(model, None, "laplace")
    assert posterior.draws["level"].mean() == pytest.approx(3, abs=0.1)
    assert posterior.info["log_evidence"] is None
    assert any("['level'] are improper" in note for note in posterior.diagnostics.notes)


@jax.custom_vjp
def ruled_exp(x):
    return jnp.exp(x)


@jax.custom_vjp
def foreign_exp(x):
    return jax.pure_callback(np.exp, x, x, vmap_method="sequential")


ruled_exp.defvjp(lambda x: (ruled_exp(x),) * 2, lambda value, slope: (value * slope,))
foreign_exp.defvjp(lambda x: (foreign_exp.fun(x),) * 2, lambda value, slope: (value * slope,))


@pytest.mark.parametrize(
    "decay",
    [
        lambda rate, t: ruled_exp(-rate * t),
        pytest.param(lambda rate, t: foreign_exp(-rate * t), marks=pytest.mark.slow),
        pytest.param(
            lambda rate, t: odeint(lambda z, _, k: -k * z, 1.0, t, rate), marks=pytest.mark.slow
        ),
    ],
)
def test_curvature_needs_no_forward_mode(decay):
    def model(t, y):
        rate = numpyro.sample("rate", dist.Normal(1, 0.5))
        numpyro.sample("obs", dist.Normal(decay(rate, t), 0.01), obs=y)

    # With no residuals at the prior's mean, the curvature is the Fisher information.
    t = np.linspace(0, 4, 30)
    posterior = bq.fit(model, {"t": t, "y": np.exp(-t)}, "laplace", network=False)
    precision = 4 + np.sum((t * np.exp(-t) / 0.01) ** 2)
    exact = np.log(2 / np.sqrt(precision)) + 30 * stats.norm(0, 0.01).logpdf(0)
    assert posterior.info["log_evidence"] == pytest.approx(exact, abs=1e-4)
    assert posterior.diagnostics.verdict == "ok"
