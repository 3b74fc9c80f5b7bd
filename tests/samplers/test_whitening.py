import numpy as np
import pytest

from bayesuq._methods.sampling.whitening import (
    Whitening,
    learn_whitening,
    stacked_operands,
    unwhiten,
)


def learn(positions, gradients):
    return learn_whitening(positions, gradients, Whitening.diagonal(np.ones(positions.shape[-1])))


@pytest.mark.parametrize("seed", range(10))
def test_any_gaussian_is_whitened_from_a_few_points_that_are_not_its_draws(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(2, 12)
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    root = 10 ** rng.uniform(-5, 5, (size, 1)) * rotation * 10 ** rng.uniform(-2, 2, size)
    white = rng.uniform(3, 4, (2, 30, size))
    whitening = learn(white @ root.T, -white @ np.linalg.inv(root))
    sds = np.linalg.svdvals(np.linalg.solve(root, whitening.offsets(np.eye(size)).T))
    assert np.abs(np.log(sds)).max() < np.log(1.6)


def test_fewer_draws_than_dimensions_undo_most_of_a_strong_correlation():
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(800, 2)))[0].T
    truth = Whitening(10 ** rng.uniform(-3, 3, 800), directions, np.array([30, 1 / 30]))
    white = rng.normal(size=(4, 60, 800))
    found = learn(truth.offsets(white), truth.gradients(-white))
    root = truth.offsets(np.eye(800))
    assert np.linalg.cond(np.linalg.solve(root.T, found.offsets(np.eye(800)).T)) < 900 / 30


def test_noise_is_not_taken_for_correlation():
    positions = np.random.default_rng(0).logistic(size=(4, 40, 500))
    assert len(learn(positions, -np.tanh(positions / 2)).stretch) == 0


def test_what_did_not_move_keeps_its_scale():
    positions = np.random.default_rng(0).normal(size=(1, 20, 2)) * [3, 0] + 0.1
    assert learn(positions, -positions / 9).scale == pytest.approx([3, 1])


@pytest.mark.parametrize("size", [5, 200])
def test_compiled_operands_and_gradients_agree_with_the_map(size):
    rng = np.random.default_rng(size)
    directions = np.linalg.qr(rng.normal(size=(size, 3)))[0].T
    whitening = Whitening(rng.lognormal(size=size), directions, rng.lognormal(size=3))
    move, gradient = rng.normal(size=(2, size))
    operands = stacked_operands([Whitening.diagonal(np.ones(size)), whitening])
    offset = unwhiten([array[1] for array in operands], move)
    assert offset == pytest.approx(whitening.offsets(move))
    assert offset @ whitening.gradients(gradient) == pytest.approx(move @ gradient)
