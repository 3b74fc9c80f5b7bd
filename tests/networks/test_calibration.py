"""Networks are calibrated on rows that they have not seen, at their defaults."""

from functools import cache

import flax.linen as nn
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from sklearn.datasets import load_digits

import bayesuq as bq
from bayesuq._methods.held_out.adjustments import HeldOutLoss
from bayesuq._methods.held_out.folds import Fold, split_rows, validation_batches
from tests.binding import bind_model

pytestmark = pytest.mark.filterwarnings("error::bayesuq.InferenceWarning")
slow = pytest.mark.slow


def trained(rows, outputs, steps, decay=0.0):
    """A module with 32 hidden units and its variables; a regression if it has one output."""
    module = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(outputs)])
    adam = optax.adamw(0.01, weight_decay=decay)

    def loss(variables):
        found = module.apply(variables, rows["x"])
        if outputs == 1:
            return optax.squared_error(found[:, 0], rows["y"]).mean()
        return optax.softmax_cross_entropy_with_integer_labels(found, rows["y"]).mean()

    def step(carried, _):
        updates, state = adam.update(jax.grad(loss)(carried[0]), carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    start = module.init(jax.random.key(0), rows["x"][:1])
    return module, jax.lax.scan(step, (start, adam.init(start)), length=steps)[0][0]


def noisy_classes(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 10))
    return {"x": x, "y": (1.5 * x[:, :3] + random.gumbel(size=(rows, 3))).argmax(axis=1)}


def curve(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 8))
    return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1] / 2 + 0.5 * random.normal(size=rows)}


@cache
def overfitted_classifier():
    train = noisy_classes(300, 0)
    return trained(train, 3, 400), train, noisy_classes(2000, 1)


@cache
def digits_classifier():
    x, y = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(y)), [1200])
    train, test = ({"x": x[part] / 16, "y": y[part]} for part in parts)
    return trained(train, 10, 400, decay=0.05), train, test


@cache
def overfitted_regression():
    train = curve(200, 0)
    return bq.Network(*trained(train, 1, 600), likelihood="normal"), train


def nll(posterior, test):
    return -posterior.predict(test).log_prob(test["y"]).mean()


def coverage(posterior):
    test = curve(2000, 99)
    return posterior.predict(test).region(level=0.9).contains(test["y"]).mean()


@pytest.mark.parametrize(
    ("case", "layers"),
    [
        (overfitted_classifier, "last"),
        pytest.param(overfitted_classifier, None, marks=slow),
        pytest.param(digits_classifier, None, marks=slow),
    ],
)
@pytest.mark.slow
def test_the_default_is_as_good_as_the_best_fixed_prior(case, layers):
    arguments, train, test = case()
    *fixed, default = (
        nll(bq.fit(bq.Network(*arguments, layers=layers, prior_scale=s), train, "laplace"), test)
        for s in (0.03, 1.0, 10.0, None)
    )
    assert default < min(fixed) + 0.05 < max(fixed) - 0.1


@slow
def test_validation_rows_take_the_place_of_retraining():
    arguments, train, test = overfitted_classifier()
    network = bq.Network(*arguments)
    posterior = bq.fit(network, train, bq.Laplace(validation=noisy_classes(200, 2)))
    assert nll(posterior, test) < nll(bq.fit(network, train, "laplace"), test) + 0.05
    assert any("The validation rows set" in note for note in posterior.diagnostics.notes)


@slow
def test_the_ready_network_covers_nine_rows_in_ten():
    # The noise of 120 rows is known to 6.5%, which is 0.022 in coverage.
    found = [coverage(bq.fit(bq.MLP(), curve(120, s), "laplace", seed=s)) for s in range(40, 45)]
    assert np.mean(found) == pytest.approx(0.9, abs=0.03)
    assert found == pytest.approx([0.9] * 5, abs=0.07)


@slow
@pytest.mark.parametrize(
    "method", ["laplace", bq.Laplace(validation=curve(300, 1)), "swag", "map"], ids=range(4)
)
def test_a_trained_regression_gets_the_noise_of_new_rows(method):
    assert coverage(bq.fit(*overfitted_regression(), method)) == pytest.approx(0.9, abs=0.06)


def plain(x, y=None):
    first = numpyro.sample("first", dist.Normal().expand([8, 4]).to_event())
    second = numpyro.sample("second", dist.Normal().expand([4]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("obs", dist.Normal(jax.numpy.tanh(x @ first) @ second, noise), obs=y)


def test_the_best_noise_is_the_root_mean_square_error():
    bound, rows = bind_model(plain, curve(40, 0)), curve(50, 1)
    position = np.random.default_rng(0).normal(size=bound.size)
    first, second = (bound.layout[name].read(position) for name in ("first", "second"))
    rows["y"][:5] = np.nan
    error = np.sqrt(np.nanmean((rows["y"] - np.tanh(rows["x"] @ first) @ second) ** 2))
    with jax.enable_x64():
        folds = [Fold(bound, position, validation_batches(bound, rows))]
        change, loss = HeldOutLoss(folds, True).without_spread()
    assert np.exp(change.levels) == pytest.approx([error], rel=0.01)
    assert loss == pytest.approx(np.log(2 * np.pi * np.e * error**2) / 2, abs=1e-3)


def test_folds_share_out_the_rows_that_have_weight():
    weights = np.arange(40.0) % 3
    bound = bind_model(plain, curve(40, 0)).with_data({}, weights)
    held = split_rows(bound, np.random.default_rng(0), bound.size)
    assert (held.sum(axis=0) == (weights > 0)).all()


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (curve(40, 0), "holds the training rows"),
        (curve(5, 1), "has 5 rows"),
        ({"x": curve(20, 1)["x"]}, "validation"),
        ({"x": np.ones((20, 3)), "y": np.ones(20)}, "validation"),
    ],
)
def test_bad_validation_rows_are_refused(validation, message):
    with pytest.raises(bq.DataError, match=message):
        bq.fit(plain, curve(40, 0), bq.Laplace(validation=validation))


def test_validation_is_never_ignored():
    rows = curve(40, 1)
    with pytest.raises(bq.DataError, match="no hidden layer"):
        bq.fit(plain, curve(40, 0), bq.Laplace(validation=rows), network=False)
    with pytest.raises(bq.DataError, match="nothing to tune"):
        bq.fit(
            plain, curve(40, 0), bq.Laplace(validation=rows, tune_prior=False, tune_scales=False)
        )


@pytest.mark.parametrize("method", ["laplace", "map"])
def test_too_few_rows_to_hold_out_are_refused(method):
    with pytest.raises(bq.UnsupportedModelError, match="at least 10"):
        bq.fit(plain, curve(8, 0), method)


@slow
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("method", [bq.Laplace(tune_prior=False), bq.MAP(validation_fraction=0)])
def test_the_remedies_for_too_few_rows_work(method):
    assert np.isfinite(nll(bq.fit(plain, curve(8, 0), method), curve(8, 0)))


@slow
def test_a_fit_that_retraining_cannot_reach_is_refused():
    class Wave(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jax.numpy.sin(nn.Dense(1, use_bias=False)(x))

    random = np.random.default_rng(0)
    x = random.normal(size=(200, 3))
    variables = {"Dense_0": {"kernel": np.array([[30.0], [-20.0], [10.0]], "float32")}}
    y = Wave().apply({"params": variables}, x)[:, 0] + 0.1 * random.normal(size=200)
    train, held = ({"x": x[part], "y": y[part]} for part in (slice(100), slice(100, None)))
    network = bq.Network(Wave(), variables, likelihood="normal")
    with pytest.raises(bq.InferenceError, match="validation=rows"):
        bq.fit(network, train, "laplace")
    found = bq.fit(network, train, bq.Laplace(validation=held)).predict(held)
    assert np.sqrt(found.aleatoric_variance.mean()) == pytest.approx(0.1, rel=0.25)
