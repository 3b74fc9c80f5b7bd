"""Conformal prediction and recalibration over real fits."""

import pickle
import warnings
from dataclasses import dataclass, replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats
from scipy.special import expit, logit

import bayesuq as bq
from bayesuq._conformal.overlap import overlap

pytestmark = pytest.mark.filterwarnings("error::bayesuq.InferenceWarning")


def line(x, y=None):
    """Its noise is a third of the data's."""
    w = numpyro.sample("w", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 1.0), obs=y)


def coin(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Bernoulli(logits=w[0] + w[1] * x), obs=y)


def tally(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([2]))
    numpyro.sample("y", dist.Poisson(np.e ** (w[0] + w[1] * x)), obs=y)


def rows(model, seed, count=40):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    y = {
        line: 1 + x + 3 * rng.normal(size=count),
        coin: (rng.random(count) < expit(x)).astype(int),
        tally: rng.poisson(np.exp(1 + x / 2) * rng.gamma(2, 0.5, count)),
    }
    return {"x": x, "y": y[model]}


@dataclass(frozen=True)
class Draws(bq.Method):
    positions: np.ndarray
    row_counts: np.ndarray | None = None

    def run(self, problem, key):
        info = {} if self.row_counts is None else {"row_counts": self.row_counts}
        trusted = (bq.Check("given", 0, 0, True, certifies=True),)
        return bq.Approximation(self.positions[None], checks=trusted, info=info)


def design(x):
    return np.stack([np.ones_like(x), x], axis=-1)


def conjugate(x, y):
    covariance = np.linalg.inv(np.eye(2) + design(x).T @ design(x))
    return covariance @ design(x).T @ y, covariance


def near(model, centre, spread, count=500, **settings):
    positions = np.random.default_rng(0).normal(centre, spread, (count, 2))
    with warnings.catch_warnings(action="ignore", category=bq.InferenceWarning):  # not a real fit
        return bq.fit(model, rows(model, 0), Draws(positions, **settings))


@pytest.fixture(scope="module")
def exact():
    data = rows(line, 0)
    positions = np.random.default_rng(1).multivariate_normal(*conjugate(**data), 4000)
    return bq.fit(line, data, Draws(positions))


@pytest.fixture(scope="module")
def overconfident():
    return near(coin, [0, 3], 0.3)


@pytest.fixture(scope="module")
def bagged():
    data, rng = rows(line, 0), np.random.default_rng(0)
    counts = rng.multinomial(40, np.full(40, 1 / 40), 30)
    positions = np.array([np.polyfit(data["x"], data["y"], 1, w=c**0.5)[::-1] for c in counts])
    return bq.fit(line, data, Draws(positions, counts))


def test_conformal_bayes_is_full_conformal_with_the_exact_posterior(exact):
    data, new = rows(line, 0), np.array([-1.0, 0.0, 0.7, 3, 5, 8])

    def margin(candidate, x_new):
        x, y = np.append(data["x"], x_new), np.append(data["y"], candidate)
        mean, covariance = conjugate(x, y)
        spread = np.sqrt(1 + np.einsum("ri,ij,rj->r", design(x), covariance, design(x)))
        density = stats.norm.logpdf(y, design(x) @ mean, spread)
        return density[-1] - np.sort(density[:-1])[40 - 33]  # 33 is ceil(41 * 0.8)

    centres = design(new) @ conjugate(**data)[0]
    lower, upper = np.array(
        [
            [
                optimize.brentq(margin, at, at + far, args=(x,))
                for x, at in zip(new, centres, strict=True)
            ]
            for far in (-500, 500)
        ]
    )
    with pytest.warns(bq.InferenceWarning, match="infinite end"):
        region = bq.conformal_bayes(exact).region({"x": new}, 0.8)
    np.testing.assert_allclose(
        [region.lower[:3], region.upper[:3]], [lower[:3], upper[:3]], atol=0.04
    )
    # Far from the data the weights are too uneven, and no end may fall short for that.
    slack = 0.05 * (upper - lower)
    assert ((region.lower < lower + slack) & (region.upper > upper - slack)).all()


@pytest.mark.long
@pytest.mark.parametrize(("model", "centre"), [(coin, [0, 1]), (tally, [1, 0.5])])
def test_conformal_bayes_matches_trying_every_outcome(model, centre):
    posterior, data = near(model, centre, 0.05), rows(model, 0)
    new, outcomes = np.linspace(-2, 2, 9), np.arange(2 if model is coin else 60)

    def likelihood(x, y):
        eta = posterior.draws["w"] @ design(x).T
        return (
            stats.bernoulli.pmf(y, expit(eta))
            if model is coin
            else stats.poisson.pmf(y, np.exp(eta))
        )

    added = np.stack([likelihood(new, y) for y in outcomes], axis=-1)
    others = np.einsum("srk,si->rki", added, likelihood(**data))
    kept = 1 + (others <= (added**2).sum(axis=0)[..., None]).sum(axis=-1) > 0.2 * 41
    region = bq.conformal_bayes(posterior).region({"x": new}, 0.8)
    if model is coin:
        np.testing.assert_array_equal(region.mask, kept)
    else:
        some = kept.any(axis=1)
        np.testing.assert_array_equal(region.lower[some], kept.argmax(axis=1)[some])
        np.testing.assert_array_equal(region.upper[some], 59 - kept[some, ::-1].argmax(axis=1))


def test_conformal_bayes_says_when_it_cannot_be_trusted(exact, bagged):
    with pytest.raises(bq.InferenceError, match="this fit has 30"):
        bq.conformal_bayes(bagged)
    with pytest.warns(bq.InferenceWarning, match="effective sample size"):
        far = bq.conformal_bayes(exact).region({"x": [0.0, 60.0]})
    np.testing.assert_array_equal(np.isinf(far.sizes), [False, True])
    with pytest.raises(bq.InferenceError, match="'bad'"):
        bq.conformal_bayes(
            replace(exact, diagnostics=bq.Diagnostics((bq.Check("a", 1, 0, False),)))
        )
    with pytest.warns(bq.InferenceWarning, match="'unchecked'"):
        bq.conformal_bayes(replace(exact, diagnostics=bq.Diagnostics()))
    with pytest.warns(bq.InferenceWarning, match="at least 99"):
        assert bq.conformal_bayes(exact).region({"x": [0.0]}, 0.99).sizes == np.inf


def test_jackknife_plus_follows_its_definition(bagged, exact):
    data, new = rows(line, 0), np.array([-1.0, 2.0])
    lower, upper = [], []
    for i in range(40):
        w = bagged.draws["w"][bagged.info["row_counts"][:, i] == 0].mean(axis=0)
        error = abs(data["y"][i] - design(data["x"][i]) @ w)
        lower.append(design(new) @ w - error)
        upper.append(design(new) @ w + error)
    region = bq.jackknife_plus(bagged).region({"x": new}, 0.8)
    np.testing.assert_allclose(region.lower, np.sort(lower, axis=0)[8 - 1])
    np.testing.assert_allclose(region.upper, np.sort(upper, axis=0)[33 - 1])
    with pytest.raises(bq.DataError, match="bootstrap"):
        bq.jackknife_plus(exact)


def test_jackknife_plus_on_labels():
    counts = np.random.default_rng(0).multinomial(40, np.full(40, 1 / 40), 30)
    posterior, data = near(coin, [0, 1], 0.5, 30, row_counts=counts), rows(coin, 0)
    new, stranger = np.linspace(-3, 3, 25), 0
    for i in range(40):
        w = posterior.draws["w"][counts[:, i] == 0]
        own = stats.bernoulli.pmf(data["y"][i], expit(w @ design(data["x"][i])).mean())
        ones = expit(w @ design(new).T).mean(axis=0)
        stranger = stranger + (np.stack([1 - ones, ones], axis=1) < own)
    np.testing.assert_array_equal(
        bq.jackknife_plus(posterior).region({"x": new}, 0.8).mask, stranger < 33
    )


def test_the_scale_is_the_root_mean_square_of_the_standardised_errors():
    posterior, held_out = near(line, [1, 1], 0, 1), rows(line, 1, 200)
    scaled = bq.recalibrate(posterior, held_out, "scale")
    mean = 1 + held_out["x"]
    assert scaled.factor == pytest.approx(np.mean((held_out["y"] - mean) ** 2) ** 0.5, rel=1e-4)
    predictive, truth = scaled.predict(held_out), stats.norm(mean, scaled.factor)
    np.testing.assert_allclose(predictive.log_prob(held_out["y"]), truth.logpdf(held_out["y"]))
    np.testing.assert_allclose(predictive.cdf(held_out["y"]), truth.cdf(held_out["y"]))
    np.testing.assert_allclose(predictive.quantile(0.1), truth.ppf(0.1))
    np.testing.assert_allclose(predictive.std, scaled.factor)
    assert stats.kstest(truth.cdf(predictive.sample(50)).ravel(), "uniform").pvalue > 1e-4


def test_the_temperature_is_logistic_regression_on_the_logit(overconfident):
    from sklearn.linear_model import LogisticRegression

    held_out = rows(coin, 1, 200)
    scaled = bq.recalibrate(overconfident, held_out, "temperature")
    logits = logit(overconfident.predict(held_out).probs[:, 1:])
    fitted = LogisticRegression(fit_intercept=False, tol=1e-10)
    fitted.fit(logits, held_out["y"], sample_weight=np.full(200, 1e6))  # swamps the penalty
    assert 1 / scaled.factor == pytest.approx(fitted.coef_.item(), rel=1e-4)
    predictive = scaled.predict(held_out)
    np.testing.assert_allclose(predictive.probs, fitted.predict_proba(logits), atol=1e-4)
    np.testing.assert_allclose(predictive.means.mean(axis=0), predictive.probs[:, 1])
    np.testing.assert_allclose(predictive.sample(2000).mean(axis=0), predictive.mean, atol=0.05)
    assert (predictive.epistemic_entropy > 0).all()


def test_recalibration_refuses_or_warns_where_a_factor_means_nothing(overconfident):
    with pytest.raises(bq.DataError, match="'temperature'"):
        bq.recalibrate(overconfident, rows(coin, 1), "scale")
    with pytest.raises(bq.UnsupportedModelError, match="support"):
        bq.recalibrate(near(tally, [1, 0.5], 0.05), rows(tally, 1))
    with pytest.raises(bq.InferenceError, match="do not pin"):
        bq.recalibrate(overconfident, {"x": [-1.0, 2.0], "y": [0, 1]})
    with pytest.warns(bq.InferenceWarning, match="uniform guess"):
        flat = bq.recalibrate(overconfident, {"x": [-1.0, 2.0], "y": [1, 0]})
    np.testing.assert_allclose(flat.predict({"x": [1.0]}).probs, 0.5, atol=0.01)


def test_count_intervals_are_whole_and_never_negative():
    conformal = bq.conformalize(near(tally, [1, 0.5], 0.05), rows(tally, 1, 200), "absolute")
    region = conformal.region(rows(tally, 2))
    assert region.lower.min() == 0
    assert (region.upper % 1 == 0).all()


def test_rows_are_not_used_twice(exact):
    train, held_out = rows(line, 0), rows(line, 1)
    mixed = {name: np.append(held_out[name], train[name][:3]) for name in train}
    with pytest.warns(bq.InferenceWarning, match="3 of the calibration rows.*void") as caught:
        bq.conformalize(exact, mixed)
    assert caught[0].filename == __file__
    half = {name: np.append(held_out[name], train[name][:25]) for name in train}
    for calibrate in (bq.conformalize, bq.recalibrate):
        for data, count in ((train, 40), (half, 25)):
            with pytest.raises(bq.DataError, match=f"{count} of the calibration rows"):
                calibrate(exact, data)
    scaled = bq.recalibrate(exact, held_out)
    with pytest.raises(bq.DataError, match="recalibrate"):
        bq.conformalize(scaled, {name: column[::-2] for name, column in held_out.items()})


def test_new_labels_on_the_same_design_are_not_refused(overconfident):
    train = rows(coin, 0)
    again = train | {"y": (np.random.default_rng(1).random(40) < expit(train["x"])).astype(int)}
    with pytest.warns(bq.InferenceWarning, match="If they were used in the fit"):
        bq.conformalize(overconfident, again)
    with pytest.raises(bq.DataError, match="30 of the calibration rows"):
        bq.conformalize(overconfident, {name: column[:30] for name, column in train.items()})


@pytest.mark.parametrize("placeholder", [0.0, np.nan])
def test_masked_placeholders_are_no_shared_rows(placeholder):
    def padded(x, seen, y=None):
        w = numpyro.sample("w", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(w[0] + w[1] * x).mask(seen), obs=y)

    def pad(data):
        x, y = np.append(data["x"], 0), np.append(data["y"], placeholder)
        return {"x": x, "y": y, "seen": np.arange(41) < 40}

    with warnings.catch_warnings(action="ignore"):
        posterior = bq.fit(padded, pad(rows(line, 0)), Draws(np.ones((1, 2))))
    new, unpadded = pad(rows(line, 2)), rows(line, 1) | {"seen": np.ones(40, bool)}
    found, expected = (
        bq.conformalize(posterior, d).region(new) for d in (pad(rows(line, 1)), unpadded)
    )
    np.testing.assert_allclose(found.upper, expected.upper)
    bq.conformalize(bq.recalibrate(posterior, pad(rows(line, 1))), new)


@pytest.mark.long
def test_jackknife_plus_on_a_mixture_has_nothing_to_warn_of():
    def mixture(x, y=None):
        w = numpyro.sample("w", dist.Normal().expand([2]))
        with numpyro.plate("rows", len(x)):
            wide = numpyro.sample("wide", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 1 + 3 * wide), obs=y)

    counts = np.random.default_rng(0).multinomial(40, np.full(40, 1 / 40), 30)
    with warnings.catch_warnings(action="ignore"):
        posterior = bq.fit(mixture, rows(line, 0), Draws(np.ones((30, 2)), counts))
    errors = np.sort(abs(rows(line, 0)["y"] - 1 - rows(line, 0)["x"]))
    region = bq.jackknife_plus(posterior).region({"x": [0.0]}, 0.8)
    np.testing.assert_allclose(region.upper, 1 + errors[33 - 1])


@pytest.mark.parametrize("values", [4, 300, 5000])
def test_chance_repeats_in_discrete_data_are_no_overlap(values):
    rng = np.random.default_rng(0)
    for _ in range(30):
        old, new = rng.integers(values, size=(2, 400), dtype=np.uint64)
        assert overlap({"x": old}, {"x": new}).rows == 0
        assert overlap({"x": old}, {"x": old}).certain
        assert overlap({"x": old}, {"x": old[:300]}).certain or values < 5000


@pytest.mark.slow
def test_saved_and_pickled_predictors_give_the_same_regions(exact, overconfident, bagged, tmp_path):
    def extended(model, seed):
        data = rows(model, seed, 100)
        return data | {"side": np.where(data["x"] > 0, "<b>", "left"), "w": np.exp(data["x"] / 9)}

    warnings.filterwarnings("ignore", ".*effective sample size")
    tempered = bq.recalibrate(overconfident, rows(coin, 3, 100))
    raps = bq.RAPS(penalty=0.2)
    predictors = [
        (line, bq.conformalize(exact, extended(line, 1), "cqr", groups="side", weights="w")),
        (coin, bq.conformalize(tempered, rows(coin, 1), raps, seed=4, by_class=True)),
        (line, bq.conformal_bayes(exact)),
        (line, bq.jackknife_plus(bagged)),
    ]
    for model, predictor in predictors:
        before = vars(predictor.region(extended(model, 2), 0.7))
        predictor.save(tmp_path / "first.nc")
        bq.load(tmp_path / "first.nc").save(tmp_path / "second.nc")
        for copy in (bq.load(tmp_path / "second.nc", model), pickle.loads(pickle.dumps(predictor))):
            np.testing.assert_equal(vars(copy.region(extended(model, 2), 0.7)), before)
    tempered.save(tmp_path / "tempered.nc")
    loaded = bq.load(tmp_path / "tempered.nc", coin)
    assert loaded.factor == tempered.factor
    with pytest.raises(bq.DataError, match="recalibrate"):
        bq.conformalize(loaded, rows(coin, 3, 100))


def test_a_foreign_predictor_cannot_be_saved(given, tmp_path):
    with pytest.raises(bq.DataError, match="Given"):
        bq.conformalize(given, {"y": np.ones(9)}).save(tmp_path / "given.nc")


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1, 3], ids=["right", "misspecified"])
@pytest.mark.parametrize("make", [bq.conformal_bayes, bq.jackknife_plus])
def test_coverage_without_held_out_rows(make, noise):
    rng, coverage = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.normal(size=71)
        y = 1 + x + (noise - 1) * x**2 + noise * rng.normal(size=71)
        train = {"x": x[:39], "y": y[:39]}
        if make is bq.conformal_bayes:
            method = Draws(rng.multivariate_normal(*conjugate(**train), 1000))
        else:
            counts = rng.multinomial(39, np.full(39, 1 / 39), 50)
            fits = [np.polyfit(x[:39], y[:39], 1, w=count**0.5)[::-1] for count in counts]
            method = Draws(np.array(fits), counts)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*effective sample size")
            region = make(bq.fit(line, train, method)).region({"x": x[39:]}, 0.8)
        coverage.append(region.contains(y[39:]).mean())
    print(f"coverage {np.mean(coverage):.3f} +- {np.std(coverage) / 40**0.5:.3f}")
    assert np.mean(coverage) == pytest.approx(0.8, abs=4 * np.std(coverage) / 40**0.5)


def test_rows_that_are_listed_by_class_are_no_drifting_series():
    posterior, rng = near(coin, [2, 0], 0.01), np.random.default_rng(1)
    y = np.repeat([1, 0], 100)
    with warnings.catch_warnings(action="error", category=bq.InferenceWarning):
        bq.conformalize(posterior, {"x": rng.normal(size=200), "y": y})
    with pytest.warns(bq.InferenceWarning, match="in row order"):
        bq.conformalize(posterior, {"x": rng.normal(size=200), "y": y ^ (rng.random(200) < 0.05)})
