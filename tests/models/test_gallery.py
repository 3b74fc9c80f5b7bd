"""Models in common styles go through `compare` unchanged, on data simulated from known values.

Each simulator returns the data, the true parameters, and each row's true log density from SciPy
(None where the rows are coupled).
"""

import importlib

import numpy as np
import pytest
from scipy import special, stats

import bayesuq as bq

TRAIN, TEST = 160, 400
ROWS = TRAIN + TEST


def draw(distribution, random):
    y = distribution.rvs(size=ROWS, random_state=random)
    return y, (distribution.logpdf if hasattr(distribution, "logpdf") else distribution.logpmf)(y)


def varying_slopes(random):
    effect = random.multivariate_normal([3.5, -1], [[1, -0.35], [-0.35, 0.25]], 10)
    cafe, afternoon = random.integers(10, size=ROWS), random.integers(2, size=ROWS)
    wait, density = draw(stats.norm(effect[cafe, 0] + effect[cafe, 1] * afternoon, 0.3), random)
    data = {"wait": wait, "cafe": cafe, "afternoon": afternoon, "num_cafes": 10}
    return data, {"effect": effect, "sigma": 0.3}, density


def reparameterised(random):
    predators, tadpoles = random.integers(2, size=ROWS), random.integers(5, 30, ROWS)
    survivors = random.binomial(tadpoles, special.expit(random.normal(1 - 1.5 * predators, 0.8)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    chances = special.expit(1 - 1.5 * predators + 0.8 * nodes[:, None])
    density = np.log(weights / weights.sum() @ stats.binom(tadpoles, chances).pmf(survivors))
    data = {"predators": predators, "tadpoles": tadpoles, "survivors": survivors}
    return data, {"mean": 1, "slope": -1.5, "spread": 0.8}, density


def scoped(random):
    x = random.normal(size=ROWS)
    y, density = draw(stats.norm(1 + 2 * x, np.exp(0.5 * x - 1)), random)
    return {"x": x, "y": y}, {"mean/b": 2, "log_noise/a": -1, "log_noise/b": 0.5}, density


def censored(random):
    treated = random.integers(2, size=ROWS)
    time, density = draw(stats.expon(scale=np.exp(0.7 * treated)), random)
    # Only training rows are cut short, so that the test rows follow the predictive distribution.
    cut = (time > 2) & (np.arange(ROWS) < TRAIN)
    data = {"treated": treated, "censored": cut.astype(int), "time": np.where(cut, 2, time)}
    return data, {"a": 0, "b": -0.7}, density


def spline(random):
    x = random.uniform(0, 6, ROWS)
    y, density = draw(stats.norm(np.sin(x), 0.2), random)
    return {"x": x, "y": y, "knots": np.linspace(0, 6, 7)}, {"sigma": 0.2}, density


def smoothing(random):
    shocks = random.normal(0, 0.5, ROWS)
    y = 2 + 0.3 * (np.cumsum(shocks) - shocks) + shocks
    return {"y": y}, {"weight": 0.3, "start": 2, "sigma": 0.5}, None


def ordinal(random):
    x, edges = random.normal(size=ROWS), np.array([-np.inf, -1, 0.2, 1.5, np.inf])
    answer = np.digitize(random.logistic(1.2 * x), edges[1:-1])
    density = np.log(
        special.expit(edges[answer + 1] - 1.2 * x) - special.expit(edges[answer] - 1.2 * x)
    )
    return {"x": x, "answer": answer}, {"slope": 1.2, "cutpoints": edges[1:-1]}, density


def zero_inflated(random):
    bait, hours = random.integers(2, size=ROWS), random.uniform(1, 8, ROWS)
    rate = hours * np.exp(0.8 * bait - 0.5)
    catch = random.poisson(rate) * (random.random(ROWS) > 0.3)
    density = np.log(0.3 * (catch == 0) + 0.7 * stats.poisson(rate).pmf(catch))
    data = {"bait": bait, "hours": hours, "catch": catch}
    return data, {"idle": 0.3, "a": -0.5, "b": 0.8}, density


def measurement_error(random):
    age, error = random.normal(size=ROWS), random.uniform(0.2, 1, ROWS)
    rate, density = draw(stats.norm(1 - age, np.hypot(0.8, error)), random)
    return {"age": age, "error": error, "rate": rate}, {"a": 1, "b": -1, "sigma": 0.8}, density


def imputation(random):
    x = random.normal(1, 1, ROWS)
    y, density = draw(stats.norm(1 + 2 * x, 0.5), random)
    x[:TRAIN:8] = np.nan
    return {"x": x, "y": y}, {"centre": 1, "a": 1, "b": 2, "sigma": 0.5}, density


def marginal_gp(random):
    x = random.uniform(0, 10, ROWS)
    covariance = np.exp(-0.5 * (x[:, None] - x) ** 2) + 0.09 * np.eye(ROWS)
    y = np.linalg.cholesky(covariance) @ random.normal(size=ROWS)
    return {"x": x, "y": y}, {"amplitude": 1, "length": 1, "noise": 0.3}, None


def outliers(random):
    x = random.normal(size=ROWS)
    line, wild = stats.norm(1 + 2 * x, 0.5), stats.norm(0, 8)
    y = np.where(random.random(ROWS) < 0.15, draw(wild, random)[0], draw(line, random)[0])
    density = np.log(0.85 * line.pdf(y) + 0.15 * wild.pdf(y))
    return {"x": x, "y": y}, {"a": 1, "b": 2, "sigma": 0.5, "share": 0.15}, density


def monotonic(random):
    schooling, steps = random.integers(5, size=ROWS), np.array([0.1, 0.5, 0.1, 0.3])
    median = np.exp(10 + np.append(0, steps.cumsum())[schooling])
    income, density = draw(stats.lognorm(0.4, scale=median), random)
    return {"schooling": schooling, "income": income}, {"total": 1, "steps": steps}, density


def item_response(random):
    student, question = random.integers(8, size=ROWS), random.integers(5, size=ROWS)
    difficulty = np.linspace(-1.5, 1.5, 5)
    chance = special.expit(random.normal(size=8)[student] - difficulty[question])
    correct = random.binomial(1, chance)
    data = {"student": student, "question": question, "correct": correct}
    data |= {"num_students": 8, "num_questions": 5}
    return data, {"difficulty": difficulty}, stats.bernoulli(chance).logpmf(correct)


QUICK = [scoped]
SLOW = [varying_slopes, reparameterised, censored, spline, smoothing, ordinal, zero_inflated]
SLOW += [measurement_error, imputation, marginal_gp, outliers, monotonic, item_response]


def rows_of(data, rows):
    return {name: value[rows] if np.size(value) == ROWS else value for name, value in data.items()}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize(
    "simulate", QUICK + [pytest.param(simulate, marks=pytest.mark.slow) for simulate in SLOW]
)
def test_model_runs_unchanged(simulate):
    model = importlib.import_module(f"models.{simulate.__name__}").model
    data, truth, density = simulate(np.random.default_rng(0))
    size = 40 if simulate is marginal_gp else TRAIN  # Its cost is cubic in the rows.
    train, test = rows_of(data, slice(size)), rows_of(data, slice(TRAIN, None))
    result = bq.compare(
        model,
        train,
        test,
        methods=["laplace"],
        reference=bq.NUTS(num_chains=2, num_warmup=400, num_draws=500),
    )
    posterior, scores = result.posteriors["nuts"], result.table.loc["nuts"]
    for site, value in truth.items():
        draws = posterior.draws[site]
        assert np.all(abs(draws.mean(axis=0) - value) < 4 * draws.std(axis=0)), site
    if result.table.loc["laplace", "verdict"] == "ok":
        assert result.table.loc["laplace", "mean_error"] < 0.5
    if density is None:
        # One step ahead, or at a point among the training inputs, only the noise is left.
        first = posterior.forecast(rows_of(data, slice(size, size + 1)))
        assert first.std == pytest.approx(truth.get("sigma") or truth["noise"], rel=0.4)
        return
    # Learning p parameters from n rows costs about p / 2n nats; allow three times that, and noise.
    excess = scores["nll"] + density[TRAIN:].mean()
    assert -0.03 < excess < 0.05 + 1.5 * sum(map(np.size, truth.values())) / TRAIN
    assert scores["coverage"] > 0.82
    if posterior.predict(test).kind == "continuous":
        assert scores["coverage"] < 0.97
