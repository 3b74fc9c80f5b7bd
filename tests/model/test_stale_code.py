"""Compiled code is reused just when the model still computes the same."""

import logging
import threading
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint

import bayesuq as bq
from bayesuq._analysis.analysis import rows_of
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._runtime.code_hash import digest
from tests.binding import bind_model

GAIN = 1.0
X = np.array([0.5, 1.0, 2.0])
DATA = {"x": X, "y": 2 * X}


@pytest.fixture
def set_gain(monkeypatch):
    return partial(monkeypatch.setitem, globals(), "GAIN")


def line(link=lambda value: value, family=dist.Normal):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("obs", family(link(slope * x), 1.0), obs=y)

    return model


class AtTwo(bq.Method):
    name = "at_two"

    def run(self, problem, key):
        return bq.Approximation(positions=np.full((1, 4, 1), 2.0))


def gradient(model):
    """At slope 1. For a link `gain * value`, it is -1 + gain (2 - gain) sum(x^2)."""
    return bq.Problem(model, DATA).value_and_grad(np.ones(1))[1][0]


def expected(gain):
    return pytest.approx(-1 + gain * (2 - gain) * np.sum(X**2))


def fingerprint(model):
    return bind(read_source(model, DATA)).structure.fingerprint


def through(callback):
    def model(x, y=None):
        x = jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        line()(x, y)

    return model


@dataclass(eq=False)
class Amplifier:
    gain: float

    def __call__(self, value):
        return self.gain * np.asarray(value)


def test_callbacks_are_told_apart_and_are_not_shared_with_an_object_that_changed():
    first = Amplifier(1.0)
    assert gradient(through(first)) == expected(1)
    first.gain = 4.0
    assert gradient(through(Amplifier(1.0))) == expected(1)
    assert gradient(through(lambda value: 3 * np.asarray(value))) == expected(3)
    assert fingerprint(through(first)) == fingerprint(through(first))


def test_a_callback_that_changed_since_the_fit_is_refused(set_gain):
    posterior = bq.fit(through(lambda value: GAIN * np.asarray(value)), DATA, AtTwo())
    set_gain(4.0)
    with pytest.raises(bq.DataError, match="changed since the fit"):
        posterior.predict(DATA)


@pytest.mark.slow
def test_a_float64_callback_on_large_data_is_right_or_refused():
    x = np.linspace(0, 1, 20_000)
    data, model = {"x": x, "y": 2 * x}, through(Amplifier(1.0))
    try:
        posterior = bq.fit(model, data, "map")
    except bq.UnsupportedModelError as error:
        assert "enable_x64" in str(error)  # noqa: PT017 (it depends on XLA's threads)
        posterior = bq.fit(model, data, "map", dtype="float32")
    assert posterior.draws["slope"].mean() == pytest.approx(2, abs=1e-2)


def with_jvp():
    link = jax.custom_jvp(lambda value: value)
    link.defjvp(lambda primals, tangents: (primals[0], GAIN * tangents[0]))
    return link


def with_jvps():
    link = jax.custom_jvp(jnp.abs)
    link.defjvps(lambda tangent, *_: GAIN * tangent)
    return link


def with_vjp():
    link = jax.custom_vjp(lambda value: value)
    link.defvjp(lambda value: (value, None), lambda _, cotangent: (GAIN * cotangent,))
    return link


@pytest.mark.parametrize("make_link", [with_jvp, with_jvps, with_vjp])
def test_an_edited_rule_gives_the_new_gradient(make_link, set_gain):
    model = line(make_link())
    for gain in (1.0, 3.0):
        set_gain(gain)
        assert gradient(model) == pytest.approx(-1 + gain * np.sum(X**2))


def step(carry, value):
    return carry, GAIN * value


CACHED_BY_JAX = [
    jax.jit(lambda value: GAIN * value),
    jax.checkpoint(lambda value: GAIN * value),
    lambda value: jax.lax.scan(step, None, value)[1],
]


@pytest.mark.parametrize("link", CACHED_BY_JAX)
def test_helpers_whose_traces_jax_keeps_follow_their_globals(link, set_gain):
    assert gradient(line(link)) == expected(1)
    set_gain(3.0)
    assert gradient(line(link)) == expected(3)


def test_a_posterior_is_refused_once_its_jitted_helper_reads_another_value(set_gain):
    posterior = bq.fit(line(CACHED_BY_JAX[0]), DATA, AtTwo())
    set_gain(3.0)
    with pytest.raises(bq.DataError, match="changed since the fit"):
        posterior.predict({"x": np.ones(300)})


def test_an_edited_distribution_gives_the_new_samples(monkeypatch):
    class Own(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, loc, scale):
            self.loc = loc
            super().__init__(jnp.shape(loc))

        def log_prob(self, value):
            return dist.Normal(self.loc).log_prob(value)

        def sample(self, key, sample_shape=()):
            return self.loc

    posterior = bq.fit(line(family=Own), DATA, AtTwo())
    np.testing.assert_allclose(posterior.predict(DATA).sample(1, seed=0)[0], 2 * X)
    monkeypatch.setattr(Own, "sample", lambda self, key, sample_shape=(): self.loc + 1)
    fitted = bq.fit(line(family=Own), DATA, AtTwo())
    np.testing.assert_allclose(fitted.predict(DATA).sample(1, seed=0)[0], 2 * X + 1)
    with pytest.raises(bq.DataError, match="changed since the fit"):
        posterior.predict(DATA)


def test_a_settings_object_that_was_changed_in_place_counts():
    def model(x, settings, y=None):
        line()(settings.gain * x, y)

    posterior = bq.fit(model, {**DATA, "settings": SimpleNamespace(gain=1.0)}, AtTwo())
    settings = SimpleNamespace()
    for settings.gain in (1.0, 3.0):
        predictive = posterior.predict({"x": X, "settings": settings})
        np.testing.assert_allclose(predictive.mean, 2 * settings.gain * X)


def test_a_function_among_a_programs_settings_follows_its_globals(set_gain):
    def apply(problem, value, *, augment):
        return augment(value)

    problem = bq.Problem(line(), DATA)
    for gain in (1.0, 3.0):
        set_gain(gain)
        assert problem.compile(apply, X, quick=True, augment=CACHED_BY_JAX[0]).numpy(X)[1] == gain


@pytest.mark.parametrize(
    "link",
    [
        lambda value: jax.nn.relu(value) + jax.nn.softplus(value) + jax.scipy.special.logit(value),
        lambda value: odeint(lambda state, _: -state, value, jnp.arange(2.0))[1],
        *CACHED_BY_JAX,
    ],
)
@pytest.mark.skipif(
    getattr(jax.config, "jax_custom_jvp3", False),
    reason="The switch hides who wrote a rule, so every rule counts, cautiously, as the user's.",
)
def test_ordinary_models_keep_their_fingerprint_whatever_else_they_change(link):
    calls = []

    def counted(value):
        calls.append(None)
        return link(value)

    assert fingerprint(line(counted)) == fingerprint(line(counted))


def test_a_digest_sees_changes_wherever_code_could_read_them():
    module, lock, table = ModuleType("settings"), threading.Lock(), {"rates": np.zeros(3)}
    module.scale, holder = 1, Amplifier(1.0)
    table["self"] = table

    def function(extra={1, 2}):  # noqa: B006
        logging.getLogger(__name__)
        return [module.scale * holder(table["rates"]) for _ in (lock, extra)]

    changes = [
        lambda: None,
        lambda: setattr(module, "scale", 2),
        lambda: setattr(holder, "gain", 2.0),
        lambda: table["rates"].fill(1),
        lambda: function.__defaults__[0].add(3),
    ]
    found = set()
    for change in changes:
        change()
        found |= {digest(function).text, digest(function).text}
    assert len(found) == len(changes)


def test_models_that_agree_on_the_training_rows_do_not_share_their_row_analysis():
    def by_constant(x, y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("b", dist.Normal()) * x / 5), obs=y)

    def by_length(x, y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("b", dist.Normal()) * x / len(x)), obs=y)

    data = {"x": np.arange(5.0), "y": np.zeros(5)}
    first, second, again = (bind_model(m, data) for m in (by_constant, by_length, by_constant))
    assert first.structure.fingerprint == second.structure.fingerprint
    assert rows_of(first) is rows_of(again)
    assert rows_of(second).reads > rows_of(first).reads
