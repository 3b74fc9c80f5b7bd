"""A model's Gaussian effects, and their Laplace approximation given all the other sites."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.gaussian_field import field_of
from bayesuq._conditioning.precision import (
    MAX_BORDER,
    MAX_WIDTH,
    Sparsity,
    correlate,
    factorise,
    gradient_and_precision,
    grouped_by,
    half_log_determinant,
    whiten,
)
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._rewriting.integrated import WithoutEffects
from bayesuq._runtime.programs import Program

_MAX_NEWTON_STEPS = 100
# Squared sds. The curvature is taken before the last step, which finite differences would see.
_NO_STEP = 1e-11
_SHORT_STEP = 1e5
# Opposite draws that estimate a tilt, and a variance of the log weights that needs none.
_TILT_PAIRS, _EVEN_ENOUGH = 64, 0.3


def field_layouts(bound: BoundModel) -> Iterator[Sparsity]:
    """The Gaussian effects with a sparsity that they may have, if any; and then with none."""
    analysis, names = analysis_of(bound), field_of(bound)
    for axes in analysis.groups(names)[:1]:
        banded = any(map(analysis.is_series, axes))
        sparsity = replace(grouped_by(bound.layout, axes, names), banded=banded)
        is_joint = any(bound.structure.sites[name].family == "CAR" for name in axes)
        if sparsity.width <= MAX_WIDTH and sparsity.border <= MAX_BORDER and not is_joint:
            yield sparsity
    if names:
        yield grouped_by(bound.layout, {}, names)


class Expansion(NamedTuple):
    """The effects' Gaussian given the hyperparameters, and draws from it.

    Attributes:
        mode: (effects,).
        log_joint: The model's log density there.
        log_marginal: The log density of the hyperparameters, by Laplace's method.
        positions: (draws, size) hyperparameters and effects, in the model's coordinates.
        log_ratios: (draws,) the model's density over the Gaussian's. The mean ratio is unbiased
            for the density of the hyperparameters.
    """

    mode: np.ndarray
    log_joint: float
    log_marginal: float
    positions: np.ndarray
    log_ratios: np.ndarray


def _newton_step(
    bound: BoundModel, position: Any, effects: Any, noise: Any, damping: Any, tilt: Any, data: Batch
) -> Any:
    """The log density before a step, after it, and at draws round its end; and what made those."""
    coordinates, model = bound.coordinates, bound.source.function
    assert isinstance(coordinates, WithoutEffects)
    given, sparsity = coordinates.given(model, position, data), coordinates.solver.sparsity

    def joint(effects: Any) -> Any:
        return given.log_density(sparsity.unpack(effects))

    gradient, precision = gradient_and_precision(joint, effects, sparsity, coordinates.solver.work)
    factor = factorise(precision.damped(damping))
    white = whiten(factor, gradient)
    tilts = {name: block.read(tilt) for name, block in coordinates.inner.layout.items()}
    drawn = white + whiten(factor, sparsity.pack(tilts)) + noise
    ends = effects + jax.vmap(lambda w: correlate(factor, w))(jnp.vstack([white, drawn]))
    values = jax.vmap(joint)(jnp.vstack([effects, ends]))
    positions = jax.vmap(lambda draw: given.position(sparsity.unpack(draw)))(ends[1:])
    return values, white @ white, half_log_determinant(factor), ends[0], positions


@dataclass(frozen=True)
class LatentField:
    """Newton's method on the effects of a model in `WithoutEffects` coordinates, for any thread.

    Attributes:
        tilt: A gradient in the model's coordinates. Draws are centred a Newton step along it.
    """

    bound: BoundModel
    program: Program
    noise_shape: tuple[int, int]
    is_quadratic: bool
    tilt: np.ndarray | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, bound: BoundModel, size: int, num_draws: int, is_quadratic: bool) -> "LatentField":
        examples = np.zeros(bound.size), np.zeros(size), np.zeros((num_draws, size)), np.float64(0)
        return cls(
            bound,
            bound.compile(_newton_step, *examples, np.zeros(bound.size + size), bound.data),
            (num_draws, size),
            is_quadratic,
        )

    def step(self, position: Any, effects: Any, noise: Any, damping: float) -> tuple[Any, ...]:
        """As `_newton_step`."""
        tilt = np.zeros(len(position) + len(effects)) if self.tilt is None else self.tilt
        arguments = position, effects, noise, np.float64(damping), tilt
        return self.program.numpy(*arguments, self.bound.data)

    def centred_on_mean(self, position: np.ndarray, mode: np.ndarray) -> Self:
        """With the tilt that evens out the weights at `position`, if they need it and it does.

        Counts and labels skew each effect, so its mean is not its mode. Over hundreds of effects,
        that gap is most of the weights' variance. The Gaussian's mean gradient points there.
        """
        if self.is_quadratic:
            return self
        shape = -(-_TILT_PAIRS // self.noise_shape[0]), *self.noise_shape
        halves = np.random.default_rng(0).standard_normal(shape)

        def draws(of: LatentField, noises: np.ndarray) -> tuple[float, np.ndarray]:
            found = [each for noise in noises if (each := of.expand(position, mode, noise))]
            if len(found) < len(noises):
                return np.nan, np.zeros(0)
            return np.var([e.log_ratios for e in found]), np.vstack([e.positions for e in found])

        variance, first = draws(self, halves)
        if not variance > _EVEN_ENOUGH:
            return self
        coordinates = self.bound.coordinates
        assert isinstance(coordinates, WithoutEffects)
        whole = replace(self.bound, coordinates=coordinates.inner)
        gradients = [whole.value_and_grad(each)[1] for each in (*first, *draws(self, -halves)[1])]
        tilted = replace(self, tilt=np.mean(gradients, axis=0))
        # On fresh noise, since the tilt has fitted some of the first.
        fresh = np.random.default_rng(1).standard_normal(shape)
        return tilted if draws(tilted, fresh)[0] < variance else self

    def expand(
        self,
        position: np.ndarray,
        start: np.ndarray,
        noise: np.ndarray | None = None,
        tolerance: float | None = None,
    ) -> Expansion | None:
        """Round the mode that `start` leads to; `None` if there is none.

        `noise` is standard normal. The search ends with a step that gains what the Gaussian
        foretold, to within `tolerance`; or by default with a step of all but nothing.
        """
        noise, damping = np.zeros(self.noise_shape) if noise is None else noise, 0.0
        for _ in range(_MAX_NEWTON_STEPS):
            values, decrement, half_log_det, end, positions = self.step(
                position, start, noise, damping
            )
            rounding = 1e-13 * (abs(values[0]) + 1)
            if not np.isfinite(values[0]):
                return None
            gain = values[1] - values[0]
            if tolerance is None:
                # A first step from far off may lose digits that differences would need.
                has_arrived = decrement < (_SHORT_STEP if self.is_quadratic else _NO_STEP)
            else:
                has_arrived = abs(gain - decrement / 2) <= tolerance + rounding
            if not gain >= -rounding:
                damping = max(10 * damping, 0.01)
            elif damping or not has_arrived:
                start, damping = end, damping / 10 if damping > 0.005 else 0.0
            else:
                volume = len(start) / 2 * math.log(2 * math.pi) - half_log_det
                log_ratios = values[2:] + volume + (noise**2).sum(axis=1) / 2
                return Expansion(end, values[1], values[1] + volume, positions, log_ratios)
        return None

    def agrees_with(self, original: BoundModel, position: np.ndarray, mode: np.ndarray) -> bool:
        """Whether the model has this density at the mode, and this curvature in some direction."""
        noise = np.zeros(self.noise_shape)
        noise[0] = 0.02 * np.random.default_rng(0).standard_normal(len(mode))
        noise[1] = -noise[0]
        found = self.expand(position, mode, noise)
        if found is None:
            return False
        height = np.mean([original.value_and_grad(side)[0] for side in found.positions[:2]])
        fall = noise[0] @ noise[0] / 2
        return bool(abs(found.log_joint - fall - height) < 2e-4 * fall + 1e-10 * abs(height))
