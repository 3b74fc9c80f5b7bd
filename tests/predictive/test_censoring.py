"""Censored rows: their likelihood, their bounds, and regions for their true values."""

import copy
import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import log_expit, logsumexp

import bayesuq as bq
from bayesuq._families.censoring import bounds_of, is_censored, with_bounds
from bayesuq._families.corrections import corrected
from bayesuq._families.tails import log_mass, log_tail
from bayesuq._queries.outcomes import observed
from tests.binding import bind_model

INF = np.inf


def tail(name, ours, theirs, points, *, slow=True):
    return pytest.param(ours, theirs, points, id=name, marks=[pytest.mark.slow] * slow)


TAILS = [
    tail("normal", lambda s: dist.Normal(1, s), lambda s: stats.norm(1, s), [-90, 0, 25, 300]),
    tail("cauchy", lambda s: dist.Cauchy(1, s), lambda s: stats.cauchy(1, s), [-1e20, 1, 1e20]),
    tail("laplace", lambda s: dist.Laplace(1, s), lambda s: stats.laplace(1, s), [-200, 3, 200]),
    tail("logistic", lambda s: dist.Logistic(1, s), lambda s: stats.logistic(1, s), [-200, 200]),
    tail("gumbel", lambda s: dist.Gumbel(1, s), lambda s: stats.gumbel_r(1, s), [-9, 1, 200]),
    tail("student", lambda s: dist.StudentT(4, 1, s), lambda s: stats.t(4, 1, s), [-1e6, 2, 1e6]),
    tail("half", dist.HalfNormal, lambda s: stats.halfnorm(0, s), [1e-14, 1, 30]),
    tail("weibull", lambda s: dist.Weibull(3, s), lambda s: stats.weibull_min(s, 0, 3), [1e-9, 90]),
    tail("log", lambda s: dist.LogNormal(0, s), stats.lognorm, [1e-30, 1, 1e30]),
    tail("pareto", lambda s: dist.Pareto(1, s), stats.pareto, [1.5, 1e30]),
    tail("gamma", lambda s: dist.Gamma(s, 1), stats.gamma, [1e-20, 1, 26, 300], slow=False),
    tail("inverse", lambda s: dist.InverseGamma(s, 1), stats.invgamma, [0.003, 1, 1e20]),
    tail("beta", lambda s: dist.Beta(3, 20), lambda s: stats.beta(3, 20), [1e-9, 0.1, 0.99]),
    tail("poisson", lambda s: dist.Poisson(50 * s), lambda s: stats.poisson(50 * s), [0, 99, 300]),
    tail(
        "negative-binomial",
        lambda s: dist.GammaPoisson(3.0, 1 / s),
        lambda s: stats.nbinom(3, 1 / (1 + s)),
        [0, 5, 500],
    ),
    tail(
        "truncated",
        lambda s: dist.TruncatedNormal(-60, s, low=-1, high=1),
        lambda s: stats.truncnorm(59 / s, 61 / s, -60, s),
        [-0.99, 0.0],
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "points"), TAILS)
def test_tails_and_their_gradients_match_scipy(ours, theirs, points):
    y = np.array([-INF, *points, INF])
    above = np.array([[False], [True]])

    def truth(s):
        return np.stack([theirs(s).logcdf(y), theirs(s).logsf(y)])

    def found(s):
        def total(s):
            values = log_tail(ours(s), y, above)
            return jnp.where(jnp.isfinite(values), values, 0).sum(), values

        return jax.grad(total, has_aux=True)(s)

    with jax.enable_x64(True):
        gradient, values = jax.jit(found)(2.0)
    np.testing.assert_allclose(values, truth(2.0), rtol=2e-6, atol=1e-9)
    slope = (truth(2 + 1e-6)[:, 1:-1] - truth(2 - 1e-6)[:, 1:-1]).sum() / 2e-6
    np.testing.assert_allclose(gradient, slope, rtol=1e-4, atol=1e-6)


def test_intervals_in_either_tail():
    lower, upper = np.array([[-61, -1, 60, -INF, 60, -INF], [-60, 2, 61, -60, INF, INF]])
    with jax.enable_x64(True):
        found = jax.jit(lambda: log_mass(dist.Normal(), lower, upper))()
    far = stats.norm.logsf(60)
    np.testing.assert_allclose(found, [far, np.log(0.81859461), far, far, far, 0], atol=1e-7)


def test_ordinal_tails_mirror_each_other():
    def scores(predictor):
        family = corrected(dist.OrderedLogistic(predictor, np.array([-1.0, 1.0])).expand([2]))
        return family.log_prob(np.arange(3)[:, None])

    with jax.enable_x64(True):
        low, high = np.asarray(jax.jit(scores)(np.array([-50.0, 50.0]))).T
    np.testing.assert_allclose(low, [log_expit(49), -49 + np.log1p(-np.exp(-2)), -51])
    np.testing.assert_allclose(high, low[::-1])


def waiting(censored, time=None):
    rate = numpyro.sample("rate", dist.Gamma(1, 1))
    numpyro.sample(
        "obs", dist.RightCensoredDistribution(dist.Exponential(rate), censored), obs=time
    )


def test_one_long_wait_has_its_full_weight():
    data = {"time": np.r_[np.ones(200), 150], "censored": np.arange(201) == 200}
    # The density of the log rate is 201 u - 351 exp(u).
    value, gradient = bind_model(waiting, data).value_and_grad(np.array([0.0]))
    np.testing.assert_allclose([value, *gradient], [-351, 201 - 351])


def between(x, left, right, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("rows", len(x)):
        family = dist.IntervalCensoredDistribution(dist.Normal(slope * x), left, right)
        numpyro.sample("y", family, obs=y)


BETWEEN = {
    "x": np.array([0.5, -1, 2, 1, 0.3]),
    "left": np.array([0, 1, 0, 0, 0]),
    "right": np.array([0, 0, 1, 0, 0]),
    "y": np.array([[0, 1.5], [-INF, -0.5], [45, INF], [0.7, 0.7], [-2, -1]]),
}


def between_log_likelihoods(slopes):
    (lower, upper), means = BETWEEN["y"].T, np.multiply.outer(slopes, BETWEEN["x"])
    with np.errstate(divide="ignore"):
        logs = np.log(stats.norm.cdf(upper, means) - stats.norm.cdf(lower, means))
    logs[:, 2], logs[:, 3] = stats.norm.logsf(45, means[:, 2]), stats.norm.logpdf(0.7, means[:, 3])
    return logs


@pytest.mark.long
def test_interval_censored_rows_are_fitted_and_scored(predict):
    slopes, bound = np.array([0.2, 1.0]), bind_model(between, BETWEEN)
    logs = between_log_likelihoods(slopes)
    value, gradient = bound.value_and_grad(slopes[:1])
    assert value == pytest.approx(logs[0].sum() + stats.norm.logpdf(0.2))
    near = between_log_likelihoods(0.2 + np.array([-1e-6, 1e-6])).sum(axis=1)
    np.testing.assert_allclose(gradient, np.diff(near) / 2e-6 - 0.2, rtol=1e-6)

    y, predictive = observed(bound, BETWEEN), predict(between, BETWEEN, slopes)
    np.testing.assert_array_equal(np.ma.getmaskarray(y), [True, True, True, False, True])
    np.testing.assert_array_equal(bounds_of(y), BETWEEN["y"].T)
    np.testing.assert_allclose(predictive.log_prob(y), logsumexp(logs, axis=0, b=0.5))
    assert not np.ma.is_masked(predictive.log_prob(y))
    np.testing.assert_allclose(predictive.mean, 0.6 * BETWEEN["x"])
    np.testing.assert_array_equal(predictive.region(0.5).contains(y), [1, 1, 0, 1, 0])


def test_bounds_follow_their_rows():
    lower, upper = np.array([[1, 2, -INF, -INF], [1, INF, 3, INF]])
    y = with_bounds(np.array([1.0, 2, 3, 4]), lower, upper)
    np.testing.assert_array_equal(is_censored(y), [False, True, True, False])
    assert y.mean() == 1
    for same in (y.copy(), copy.deepcopy(y), pickle.loads(pickle.dumps(y)), y.astype("f4")):
        np.testing.assert_array_equal(bounds_of(same[::-1]), [lower[::-1], upper[::-1]])
    for changed in (y + 1, y.reshape(2, 2), np.roll(y, 1)):
        with pytest.raises(bq.DataError, match="bounds were lost"):
            bounds_of(changed)


def top_coded(x, censored, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    noise = numpyro.sample("noise", dist.HalfNormal(5))
    family = dist.RightCensoredDistribution(dist.Normal(slope * x, noise), censored)
    numpyro.sample("y", family, obs=y)


def top_coded_rows(count, seed, cap=0.6):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    true = x + rng.normal(size=count)
    return {"x": x, "censored": true > cap, "y": np.minimum(true, cap)}, true


@pytest.fixture(scope="module")
def fitted():
    return bq.fit(top_coded, top_coded_rows(1000, 0)[0], bq.Laplace(num_draws=400))


@pytest.mark.long
def test_a_right_model_needs_no_recalibration(fitted):
    # The fitted noise and the factor each have a standard error of about 0.03.
    assert bq.recalibrate(fitted, top_coded_rows(1000, 1)[0]).factor == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("score", ["auto", "cqr"])
def test_a_saved_lower_bound_covers_the_true_values(fitted, score, tmp_path):
    conformal = bq.conformalize(fitted, top_coded_rows(1000, 1)[0], score)
    conformal.save(tmp_path / "conformal.nc")
    test, true = top_coded_rows(1000, 2)
    with pytest.warns(bq.InferenceWarning, match="censored without limit"):
        region = bq.load(tmp_path / "conformal.nc", top_coded).region({"x": test["x"]})
    assert np.isfinite(region.lower).all()
    assert np.isinf(region.upper).all()
    assert 0.9 - 3 * 0.014 < region.contains(true).mean() < 0.97


def test_training_rows_that_are_censored_are_not_ranked(fitted):
    with pytest.raises(bq.UnsupportedModelError, match="censored training rows"):
        bq.conformal_bayes(fitted)


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("weighted", [False, True])
def test_coverage_holds_for_every_set_of_rows(weighted):
    """Whichever row is the new one: the chance of a miss, given the set, is at most 1 - level."""
    predictor = SimpleNamespace(
        predict=lambda data: SimpleNamespace(kind="continuous", mean=np.zeros(len(data))),
        observed=lambda data: data,
    )
    rng, bounded = np.random.default_rng(0), 0
    for _ in range(60):
        true, weights = rng.normal(size=10), rng.uniform(0.5, 2, 10) ** weighted
        floor, cap = -rng.uniform(0.3, 3), rng.uniform(0, 2)
        lower = np.where(true < floor, -INF, np.minimum(true, cap))
        upper = np.where(true > cap, INF, np.maximum(true, floor))
        y, missed = with_bounds(np.clip(true, floor, cap), lower, upper), 0.0
        for new in np.eye(10, dtype=bool):
            shift = [{"weights": weights[rows]} if weighted else {} for rows in (~new, new)]
            conformal = bq.conformalize(predictor, y[~new], "absolute", **shift[0])
            region = conformal.region(y[new], 0.7, **shift[1])
            missed += weights[new][0] * ~region.contains(true[new])[0]
            bounded += np.isfinite(region.lower[0])
        assert missed <= 0.3 * weights.sum() + 1e-9
    assert bounded > 300


def test_censoring_by_hand_is_not_taken_for_missing_rows():
    def by_hand(censored, time=None):
        rate = numpyro.sample("rate", dist.Gamma(1, 1))
        numpyro.sample("obs", dist.Exponential(rate).mask(~censored), obs=time)
        with numpyro.handlers.mask(mask=censored):
            numpyro.factor("survival", jnp.full(len(censored), -rate))

    time = np.random.default_rng(0).exponential(size=80)
    train, held_out = ({"censored": t > 1, "time": t.clip(max=1)} for t in np.split(time, 2))
    posterior = bq.fit(by_hand, train, "map")
    rate, is_exact = posterior.draws["rate"][0], ~held_out["censored"]
    scores = posterior.predict(held_out).log_prob(posterior.observed(held_out))
    np.testing.assert_allclose(scores, is_exact * np.log(rate) - rate * held_out["time"])


@pytest.mark.slow
def test_a_family_without_a_closed_tail_is_fitted_and_predicts():
    def model(x, censored, y=None):
        shape = numpyro.sample("shape", dist.LogNormal())
        rate = jnp.exp(numpyro.sample("slope", dist.Normal()) * x)
        numpyro.sample(
            "y", dist.RightCensoredDistribution(dist.Gamma(shape, rate), censored), obs=y
        )

    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    true = rng.gamma(2, np.exp(-x / 2))
    data = {"x": x, "censored": true > 2, "y": true.clip(max=2)}
    fitted = bq.fit(model, data, "map")
    family = stats.gamma(fitted.draws["shape"][0], 0, np.exp(-fitted.draws["slope"][0] * x))
    expected = np.where(data["censored"], family.logsf(2), family.logpdf(data["y"]))
    np.testing.assert_allclose(fitted.predict(data).log_prob(fitted.observed(data)), expected)
    assert abs(fitted.draws["shape"][0] - 2) < 0.6
