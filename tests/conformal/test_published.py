"""Results on real data. `pytest -m slow -rP` prints the figures in docs/conformal.md."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from sklearn.datasets import load_diabetes, load_digits

import bayesuq as bq

pytestmark = pytest.mark.slow


def summarise(results):
    means = {}
    for name, values in results.items():
        means[name], error = np.mean(values, axis=0), np.std(values, axis=0) / len(values) ** 0.5
        print(name, means[name].round(3), "+-", error.round(3))
    return means


def test_conformal_bayes_mends_the_misspecified_diabetes_model():
    """Fong and Holmes (2021), with their prior that makes the noise far too small."""

    def model(x, y=None):
        b = numpyro.sample("b", dist.Gamma(1, 1))
        w = numpyro.sample("w", dist.Laplace(0, b).expand([x.shape[1]]))
        intercept = numpyro.sample("intercept", dist.ImproperUniform(dist.constraints.real, (), ()))
        noise = numpyro.sample("noise", dist.HalfNormal(0.02))
        numpyro.sample("y", dist.Normal(intercept + x @ w, noise), obs=y)

    x, y = ((a - a.mean(axis=0)) / a.std(axis=0) for a in load_diabetes(return_X_y=True))
    rng, results, warned = np.random.default_rng(0), {"credible": [], "conformal": []}, 0
    for seed in range(20):
        train, test = ({"x": x[i], "y": y[i]} for i in np.split(rng.permutation(len(y)), [309]))
        posterior = bq.fit(model, train, seed=seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bq.InferenceWarning)
            conformal = bq.conformal_bayes(posterior).region(test, 0.8)
        warned += bool(caught)
        for name, region in zip(
            results, (posterior.predict(test).region(0.8), conformal), strict=True
        ):
            results[name].append((region.contains(test["y"]).mean(), region.sizes.mean()))
    print("splits with a warning:", warned)
    means = summarise(results)
    assert means["credible"][0] == pytest.approx(0.56, abs=0.04)
    assert means["conformal"][0] == pytest.approx(0.81, abs=0.035)
    assert means["conformal"][1] == pytest.approx(1.87, abs=0.05)


def test_label_sets_on_digits_are_small():
    def model(x, y=None):
        w = numpyro.sample("w", dist.Normal().expand([64, 10]))
        b = numpyro.sample("b", dist.Normal().expand([10]))
        numpyro.sample("y", dist.Categorical(logits=x @ w + b), obs=y)

    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    train, rest = np.split(rng.permutation(len(y)), [900])
    posterior = bq.fit(model, {"x": x[train] / 16, "y": y[train]}, "map")
    results = {score: [] for score in ("lac", "aps", "raps", "aps_classic")}
    for seed in range(20):
        held_out, test = (
            {"x": x[i] / 16, "y": y[i]} for i in np.array_split(rng.permutation(rest), 2)
        )
        for score, values in results.items():
            sets = bq.conformalize(posterior, held_out, score, seed=seed).region(test, 0.95)
            values.append(
                [m.mean() for m in (sets.contains(test["y"]), sets.sizes, sets.sizes == 0)]
            )
    means = summarise(results)
    for score, most in {"lac": 1.1, "aps": 1.7, "raps": 1.7}.items():
        assert means[score][0] == pytest.approx(0.95, abs=0.01)
        assert means[score][1] < most
    assert means["aps_classic"][0] > 0.99
