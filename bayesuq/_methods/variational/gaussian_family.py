"""What `MeanField` and `FullRank` share: choosing an optimiser, and drawing from the result."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.starts import initial_positions
from bayesuq._diagnostics.importance import CHECK_DRAWS
from bayesuq._methods.approximating import RewritingApproximation
from bayesuq._methods.base import Approximation
from bayesuq._methods.variational.densities import Augment, Batching
from bayesuq._methods.variational.fixed_draws import (
    MAX_DENSE,
    MAX_SAMPLE,
    Gaussian,
    GaussianFit,
    fit_on_fixed_draws,
)
from bayesuq._methods.variational.noisy_descent import NoisyDescent, StepPlan
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.rewrite import Loss
from bayesuq._seeds import generator, split_key

_DEFAULT_STEPS = 20_000


@dataclass(frozen=True, kw_only=True)
class GaussianFamily(RewritingApproximation):
    """The settings of both methods, which document them."""

    num_draws: int = 1000
    num_steps: int | None = None
    batch_size: int | None = None
    augment: Augment | None = None

    @property
    def _allowed(self) -> frozenset[Loss]:
        """Every rewrite would make the density read all rows at once."""
        return super()._allowed if self._takes_padding else frozenset()

    @property
    def _takes_padding(self) -> bool:
        return self.batch_size is None and self.augment is None


def fit_gaussian(
    bound: BoundModel, key: np.ndarray, settings: GaussianFamily, *, dense: bool
) -> Approximation:
    """Maximise the ELBO over diagonal or `dense` Gaussians on the unconstrained parameters."""
    batching = Batching.checked(bound, settings.batch_size, settings.augment)
    num_draws, num_steps = settings.num_draws, settings.num_steps
    fit_key, anneal_key, draw_key = split_key(key, 3)
    pairs = max(64, 4 * _batches(bound, batching))
    # A network has the freedom to fit the particular draws of a fixed sample.
    if bound.treatment.train_stochastically or pairs * bound.size > MAX_SAMPLE:
        start = Gaussian(initial_positions(bound, fit_key, 1)[0], np.full(bound.size, 0.01))
        result = _anneal(bound, anneal_key, batching, start, 1.0, dense, num_steps)
    elif dense and bound.size > MAX_DENSE:
        start = fit_on_fixed_draws(bound, fit_key, batching, dense=False, num_steps=None).gaussian
        result = _anneal(bound, anneal_key, batching, start, start.scale, dense, num_steps)
    else:
        result = fit_on_fixed_draws(bound, fit_key, batching, dense=dense, num_steps=num_steps)
    gaussian, checks, info, ends = result

    checked, notes = importance_plan(bound, batching, num_draws)
    noise = generator(draw_key).standard_normal((checked or num_draws, bound.size))
    return Approximation(
        gaussian.draw(noise).astype(bound.dtype, copy=False)[None],
        log_q=-0.5 * np.einsum("ij,ij->i", noise, noise)[None] if checked else None,
        num_draws=num_draws,
        abandoned=ends,
        checks=checks,
        notes=notes,
        info=info,
    )


def importance_plan(
    bound: BoundModel, batching: Batching, num_draws: int
) -> tuple[int | None, tuple[str, ...]]:
    """How many draws to check by importance sampling; or `None`, with a note that says why."""
    if not bound.treatment.interpret_parameters:
        return None, ("Pareto k is left out: a network is judged on predictions, not weights.",)
    if batching.augment is not None:
        return None, ("Pareto k is left out: augmentation changes the posterior that is aimed at.",)
    return max(num_draws, min(CHECK_DRAWS, 2 * MAX_SAMPLE // bound.size)), ()


def plain_schedule(bound: BoundModel, batching: Batching, num_steps: int | None) -> StepPlan:
    """Adam's schedule for parameters of about unit scale."""
    window = max(500, _batches(bound, batching))
    return StepPlan(0.01, window, num_steps or max(_DEFAULT_STEPS, 10 * window))


def _batches(bound: BoundModel, batching: Batching) -> int:
    return (bound.num_rows or 0) // batching.size if batching.size else 1


def _anneal(
    bound: BoundModel,
    key: np.ndarray,
    batching: Batching,
    start: Gaussian,
    unit: float | np.ndarray,
    dense: bool,
    num_steps: int | None,
) -> GaussianFit:
    """Fit by stochastic gradients from the diagonal `start`, moving the mean by `unit`s."""
    size = bound.size
    parameters = np.concatenate([start.mean, np.log(start.scale), np.zeros(dense * size**2)])
    frame = np.ones(len(parameters))
    frame[:size] = unit
    descent = NoisyDescent(bound, _PairLoss(), batching, frame_shape=frame.shape, particles=1)
    schedule = plain_schedule(bound, batching, num_steps)
    parameters, checks, info = descent.minimise(parameters, key, frame, schedule)
    mean, log_scale, shear = np.split(parameters, [size, 2 * size])
    scale = np.exp(log_scale)
    if dense:
        scale = scale[:, None] * (np.eye(size) + np.tril(shear.reshape(size, size), -1) / size**0.5)
    return GaussianFit(Gaussian(mean, scale), checks, info)


@dataclass(frozen=True)
class _PairLoss:
    """The negative ELBO on an antithetic pair, which cancels most of the noise in the scales."""

    def __call__(self, bound: BoundModel, parameters: Any, key: Any, data: Any) -> Any:
        size = bound.size
        mean, log_scale, shear = jnp.split(parameters, [size, 2 * size])
        noise = jax.random.normal(key, (size,), mean.dtype)
        if shear.size:
            # The divisor keeps a row's many small steps from adding up to a large one.
            noise += jnp.tril(shear.reshape(size, size), -1) @ noise / size**0.5
        step = jnp.exp(log_scale) * noise
        values = jax.vmap(bound.log_density, (0, None))(jnp.stack([mean + step, mean - step]), data)
        return -values.mean() - log_scale.sum() - size * (1 + jnp.log(2 * jnp.pi)) / 2
