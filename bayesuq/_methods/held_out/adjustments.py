"""The held-out loss of linearised networks, and the changes to their outputs that minimise it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from bayesuq._errors import InferenceError
from bayesuq._families.linearisation import free_parameters
from bayesuq._methods.held_out.folds import Fold
from bayesuq._methods.held_out.noise import Noise
from bayesuq._methods.optimising.perturbations import location_scale
from bayesuq._model.bound import BoundModel

# Nats that each factor of e in the spread must gain, so that chance alone seldom changes it.
_SPREAD_PRICE = 1.5
# The same for noise that varies between rows as much as the network says.
_VARIATION_PRICE = 4.0
_ROUNDING = 0.01
# Rows say little of how their error divides into noise and spread. This is the sd, in logs, by
# which the noise is expected to differ from the whole error.
_NOISE_SD = 0.3
_LOG_SPREADS = np.arange(-8.0, 6.5, 0.5)
_LOG_NOISES = np.arange(-2.0, 20.0)
_LOG_STRETCHES = (-5.0, 0.0)
_MAX_EVALUATIONS = 80
# The noise, the spread and the prior.
_NUM_TUNED = 3


class Adjustment(NamedTuple):
    """A change to a network's outputs.

    Attributes:
        log_spread: Of the factor on each draw's departure from the network's own outputs.
        log_stretch: Of the factor on its logits.
        log_noise: Of the factor on every scale.
        variation: The share that is kept of how the log scale varies between rows.
        levels: (outputs,) the mean log scale of each value in a row, before `log_noise`.
    """

    log_spread: Any
    log_stretch: Any
    log_noise: Any
    variation: Any
    levels: Any

    @classmethod
    def of(cls, vector: Any) -> "Adjustment":
        return cls(vector[0], vector[1], vector[2], vector[3], vector[4:])


def is_logits(path: Any) -> bool:
    """Whether a leaf of `free_parameters` holds logits."""
    return getattr(path[-1], "key", None) in ("logits", "probs")


def row_parameters(bound: BoundModel, position: Any, batch: Any) -> dict[str, Any]:
    """The unconstrained parameters of each site of the rows. Traceable."""
    sites = bound.sites(position, batch)
    return {n: free_parameters(sites[n].distribution)[0] for n in bound.structure.row_sites}


def _outputs(bound: BoundModel, position: Any, moves: Any, batch: Any) -> tuple[Any, Any]:
    """The rows' parameters, and how they change along each of `moves` (draws, size)."""
    if moves is None:
        return row_parameters(bound, position, batch), None
    free, change = jax.linearize(lambda point: row_parameters(bound, point, batch), position)
    return free, jax.lax.map(change, moves)


def _loss(
    bound: BoundModel, vector: Any, own_levels: Any, outputs: Any, position: Any, batch: Any
) -> tuple[Any, Any]:
    """The negative log density of the rows under an `Adjustment`, and its gradient."""
    sites, (free, changes) = bound.sites(position, batch), outputs

    def of_site(name: str, change: Adjustment, levels: Any) -> jax.Array:
        site, rebuild = sites[name], free_parameters(sites[name].distribution)[1]

        def adjusted(path: Any, leaf: Any) -> Any:
            if levels is not None and getattr(path[-1], "key", None) == "scale":
                return levels[0] + change.log_noise + change.variation * (leaf - levels[1])
            return leaf * jnp.exp(change.log_stretch) if is_logits(path) else leaf

        def log_prob(parameters: Any) -> jax.Array:
            return replace(site, distribution=rebuild(parameters), scale=1.0).log_prob

        centre = jax.tree.map_with_path(adjusted, free[name])
        if changes is None:
            return -jnp.sum(jnp.where(site.weight > 0, site.weight * log_prob(centre), 0))
        spread = jnp.exp(change.log_spread)

        def at(step: Any) -> jax.Array:
            return log_prob(jax.tree.map(lambda c, s: c + spread * s, centre, step))

        steps = jax.tree.map(lambda step: jnp.concatenate([step, -step]), changes[name])
        each = jax.vmap(at)(steps)
        mixed = jax.nn.logsumexp(each, axis=0) - np.log(len(each))
        return -jnp.sum(jnp.where(site.weight > 0, site.weight * mixed, 0))

    def total(vector: jax.Array) -> jax.Array:
        change, start, found = Adjustment.of(vector), 0, jnp.zeros(())
        for name in bound.structure.row_sites:
            shape, levels = sites[name].log_prob.shape[1:], None
            if len(own_levels) and location_scale(sites[name]):
                span = slice(start, start := start + int(np.prod(shape)))
                levels = change.levels[span].reshape(shape), own_levels[span].reshape(shape)
            found += of_site(name, change, levels)
        return found

    return jax.value_and_grad(total)(vector)


class HeldOutLoss:
    """The loss of some folds on their held-out rows, as a function of an `Adjustment`.

    Args:
        folds: The networks and their rows.
        has_noise: Whether the rows' scales may be adjusted.
        moves: For each fold, (draws, size) steps from its position, which are taken both ways.
            Without them each network predicts alone.
    """

    def __init__(
        self, folds: Sequence[Fold], has_noise: bool, moves: Iterable[np.ndarray] | None = None
    ) -> None:
        self._bound = bound = folds[0].bound
        self._blocks, levels = [], []
        unmoved: list[Any] = [None] * len(folds)
        each: Iterable[Any] = moves or unmoved
        for fold, steps in zip(folds, each, strict=True):
            levels.append(Noise(fold.bound, fold.position).levels if has_noise else np.zeros(0))
            position = fold.position.astype(bound.dtype)
            for batch in fold.batches:
                inputs = (position, steps, batch)
                outputs = bound.compile(_outputs, *inputs, quick=steps is None)(*inputs)
                block = (levels[-1].astype(bound.dtype), outputs, position, batch)
                self._blocks.append((np.log(fold.stretch), block))
        self._unchanged = np.concatenate([[0, 0, 0, 1], np.mean(levels, axis=0)])
        example = (self._unchanged.astype(bound.dtype), *self._blocks[0][1])
        self._program = bound.compile(_loss, *example, quick=moves is None)
        weights = np.concatenate([batch.weights for fold in folds for batch in fold.batches])
        self._total, self._count = float(weights.sum()), np.count_nonzero(weights)

    def _evaluate(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(vector))
        for log_stretch, inputs in self._blocks:
            own = vector + log_stretch * (np.arange(len(vector)) == 1)
            found = self._program.numpy(own.astype(self._bound.dtype), *inputs)
            value, gradient = value + float(found[0]), gradient + found[1]
        return (value, gradient) if np.isfinite([value, *gradient]).all() else (np.inf, 0 * vector)

    def without_spread(self) -> tuple[Adjustment, float]:
        """The best noise, or softening of the logits, and the loss for each row that it leaves."""
        start, bounds = self._unchanged.copy(), [(0.0, 0.0), _LOG_STRETCHES, (0.0, 0.0), (0.0, 1.0)]
        if len(start) > len(bounds):
            # The noise of a network that fits its rows exactly may be a million times too small.
            start[3] = 0
            shifts = _LOG_NOISES[:, None] * (np.arange(len(start)) >= len(bounds))
            start = min(start + shifts, key=lambda vector: self._evaluate(vector)[0])
        bounds += [(level - 20, level + 20) for level in start[len(bounds) :]]
        prices = _VARIATION_PRICE * (np.arange(len(start)) == 3) * (len(start) > 4)

        def priced(vector: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._evaluate(vector)
            return value + prices @ vector, gradient + prices

        vector, loss = _minimised(priced, start, bounds)
        return Adjustment.of(vector), loss / self._total

    def with_spread(self, *, is_free: bool) -> Adjustment:
        """The best factor on the noise, and if it `is_free` on the spread.

        A free spread is then taken to follow the noise, as a linear model's does. `log_spread` is
        what comes on top of that.
        """
        link = np.eye(len(self._unchanged), 3)
        link[0, 2] = is_free

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._evaluate(self._unchanged + link @ logs)
            size, noise = np.hypot(logs[0], _ROUNDING), logs[2] / _NOISE_SD
            slopes = [_SPREAD_PRICE * logs[0] / size, 0, noise / _NOISE_SD]
            return value + _SPREAD_PRICE * size + noise**2 / 2, gradient @ link + slopes

        spreads = _LOG_SPREADS if is_free else np.zeros(1)
        start = min(np.outer(spreads, [1, 0, 0]), key=lambda logs: loss(logs)[0])
        logs = _minimised(loss, start, [(spreads[0], spreads[-1]), (0, 0), (-3, 3)])[0]
        log_spread = logs[0] * (abs(logs[0]) > 3 * _ROUNDING)
        # Akaike's final prediction error: what was tuned on these rows flatters them.
        optimism = np.arctanh(_NUM_TUNED / self._count) * (len(self._unchanged) > 4)
        return Adjustment(log_spread, 0.0, logs[2] + optimism, 1.0, self._unchanged[4:])


def _minimised(loss: Any, start: np.ndarray, bounds: Any) -> tuple[np.ndarray, float]:
    options = {"maxfun": _MAX_EVALUATIONS, "ftol": 1e-6}
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    if not np.isfinite(found.fun):
        raise InferenceError(
            "The network gives some held-out rows no density. Standardise the inputs and the "
            "target, or use a likelihood with heavier tails."
        )
    return found.x, float(found.fun)
