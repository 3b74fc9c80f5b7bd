import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayesuq._methods.sampling.trajectories import (
    Move,
    fixed_length,
    no_u_turn,
    pack,
    unpack,
)

COUNT = 40_000
SCALES = np.array([0.5, 1.0, 2.0])


def log_density(position):
    """Independent logs of Gamma(2, 1) variables, each in its own unit."""
    return jnp.sum(2 * position / SCALES - jnp.exp(position / SCALES))


def exact_draws(rng):
    return SCALES * np.log(rng.gamma(2, size=(COUNT, 3)))


def step_all(transition, length, positions, rng, step_size, min_states=0, max_states=np.inf):
    def one(position, momentum, word):
        density = jax.value_and_grad(log_density)
        value, gradient = density(position)
        start = pack(position, momentum, gradient, value, momentum @ momentum / 2 - value)
        return transition(density, start, Move(step_size, word, min_states, max_states), length)

    words = rng.integers(2**32, size=COUNT, dtype=np.uint32)
    outcome = jax.jit(jax.vmap(one))(positions, rng.normal(size=positions.shape), words)
    return np.asarray(unpack(outcome.point)[0]), jax.device_get(outcome)


@pytest.mark.parametrize(
    ("transition", "length", "bounds"),
    [
        (no_u_turn, 6, {}),
        (no_u_turn, 6, {"min_states": 5, "max_states": 16}),
        (fixed_length, 5, {}),
    ],
)
def test_a_transition_is_reversible(transition, length, bounds):
    # Steps this long reject often, so a wrong weight or a one-sided stopping rule would show.
    rng = np.random.default_rng(0)
    before = exact_draws(rng)
    after, outcome = step_all(transition, length, before, rng, 0.5, **bounds)
    assert 0.4 < outcome.acceptance_rate.mean() < 0.85
    for column in (after / SCALES).T:
        assert stats.kstest(np.exp(column), stats.gamma(2).cdf).pvalue > 1e-3
    # Detailed balance makes (before, after) exchangeable.
    skew = np.tanh(before) ** 2 * np.tanh(after) - np.tanh(after) ** 2 * np.tanh(before)
    assert stats.ttest_1samp(skew, 0).pvalue.min() > 1e-3


@pytest.mark.long
def test_trees_are_like_those_of_blackjax():
    rng = np.random.default_rng(1)
    before = exact_draws(rng).astype(np.float32)
    after, ours = step_all(no_u_turn, 8, before, rng, 0.1)
    sampler = blackjax.nuts(log_density, 0.1, np.ones(3, np.float32), max_num_doublings=8)
    keys = jax.random.split(jax.random.key(0), COUNT)
    state, theirs = jax.jit(jax.vmap(lambda k, x: sampler.step(k, sampler.init(x))))(keys, before)
    theirs = jax.device_get(theirs)
    assert ours.num_steps.mean() == pytest.approx(theirs.num_integration_steps.mean(), rel=0.02)
    assert ours.acceptance_rate.mean() == pytest.approx(theirs.acceptance_rate.mean(), abs=0.002)
    jumps = [np.mean((end - before) ** 2, axis=0) for end in (after, np.asarray(state.position))]
    assert jumps[0] == pytest.approx(jumps[1], rel=0.05)
